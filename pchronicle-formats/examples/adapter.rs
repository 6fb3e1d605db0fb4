//! A format of your own: a help desk's log, with one ticket a line.
//!
//! `cargo run -p pchronicle-formats --example adapter` checks the adapter and prints its sample as ATIF.

use pchronicle_core::conformance;
use pchronicle_core::format::{Detection, Input, Output, ReadError, ReadOptions, Record, SourceFormat};
use pchronicle_core::model::{Speaker, Step, ToolCall, ToolResult, Trajectory};

struct Tickets;

impl SourceFormat for Tickets {
    fn name(&self) -> &'static str {
        "tickets"
    }

    fn detect(&self, record: &Record<'_>) -> Detection {
        (record.value.get("ticket").exists() && record.value.get("thread").exists()).into()
    }

    // Compression, encodings, broken lines and limits are dealt with before a record gets here.
    fn read(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
        while let Some(record) = input.next(out)? {
            let [ticket, thread, stars] = record.value.pick(["ticket", "thread", "stars"]);
            if thread.is_empty() {
                out.error(record.value, "a ticket needs a `thread`; skipped");
                continue;
            }
            let mut trajectory = Trajectory::new(out.new_run());
            trajectory.run.session_id = out.text(ticket);
            trajectory.run.reward = out.number(stars);
            for post in thread.items() {
                let mut step = Step::default();
                let [by, text, at, lookup] =
                    post.split(["by", "text", "at", "lookup"], |key, other| step.extra.keep_node(key, other));
                step.source = if by.as_str() == Some("bot") { Speaker::Agent } else { Speaker::User };
                step.message = text.into();
                step.timestamp = out.time(at);
                if !lookup.is_null() {
                    let mut call = ToolCall::new("lookup", "search_orders", lookup.get("query").to_json());
                    call.results.push(ToolResult::new(lookup.get("found")));
                    step.tool_calls.push(call);
                }
                trajectory.push(step);
            }
            out.document(&record, vec![trajectory]);
            out.end_group();
        }
        Ok(())
    }
}

const SAMPLE: &str = r#"{"ticket": "T-1", "stars": 5, "thread": [
  {"by": "customer", "text": "Where is my order?", "at": "2026-01-31 15:04"},
  {"by": "bot", "text": "It ships today.", "lookup": {"query": {"order": 7}, "found": "packed"}}]}
"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    conformance::source_format(Tickets, &[SAMPLE]);

    // A Dataset takes this same registry.
    let formats = pchronicle_formats::registry().with(Tickets);
    let read = formats.read_all("tickets.jsonl", SAMPLE.as_bytes(), &ReadOptions::new())?;
    let mut writer = formats.writer("atif", std::io::stdout())?;
    writer.write(&read.trajectories)?;
    writer.finish()?;
    Ok(())
}

#[test]
fn the_adapter_conforms() {
    conformance::source_format(Tickets, &[SAMPLE]);
}
