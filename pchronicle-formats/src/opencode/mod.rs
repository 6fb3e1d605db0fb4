//! Reads opencode's sessions, from its database and from `opencode export`.

#[cfg(feature = "sqlite")]
mod database;
mod files;
mod reply;
mod session;
#[cfg(feature = "sqlite")]
mod store;

use pchronicle_core::bundle::harness::Harness;
use pchronicle_core::format::{Detection, Input, ListedFile, Output, ReadError, Record, SourceFormat};
use pchronicle_core::json::{Kind, Node};

use session::Session;

/// opencode's sessions: read only. Its name is `opencode`.
///
/// It reads what `opencode export` prints. With the feature `sqlite`, an ingest also takes each session in
/// `opencode.db` as a Source.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Opencode;

impl Opencode {
    /// The format, for [`Registry::with`](crate::Registry::with).
    pub fn new() -> Self {
        Self
    }
}

impl SourceFormat for Opencode {
    fn name(&self) -> &'static str {
        Harness::Opencode.name()
    }

    fn detect(&self, record: &Record<'_>) -> Detection {
        let [kind, session, part] = record.value.pick(["type", "sessionID", "part"]);
        if kind.exists() && session.exists() && part.exists() {
            let why = "the output of `opencode run --format json`; read ~/.local/share/opencode instead";
            return Detection::Unsupported(why.to_owned());
        }
        (is_session(record.value) || is_message(record.value)).into()
    }

    fn detect_text(&self, opening: &str) -> Detection {
        match opening.starts_with("SQLite format 3\0") && opening.contains("time_compacting") {
            true => Detection::Unsupported(
                "opencode's database; ingest it by its path, with the feature `sqlite`, or read `opencode export`"
                    .to_owned(),
            ),
            false => Detection::No,
        }
    }

    fn survey(&self, root: &str, files: &mut [ListedFile<'_>]) {
        files::survey(root, files);
    }

    #[cfg(feature = "sqlite")]
    fn open_store(
        &self,
        path: &std::path::Path,
    ) -> std::io::Result<Option<Box<dyn pchronicle_core::format::LogStore>>> {
        Ok(store::Sessions::open(path)?.map(|sessions| Box::new(sessions) as _))
    }

    fn read(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
        let mut current: Option<Session> = None;
        while let Some(record) = input.next(out)? {
            let [info, messages] = record.value.pick(["info", "messages"]);
            let is_whole = is_session(record.value);
            if !is_whole && !is_message(record.value) {
                out.error(record.value, "neither a session nor a message of opencode; skipped");
                continue;
            }
            let id = info.get(if is_whole { "id" } else { "sessionID" });
            if let Some(done) = current.take_if(|session| is_whole || !session.has_id(id)) {
                done.finish(out);
            }
            let session = current.get_or_insert_with(|| Session::new(id, out));
            if is_whole {
                session.describe(info, out);
                messages.items().for_each(|message| session.message(message, out));
            } else {
                session.message(record.value, out);
            }
        }
        if let Some(done) = current {
            done.finish(out);
        }
        Ok(())
    }
}

fn is_session(record: Node<'_>) -> bool {
    let [info, messages] = record.pick(["info", "messages"]);
    let is_named = |id: &str| id.starts_with("ses_") || messages.items().next().is_some_and(is_message);
    messages.kind() == Kind::Array && info.get("id").as_str().is_some_and(is_named)
}

fn is_message(record: Node<'_>) -> bool {
    let [info, parts] = record.pick(["info", "parts"]);
    parts.kind() == Kind::Array && info.get("sessionID").exists()
}
