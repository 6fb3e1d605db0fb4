//! Takes what a run can use from the records of a Claude Code log that make no step.

use pchronicle_core::format::Output;
use pchronicle_core::json::Json;
use pchronicle_core::model::Content;

use super::Line;
use super::conversation::Conversation;

/// Record kinds that are known to hold nothing of the conversation, or only a copy of it.
pub(super) fn is_bookkeeping(kind: &str) -> bool {
    matches!(
        kind,
        "agent-color"
            | "agent-name"
            | "agent-setting"
            | "ai-title"
            | "api-request"
            | "api-request-blob"
            | "api-request-route"
            | "api-request-shape"
            | "atis-latch"
            | "attachment"
            | "bridge-session"
            | "call-started"
            | "cost-state"
            | "custom-title"
            | "file-history-snapshot"
            | "last-prompt"
            | "mode"
            | "permission-mode"
            | "pr-link"
            | "progress"
            | "queue-operation"
            | "summary"
            | "system"
            | "tools-used"
    )
}

pub(super) fn note(conversation: &mut Conversation, kind: &str, line: &Line<'_>, out: &mut Output<'_>) {
    let (log, record) = (&mut conversation.log, line.record);
    let mut keep = |key| log.run.extra.set(key, record.get(key));
    match kind {
        "summary" => keep("summary"),
        "custom-title" => keep("customTitle"),
        "ai-title" => keep("aiTitle"),
        "pr-link" => keep("prUrl"),
        // These are running totals that include subagents, so they are no step's.
        "cost-state" => ["totalCostUSD", "modelUsage"].into_iter().for_each(keep),
        "api-request-shape" => {
            let [system, tools] = record.get("shape").pick(["system", "tools"]);
            if log.run.agent.extra.is_empty() && !system.is_blank() {
                log.run.agent.extra.keep("system_prompt", Json::of(&Content::from(system).text));
            }
            log.tools.define(tools);
        }
        "call-started" => {
            let start = record.get("toolUseId").as_str().map(str::to_owned).zip(out.time(line.time));
            conversation.started.extend(start);
        }
        _ => {}
    }
    match is_bookkeeping(kind) {
        true => log.event(kind, record, out.is_lossless()),
        false => log.unknown(kind, record, line.message.get("content").exists(), out),
    }
}
