//! Reads from the text of a tool's result whether the call failed, and how long it took.

use serde::Deserialize;

/// How a tool call went. `None` means that its result does not say.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ToolStatus {
    /// Whether it failed. A command fails by exiting with a status other than 0.
    pub is_error: Option<bool>,
    /// How long it took.
    pub duration_ms: Option<f64>,
}

impl ToolStatus {
    fn failed(is_error: impl Into<Option<bool>>) -> Self {
        Self { is_error: is_error.into(), duration_ms: None }
    }
}

fn millis(number: &str, unit: f64) -> Option<f64> {
    let millis = (number.trim().parse::<f64>().ok()? * unit * 1e3).round() / 1e3;
    (millis.is_finite() && millis >= 0.0).then_some(millis)
}

fn is_failure(code: &str) -> Option<bool> {
    code.trim().parse::<i64>().ok().map(|code| code != 0)
}

/// It flags every failure, and states a time only for a subagent.
pub(super) fn claude_code(function_name: &str, result: &str) -> ToolStatus {
    let usage = result.rsplit_once("<usage>").filter(|_| matches!(function_name, "Agent" | "Task"));
    let time = usage.and_then(|(_, usage)| usage.split_once("</usage>")?.0.split_once("duration_ms: "));
    ToolStatus { is_error: Some(false), duration_ms: time.and_then(|(_, time)| millis(time.lines().next()?, 1.0)) }
}

/// A head of a few lines stands before `Output:`. What follows is the command's, and proves nothing.
pub(super) fn codex(result: &str) -> ToolStatus {
    const REFUSALS: [&str; 6] = [
        "apply_patch verification failed",
        "unsupported call: ",
        "unsupported custom tool call: ",
        "failed to parse function arguments",
        "exec_command failed",
        "write_stdin failed",
    ];
    if REFUSALS.iter().any(|refusal| result.starts_with(refusal)) {
        return ToolStatus::failed(true);
    }
    let (mut status, mut lines) = (ToolStatus::default(), result.lines());
    let (mut has_ended, mut is_script) = (true, false);
    for line in lines.by_ref() {
        if let Some(code) = line.strip_prefix("Exit code: ").or(line.strip_prefix("Process exited with code ")) {
            status.is_error = is_failure(code);
        } else if let Some(time) = line.strip_prefix("Wall time") {
            status.duration_ms = time.trim_start_matches(':').split_once("second").and_then(|(it, _)| millis(it, 1e3));
        } else if matches!(line, "Script failed" | "Script terminated") {
            status.is_error = Some(true);
        } else if line == "Script completed" {
            is_script = true;
        } else if line.starts_with("Script running") || line.starts_with("Process running") {
            has_ended = false;
        } else if !["Chunk ID: ", "Original token count: ", "Total output lines: "]
            .iter()
            .any(|it| line.starts_with(it))
        {
            break;
        }
    }
    if is_script {
        // A script completes although its command fails, and shows the exit code only if it prints the whole result.
        #[derive(Deserialize)]
        struct Printed {
            exit_code: i64,
        }
        let printed = lines.filter(|line| line.starts_with("{\"chunk_id\":")).map(serde_json::from_str::<Printed>);
        status.is_error = printed.filter_map(|printed| Some(printed.ok()?.exit_code != 0)).max();
    }
    ToolStatus { duration_ms: status.duration_ms.filter(|_| has_ended), ..status }
}

/// It flags every failure but a command's, whose exit code follows the output unless it is 0.
pub(super) fn gemini_cli(function_name: &str, result: &str) -> ToolStatus {
    if function_name != "run_shell_command" {
        return ToolStatus::failed(false);
    }
    let result = result.trim_end().trim_end_matches("</untrusted_context>").trim_end();
    let mut lines = result.lines().rev();
    if !lines.next().is_some_and(|line| line.starts_with("Process Group PGID: ")) {
        let was_stopped = result.lines().take(2).any(|line| line.starts_with("Command was "));
        return ToolStatus::failed(was_stopped.then_some(true));
    }
    // Early versions write every line, with `(none)` where they have no value.
    let last = lines.find(|line| !line.starts_with("Background PIDs: ") && *line != "Signal: (none)");
    let last = last.unwrap_or_default();
    let code = last.strip_prefix("Exit Code: ").or(last.strip_prefix("Signal: "));
    ToolStatus::failed(code.is_some_and(|code| code.trim() != "0"))
}

/// It flags every failure but a command's, whose exit code it does not tell the model.
pub(super) fn opencode(function_name: &str, result: &str) -> ToolStatus {
    if !matches!(function_name, "bash" | "shell") {
        return ToolStatus::failed(function_name == "invalid");
    }
    let note =
        result.trim_end().strip_suffix("</shell_metadata>").and_then(|rest| rest.rsplit_once("<shell_metadata>"));
    let was_stopped = note.is_some_and(|(_, note)| note.contains("terminated command") || note.contains("aborted"));
    ToolStatus::failed(was_stopped.then_some(true))
}

pub(super) fn mini_swe_agent(result: &str) -> ToolStatus {
    let result = result.trim_start().trim_start_matches('{').trim_start();
    let code = result.strip_prefix("\"returncode\":").or(result.strip_prefix("<returncode>"));
    ToolStatus::failed(code.and_then(|code| is_failure(code.split([',', '<', '}']).next()?)))
}
