//! Claude Code's session logs.

mod bookkeeping;
mod conversation;
mod files;
mod replies;
mod sessions;
mod usage;

use pchronicle_core::bundle::harness::Harness;
use pchronicle_core::format::{Detection, Input, ListedFile, Output, ReadError, Record, SourceFormat};
use pchronicle_core::json::{Kind, Node};

use bookkeeping::is_bookkeeping;

/// Claude Code session logs, with subagents in all three layouts: read only. Its name is `claude-code`.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct ClaudeCode;

impl ClaudeCode {
    /// The format, for [`Registry::with`](crate::Registry::with).
    pub fn new() -> Self {
        Self
    }
}

impl SourceFormat for ClaudeCode {
    fn name(&self) -> &'static str {
        Harness::ClaudeCode.name()
    }

    fn version(&self) -> u32 {
        2
    }

    fn survey(&self, root: &str, files: &mut [ListedFile<'_>]) {
        files::survey(root, files);
    }

    fn detect(&self, record: &Record<'_>) -> Detection {
        let [kind, session, streamed, message, leaf, snapshot] =
            record.value.pick(["type", "sessionId", "session_id", "message", "leafUuid", "snapshot"]);
        match kind.as_str() {
            Some("system" | "assistant" | "user" | "result" | "stream_event") if streamed.exists() && !session.exists() => Detection::Unsupported(
                "the output of `claude -p --output-format stream-json`; read the session log under ~/.claude/projects instead".to_owned(),
            ),
            Some("user" | "assistant") => (message.kind() == Kind::Object).into(),
            Some("summary") => leaf.exists().into(),
            Some("file-history-snapshot") => snapshot.exists().into(),
            Some(kind) => (session.exists() && is_bookkeeping(kind)).into(),
            None => Detection::No,
        }
    }

    fn read(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
        input.expect_growth();
        let mut sessions = sessions::Sessions::default();
        while let Some(record) = input.next(out)? {
            sessions.line(&Line::of(record.value), out);
        }
        sessions.finish(out);
        Ok(())
    }
}

/// The keys that conversation records share.
struct Line<'a> {
    record: Node<'a>,
    kind: Option<&'a str>,
    uuid: Option<&'a str>,
    parent: Option<&'a str>,
    session: Option<&'a str>,
    agent: Option<&'a str>,
    sidechain: Option<bool>,
    request: Option<&'a str>,
    time: Node<'a>,
    message: Node<'a>,
    tool_use_result: Node<'a>,
    /// The keys that only some records have.
    others: Vec<(&'a str, Node<'a>)>,
}

impl<'a> Line<'a> {
    fn of(record: Node<'a>) -> Self {
        let keys = [
            "type",
            "uuid",
            "parentUuid",
            "sessionId",
            "agentId",
            "isSidechain",
            "requestId",
            "timestamp",
            "message",
            "toolUseResult",
            "cwd",
            "gitBranch",
            "version",
            "userType",
            "slug",
        ];
        let mut others = Vec::new();
        let [kind, uuid, parent, session, agent, sidechain, request, time, message, tool_use_result, ..] =
            record.split(keys, |key, value| others.push((key, value)));
        let id = |node: Node<'a>| node.scalar().filter(|id| !id.is_empty());
        let [kind, uuid, parent, session, agent, request] = [kind, uuid, parent, session, agent, request].map(id);
        Self {
            record,
            kind,
            uuid,
            parent,
            session,
            agent,
            sidechain: sidechain.as_bool(),
            request,
            time,
            message,
            tool_use_result,
            others,
        }
    }

    fn flag(&self, key: &str) -> bool {
        self.others.iter().any(|(name, value)| *name == key && value.as_bool() == Some(true))
    }
}
