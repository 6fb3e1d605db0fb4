//! Writing a Revision's runs as the files of a training set.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use serde_json::json;
use tempfile::TempDir;

use super::cards::Card;
use super::chat::{Chat, Counts, count};
use super::choice::{Choice, Choices, Split};
use super::records::Trace;
use super::{TrainingSet, forks};
use crate::dataset::background::wait;
use crate::dataset::error::{Error, Result};
use crate::dataset::label::LabelVerdict;
use crate::dataset::load::{Group, Selection};
use crate::dataset::progress::{Meter, Phase};
use crate::dataset::revision::Revision;
use crate::json::Json;

pub(super) const VERSION: u32 = 1;
const TRACES: &str = "trace-records.jsonl";
const EVALS: &str = "eval-cases.jsonl";
const ROWS: &str = "training-examples.jsonl";
/// By [`Split`].
const CHATS: [&str; 2] = ["chat-train.jsonl", "chat-validation.jsonl"];
const PAIRS: [&str; 2] = ["preference-train.jsonl", "preference-validation.jsonl"];

fn write_synced(path: PathBuf, text: String) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(text.as_bytes()).and_then(|()| file.sync_all())
}

/// The folder, under another name until it is whole.
pub(super) struct Draft {
    draft: TempDir,
    target: PathBuf,
    files: BTreeMap<&'static str, BufWriter<File>>,
    records: Counts,
    adjustments: Counts,
    cards: BTreeMap<String, Card>,
    /// The replies, each with its history, and the records that have been written.
    seen: HashSet<blake3::Hash>,
}

impl Draft {
    pub(super) fn begin(target: &Path) -> Result<Self> {
        let failed = |error: io::Error| Error::storage(target.display(), error);
        let taken = |reason: &str| Error::invalid("folder", format!("{} {reason}", target.display()));
        let target = match fs::read_dir(target).map(|mut entries| entries.next().is_none()) {
            Ok(true) => target.canonicalize(),
            Ok(false) => return Err(taken("is not empty")),
            Err(error) if error.kind() == ErrorKind::NotADirectory => return Err(taken("is not a folder")),
            Err(error) if error.kind() == ErrorKind::NotFound => std::path::absolute(target),
            Err(error) => Err(error),
        };
        let target = target.map_err(failed)?;
        let above = target.parent().unwrap_or(&target);
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        let draft =
            fs::create_dir_all(above).and_then(|()| builder.prefix(".training-").tempdir_in(above)).map_err(failed)?;
        let (mut files, mut records) = (BTreeMap::new(), Counts::new());
        for name in [TRACES, EVALS, ROWS].into_iter().chain(CHATS).chain(PAIRS) {
            files.insert(name, BufWriter::new(File::create(draft.path().join(name)).map_err(failed)?));
            records.insert(name.into(), 0);
        }
        let (adjustments, cards, seen) = Default::default();
        Ok(Self { draft, target, files, records, adjustments, cards, seen })
    }

    pub(super) fn write(
        mut self,
        revision: Revision,
        choices: &Choices,
        project: Option<&str>,
        meter: &Meter,
    ) -> Result<TrainingSet> {
        let selection = Selection::of(&wait(revision.sql("SELECT run_key FROM runs").collect())?)?;
        let mut families = BTreeMap::<usize, Group>::new();
        meter.start(Phase::Writing, selection.len());
        revision.load(&selection, |_, group| {
            for run in group {
                match choices.get(&run.1.run_key).and_then(|choice| choice.family) {
                    Some(family) => families.entry(family).or_default().push(run),
                    None => self.family(vec![run], choices, project)?,
                }
                meter.advance(1)?;
            }
            Ok(())
        })?;
        for family in families.into_values() {
            self.family(family, choices, project).and_then(|()| meter.advance(0))?;
        }
        let target = self.target.clone();
        self.finish(revision).map_err(|error| Error::storage(target.display(), error))
    }

