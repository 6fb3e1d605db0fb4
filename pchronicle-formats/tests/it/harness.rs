use pchronicle_core::format::{Contents, Loss, ReadError, ReadOptions, Severity};
use pchronicle_core::json::Json;
use pchronicle_core::model::{Step, Trajectory, Usage};
use pchronicle_formats::registry;

pub(crate) const ATIF: &str = include_str!("../fixtures/atif.json");
pub(crate) const ACTF: &str = include_str!("../fixtures/actf.json");
pub(crate) const STORYLINE: &str = include_str!("../fixtures/storyline.json");
pub(crate) const CHATS: &str = include_str!("../fixtures/chats.jsonl");
pub(crate) const ROWS: &str = include_str!("../fixtures/rows.json");
pub(crate) const CLAUDE: &str = include_str!("../fixtures/claude-code.jsonl");
pub(crate) const CODEX: &str = include_str!("../fixtures/codex.jsonl");
pub(crate) const EPISODIC: &str = include_str!("../fixtures/episodic.jsonl");
pub(crate) const GEMINI: &str = include_str!("../fixtures/gemini-cli.jsonl");
pub(crate) const OPENCODE: &str = include_str!("../fixtures/opencode.json");
pub(crate) const FIXTURES: [&str; 10] = [ATIF, ACTF, STORYLINE, CHATS, ROWS, CLAUDE, CODEX, EPISODIC, GEMINI, OPENCODE];
pub(crate) const TARGETS: [&str; 5] = ["atif", "actf", "storyline", "openai-messages", "openai-rows"];

pub(crate) fn try_read(bytes: impl AsRef<[u8]>) -> Result<Contents, ReadError> {
    registry().read_all("file", bytes.as_ref(), &ReadOptions::new())
}

#[track_caller]
pub(crate) fn read(bytes: impl AsRef<[u8]>) -> Contents {
    try_read(bytes).unwrap()
}

/// The error's message.
#[track_caller]
pub(crate) fn refusal(bytes: impl AsRef<[u8]>) -> String {
    try_read(bytes).unwrap_err().to_string()
}

pub(crate) fn write(runs: &[Trajectory], format: &str, strict: bool) -> (String, Vec<Loss>) {
    let mut bytes = Vec::new();
    let writer = registry().writer(format, &mut bytes).unwrap();
    let mut writer = if strict { writer.reencode() } else { writer };
    writer.write(runs).unwrap();
    let losses = writer.finish().unwrap();
    (String::from_utf8(bytes).unwrap(), losses)
}

pub(crate) fn convert(text: &str, format: &str) -> String {
    write(&read(text).trajectories, format, false).0
}

/// The path of each fault that strict validation finds.
#[track_caller]
pub(crate) fn faults(text: &str) -> Vec<String> {
    let faults = registry().validate("file", text.as_bytes(), &ReadOptions::new()).unwrap();
    faults.into_iter().map(|fault| fault.path.unwrap_or(fault.message)).collect()
}

/// The line and message of each diagnostic of this severity.
pub(crate) fn reported(contents: &Contents, severity: Severity) -> Vec<(u64, &str)> {
    let matching = contents.diagnostics.iter().filter(|diagnostic| diagnostic.severity == severity);
    matching.map(|diagnostic| (diagnostic.line.unwrap_or(0), diagnostic.message.as_str())).collect()
}

/// The sum over all steps, copied ones too.
pub(crate) fn usage(runs: &[Trajectory]) -> Usage {
    let mut sum = Usage::default();
    runs.iter().flat_map(|run| &run.steps).for_each(|step| sum.add(&step.usage));
    sum
}

pub(crate) fn tool_calls(runs: &[Trajectory]) -> u64 {
    runs.iter().map(|run| run.run.totals.tool_calls).sum()
}

/// The id of each call, whether it failed, and how long it took.
pub(crate) fn endings(steps: &[Step]) -> Vec<(&str, Option<bool>, Option<f64>)> {
    let calls = steps.iter().flat_map(|step| &step.tool_calls);
    calls.map(|call| (call.tool_call_id.as_str(), call.is_error(), call.duration_ms)).collect()
}

/// Each step as `source: message`.
pub(crate) fn dialogue(run: &Trajectory) -> Vec<String> {
    run.steps.iter().map(|step| format!("{}: {}", step.source.as_str(), step.message.text)).collect()
}

/// The documents of a text, as `serde_json` reads them.
pub(crate) fn values(text: &str) -> Vec<serde_json::Value> {
    serde_json::Deserializer::from_str(text).into_iter().collect::<Result<_, _>>().unwrap()
}

/// Whether two documents, or two JSONL texts, are the same with their number spellings.
pub(crate) fn same_json(a: &str, b: &str) -> bool {
    let parse = |text: &str| {
        Json::parse(text).unwrap_or_else(|_| Json::array(text.lines().map(|line| Json::parse(line).unwrap())))
    };
    values(a) == values(b) && parse(a).tree().root().same_as(parse(b).tree().root())
}

/// An ATIF document with these steps.
pub(crate) fn atif(steps: &str) -> String {
    format!(r#"{{"schema_version":"ATIF-v1.7","agent":{{"name":"a","version":"1"}},"steps":[{steps}]}}"#)
}

/// One line of a Claude Code log: a reply with one text block.
pub(crate) fn claude_reply(session: &str, id: &str, second: u32, input: u64, more: &str) -> String {
    format!(
        r#"{{"type":"assistant","uuid":"line-{id}","sessionId":"{session}","timestamp":"2026-01-31T15:00:{second:02}Z"{more},"message":{{"id":"{id}","model":"m","content":[{{"type":"text","text":"{id}"}}],"usage":{{"input_tokens":{input},"output_tokens":0}}}}}}"#
    ) + "\n"
}

pub(crate) fn codex_line(kind: &str, payload: &str) -> String {
    format!(r#"{{"timestamp":"2026-01-31T15:00:00Z","type":"{kind}","payload":{payload}}}"#) + "\n"
}

pub(crate) fn codex_count(last: u64, total: u64) -> String {
    let usage = |tokens| format!(r#"{{"input_tokens":{tokens},"output_tokens":0,"total_tokens":{tokens}}}"#);
    codex_line(
        "event_msg",
        &format!(
            r#"{{"type":"token_count","info":{{"last_token_usage":{},"total_token_usage":{}}}}}"#,
            usage(last),
            usage(total)
        ),
    )
}

pub(crate) fn codex_reply(text: &str) -> String {
    codex_line(
        "response_item",
        &format!(r#"{{"type":"message","role":"assistant","content":[{{"type":"output_text","text":"{text}"}}]}}"#),
    )
}
