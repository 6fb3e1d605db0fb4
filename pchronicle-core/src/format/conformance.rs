//! Checks that a [`SourceFormat`] behaves as Datasets and converters rely on.

use std::io::{self, Read, Write};
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{Contents, ReadErrorKind, ReadOptions, Registry, SourceFormat};
use crate::json::{Json, Node, Parser, Progress};
use crate::model::{Target, Trajectory};

/// How many cuts and how many altered values are tried in one sample.
const TRIALS: usize = 64;

/// Checks a format on samples: small, whole files that it reads without an error.
///
/// - It claims each sample by its content, and claims no unrelated file.
/// - Runs have distinct indexes, steps have distinct ids, and links lead to runs that exist. A link to a call
///   in the same Source names the call's step.
/// - The result is the same with a byte order mark, UTF-16, CRLF, blank lines, pretty-printing, gzip or
///   zstd, from a reader that gives one byte at a time, and (for the tables) when not lossless.
/// - A broken or unrelated record is reported and costs no other. A truncated record is never silent.
/// - No value of the wrong type makes it panic, and it stops when the caller asks.
/// - If it writes: an unchanged sample comes back as the same JSON, what it encodes passes its own
///   validation and keeps every call or lists a loss, and an edit is never undone.
///
/// The [`format`](mod@crate::format) module has an example.
///
/// # Panics
///
/// At the first rule that the format breaks, with the sample, the rule and what happened instead.
#[track_caller]
pub fn source_format(format: impl SourceFormat, samples: &[&str]) {
    let name = format.name();
    if let Err(breach) = check(format, samples) {
        panic!("the format `{name}` does not conform: {breach}");
    }
}

fn check(format: impl SourceFormat, samples: &[&str]) -> Outcome {
    let (name, writes) = (format.name(), format.layout().is_some());
    let registry = Registry::new().with(format);
    ensure(!samples.is_empty(), "no sample was given")?;
    for (sample, text) in samples.iter().enumerate() {
        let violation = |rule: &str, detail: String| format!("sample {sample} breaks the rule \"{rule}\": {detail}");
        let clean =
            read(&registry, text.as_bytes()).map_err(|detail| violation("the sample is detected and read", detail))?;
        let trial = Trial { registry: &registry, name, text, records: records(text), clean };
        let rules: [(&'static str, Rule); 9] = [
            ("unrelated files are not claimed", |trial| trial.strangers()),
            ("the model is sound", |trial| trial.soundness()),
            ("the way a file is saved changes nothing", |trial| trial.savings()),
            ("a bad record is reported and costs no other", |trial| trial.intruders()),
            ("truncation is never silent", |trial| trial.cuts()),
            ("values of the wrong type are survived", |trial| trial.wrong_types()),
            ("reading stops on request", |trial| trial.stopping()),
            ("an unchanged sample is written back as it came", |trial| trial.round_trip()),
            ("what is encoded is valid and current", |trial| trial.encoding()),
        ];
        for (rule, test) in rules.into_iter().take(if writes { 9 } else { 7 }) {
            let outcome = catch_unwind(AssertUnwindSafe(|| test(&trial)));
            outcome.unwrap_or_else(|_| Err("it panicked".to_owned())).map_err(|detail| violation(rule, detail))?;
        }
    }
    Ok(())
}

type Outcome = Result<(), String>;
type Rule = fn(&Trial<'_>) -> Outcome;

fn ensure(holds: bool, otherwise: impl std::fmt::Display) -> Outcome {
    if holds { Ok(()) } else { Err(otherwise.to_string()) }
}

fn read(registry: &Registry, bytes: impl Read) -> Result<Contents, String> {
    registry.read_all("sample", bytes, &ReadOptions::new()).map_err(|error| error.to_string())
}

/// The values at the top of a text, or none if it is not JSON.
fn records(text: &str) -> Vec<Json> {
    let (mut parser, mut rest, mut records) = (Parser::default(), text.trim_start(), Vec::new());
    while !rest.is_empty() {
        parser.reset();
        let Progress::Done(length) =
            parser.advance(rest, true, crate::json::Bounds { depth: 512, values: usize::MAX }, &[])
        else {
            return Vec::new();
        };
        records.push(parser.root(rest).to_json());
        rest = rest[length..].trim_start();
    }
    records
}

/// Where each value below this one lies.
fn spans(node: Node<'_>, all: &mut Vec<std::ops::Range<usize>>) {
    for child in node.items().chain(node.entries().map(|(_, value)| value)) {
        all.extend(child.offset().map(|start| start..start + child.size()));
        spans(child, all);
    }
}

fn pretty(record: &Json) -> String {
    let (mut starts, mut text) = (Vec::new(), record.to_string());
    spans(record.tree().root(), &mut starts);
    starts.iter().rev().for_each(|span| text.insert_str(span.start, "\n  "));
    text
}

struct Trickle<'a>(&'a [u8]);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let one = buffer.len().min(1);
        self.0.read(&mut buffer[..one])
    }
}