    fn family(&mut self, mut family: Group, choices: &Choices, project: Option<&str>) -> Result<()> {
        forks::inherit(&mut family);
        let (mut accepted, mut rejected) = (Vec::<(Chat, Split)>::new(), Vec::new());
        for (trajectory, row) in family {
            let choice = choices.get(&row.run_key).ok_or_else(|| Error::internal("a run was not chosen"))?;
            let Choice { verdict, split, .. } = *choice;
            if verdict == LabelVerdict::Rejected {
                rejected.push(Chat::new(trajectory, &mut Counts::new()));
                continue;
            }
            self.trace(&Trace::new(&row.run_key, &trajectory, choice, project))?;
            let chat = Chat::new(trajectory, &mut self.adjustments);
            if let Some(example) = chat.example(&mut self.seen, &mut self.adjustments) {
                self.line(CHATS[split as usize], example)?;
            }
            accepted.push((chat, split));
        }
        for rejected in &rejected {
            let pairs = accepted.iter().filter_map(|(chat, split)| Some((chat.prefer_to(rejected)?, *split)));
            let pairs: Vec<_> = pairs.collect();
            count(&mut self.adjustments, "rejected_runs_without_pair", pairs.is_empty().into());
            for (pair, split) in pairs {
                if self.is_new(&pair, "pairs_duplicated") {
                    self.line(PAIRS[split as usize], pair)?;
                }
            }
        }
        Ok(())
    }

    fn trace(&mut self, trace: &Trace<'_>) -> Result<()> {
        self.line(TRACES, trace.record())?;
        count(&mut self.adjustments, "runs_without_eval_case", trace.exchange().is_none().into());
        let exchange = trace.exchange().filter(|exchange| self.is_new(&Json::of(exchange), "eval_cases_duplicated"));
        if let Some(exchange) = exchange {
            self.line(EVALS, trace.eval_case(exchange))?;
            self.line(ROWS, trace.instruction_row(exchange))?;
        }
        let card = self.cards.entry(Card::id(trace)).or_insert_with(|| Card::new(trace));
        card.add(trace, exchange.map(|_| trace.eval_id()));
        Ok(())
    }

    /// Whether a record is seen for the first time. If not, that is counted under `name`.
    fn is_new(&mut self, record: &Json, name: &str) -> bool {
        let is_new = self.seen.insert(blake3::hash(record.as_json_text().as_bytes()));
        count(&mut self.adjustments, name, (!is_new).into());
        is_new
    }

    fn line(&mut self, name: &'static str, record: impl std::fmt::Display) -> Result<()> {
        count(&mut self.records, name, 1);
        let file = self.files.get_mut(name).ok_or_else(|| Error::internal("a file was not begun"))?;
        writeln!(file, "{record}").map_err(|error| Error::storage(self.target.join(name).display(), error))
    }

    fn finish(self, revision: Revision) -> io::Result<TrainingSet> {
        let Self { mut draft, target, files, mut records, adjustments, cards, .. } = self;
        for (id, card) in &cards {
            let (name, folder) = (format!("context-cards/{id}.json"), draft.path());
            fs::create_dir_all(folder.join(&name).parent().unwrap_or(folder))?;
            write_synced(folder.join(&name), serde_json::to_string_pretty(card)? + "\n")?;
            write_synced(folder.join(&name).with_extension("md"), card.markdown())?;
            records.insert(name, 1);
        }
        let info = revision.info();
        let manifest = json!({
            "format": "pchronicle-training",
            "version": VERSION,
            "revision_id": info.id,
            "snapshot_id": info.snapshot_id,
            "changes": info.changes,
            "adjustments": adjustments,
            "records": records,
        });
        write_synced(draft.path().join("manifest.json"), format!("{manifest:#}\n"))?;
        files.into_values().try_for_each(|file| file.into_inner().map_err(io::Error::from)?.sync_all())?;
        fs::rename(draft.path(), &target)?;
        draft.disable_cleanup(true);
        Ok(TrainingSet { revision, records, adjustments })
    }
}