struct Trial<'a> {
    registry: &'a Registry,
    name: &'static str,
    text: &'a str,
    records: Vec<Json>,
    clean: Contents,
}

impl Trial<'_> {
    fn strangers(&self) -> Outcome {
        let others = [
            "{}",
            "[1, 2]",
            "null",
            r#"{"name": "left-pad", "version": "1.3.0", "type": "module"}"#,
            "# Notes\n\nplain text\n",
        ];
        others.iter().try_for_each(|other| {
            ensure(self.registry.detect("sample", other.as_bytes()).is_err(), format_args!("it claimed {other:?}"))
        })
    }

    fn soundness(&self) -> Outcome {
        let runs = &self.clean.trajectories;
        ensure(self.clean.report.errors == 0, format_args!("the sample has errors: {:?}", self.clean.diagnostics))?;
        ensure(
            runs.is_sorted_by(|a, b| a.run.index < b.run.index),
            "run indexes repeat; take each run from `Output::new_run`",
        )?;
        for Trajectory { run, steps } in runs {
            let mut ids = std::collections::HashSet::new();
            ensure(
                steps.iter().all(|step| ids.insert(step.step_id)),
                format_args!("step ids repeat in run {}", run.index),
            )?;
            for link in run.links.parent.iter().chain(&run.links.children) {
                let exists = |index| index != run.index && runs.iter().any(|other| other.run.index == index);
                ensure(
                    !matches!(link.target, Target::Index(index) if !exists(index)),
                    format_args!("{link:?} leads to no other run"),
                )?;
                ensure(
                    !matches!(link.target, Target::Index(_)) || link.tool_call_id.is_none() || link.step_id.is_some(),
                    format_args!("{link:?} names a call and not its step, so `parent_step` would be null"),
                )?;
            }
        }
        let lean = self.registry.read_all("sample", self.text.as_bytes(), &ReadOptions::new().lossless(false));
        let columns = |runs: &[Trajectory]| {
            let steps = |run: &Trajectory| {
                run.steps.iter().map(|step| (step.step_id, step.source, step.message.text.clone())).collect::<Vec<_>>()
            };
            runs.iter().map(|run| (run.run.totals, steps(run))).collect::<Vec<_>>()
        };
        ensure(
            lean.is_ok_and(|lean| columns(&lean.trajectories) == columns(runs)),
            "the tables differ when reading is not lossless",
        )
    }

    fn savings(&self) -> Outcome {
        let text = self.text;
        let utf16 =
            |order: fn(u16) -> [u8; 2]| "\u{feff}".encode_utf16().chain(text.encode_utf16()).flat_map(order).collect();
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        let gzip = gzip.write_all(text.as_bytes()).and_then(|()| gzip.finish());
        let mut saved: Vec<(&str, Vec<u8>)> = vec![
            ("a byte order mark", format!("\u{feff}{text}").into()),
            ("UTF-16LE", utf16(u16::to_le_bytes)),
            ("UTF-16BE", utf16(u16::to_be_bytes)),
            ("CRLF", text.replace("\r\n", "\n").replace('\n', "\r\n").into()),
            ("gzip", gzip.map_err(|error| error.to_string())?),
            ("zstd", zstd::encode_all(text.as_bytes(), 1).map_err(|error| error.to_string())?),
        ];
        if !self.records.is_empty() {
            saved.push(("blank lines", format!("\n{}\n", text.replace('\n', "\n\n")).into()));
            saved.push(("pretty-printing", self.records.iter().map(pretty).collect::<Vec<_>>().join("\n").into()));
            saved.push(("concatenation", self.records.iter().map(Json::as_json_text).collect::<String>().into()));
        }
        let same = |how: &str, read: Result<Contents, String>| {
            let read = read.map_err(|error| format!("with {how}: {error}"))?;
            ensure(read.trajectories == self.clean.trajectories, format_args!("the runs differ with {how}"))
        };
        saved.iter().try_for_each(|(how, bytes)| same(how, read(self.registry, &bytes[..])))?;
        same("one byte at a time", read(self.registry, Trickle(text.as_bytes())))
    }

    fn intruders(&self) -> Outcome {
        let totals = |contents: &Contents| contents.trajectories.iter().map(|run| run.run.totals).collect::<Vec<_>>();
        for intruder in
            ["{\"broken\": tru}", "{\"unrelated\": 1}", "17"].into_iter().filter(|_| !self.records.is_empty())
        {
            let read = read(self.registry, format!("{}\n{intruder}\n", self.text).as_bytes())?;
            ensure(totals(&read) == totals(&self.clean), format_args!("the totals change after {intruder}"))?;
            ensure(read.diagnostics.len() > self.clean.diagnostics.len(), format_args!("{intruder} was not reported"))?;
        }
        Ok(())
    }

    fn cuts(&self) -> Outcome {
        for end in (1..self.text.len()).step_by(self.text.len() / TRIALS + 1) {
            let cut = &self.text[..self.text.floor_char_boundary(end)];
            let read = read(self.registry, cut.as_bytes());
            let in_mid_record = !self.records.is_empty() && records(cut).is_empty();
            let silent = read.is_ok_and(|read| read.report.errors == 0 && !read.report.unfinished);
            ensure(!(in_mid_record && silent), format_args!("nothing was reported for a cut at byte {end}"))?;
        }
        Ok(())
    }

    fn wrong_types(&self) -> Outcome {
        let whole: Vec<_> = self.records.iter().map(Json::as_json_text).collect();
        let mut places = Vec::new();
        for (at, record) in self.records.iter().enumerate() {
            let mut all = Vec::new();
            spans(record.tree().root(), &mut all);
            places.extend(all.into_iter().map(|span| (at, span)));
        }
        for (at, span) in places.iter().step_by(places.len() / TRIALS + 1) {
            for wrong in ["null", "-1", "9223372036854775807", "\"\"", "[]", "[null]", "{}"] {
                let (mut records, mut altered) = (whole.clone(), whole[*at].to_owned());
                altered.replace_range(span.clone(), wrong);
                records[*at] = &altered;
                let (text, options) = (records.join("\n"), ReadOptions::new().format(self.name));
                let survive = AssertUnwindSafe(|| {
                    let _ = self.registry.validate("sample", text.as_bytes(), &options);
                    if let Ok(read) = self.registry.read_all("sample", text.as_bytes(), &options) {
                        let _ = self.write(&read.trajectories, true);
                    }
                });
                ensure(
                    catch_unwind(survive).is_ok(),
                    format_args!("it panicked with {wrong} at byte {} of record {at}", span.start),
                )?;
            }
        }
        Ok(())
    }

    fn stopping(&self) -> Outcome {
        let stopped =
            self.registry.read("sample", self.text.as_bytes(), &ReadOptions::new(), |_| ControlFlow::Break(()));
        ensure(
            stopped.is_err_and(|error| matches!(error.kind, ReadErrorKind::Stopped)),
            "it did not return `ReadErrorKind::Stopped`",
        )
    }

    /// The text, and the number of kinds of loss.
    fn write(&self, runs: &[Trajectory], reencode: bool) -> Result<(String, usize), String> {
        let mut bytes = Vec::new();
        let written = self.registry.writer(self.name, &mut bytes).and_then(|writer| {
            let mut writer = if reencode { writer.reencode() } else { writer };
            writer.write(runs)?;
            writer.finish()
        });
        let losses = written.map_err(|error| error.to_string())?;
        Ok((String::from_utf8_lossy(&bytes).into_owned(), losses.len()))
    }

    fn round_trip(&self) -> Outcome {
        let (text, losses) = self.write(&self.clean.trajectories, false)?;
        // Lines may come back as one array, if that is the format's layout.
        let (written, given) = (Json::array(records(&text)), Json::array(&self.records));
        let same = |given: &Json| written.tree().root().same_as(given.tree().root());
        ensure(
            (same(&given) || same(&Json::array([&given]))) && losses == 0,
            "the JSON differs; hand runs out with `Output::document`, or give each record to `Output::keep`",
        )
    }

    fn encoding(&self) -> Outcome {
        let (text, losses) = self.write(&self.clean.trajectories, true)?;
        let faults = self
            .registry
            .validate("written", text.as_bytes(), &ReadOptions::new())
            .map_err(|error| error.to_string())?;
        ensure(faults.is_empty(), format_args!("validation found {faults:?}"))?;
        let calls = |runs: &[Trajectory]| runs.iter().map(|run| run.run.totals.tool_calls).sum::<u64>();
        let again = read(self.registry, text.as_bytes())?;
        ensure(
            losses > 0 || calls(&again.trajectories) == calls(&self.clean.trajectories),
            "calls are gone, and no loss is listed",
        )?;

        let mut edited = self.clean.trajectories.clone();
        let Some(step) = edited.iter_mut().flat_map(|run| &mut run.steps).next() else { return Ok(()) };
        step.message = "edited after reading".into();
        ensure(self.write(&edited, false)?.0.contains("edited after reading"), "an edited message was not written")
    }
}
