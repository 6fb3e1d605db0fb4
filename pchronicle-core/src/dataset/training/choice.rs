//! Which runs the labels accept, and on which side of the split each falls.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use bundle::{Digest, Timestamp};
use serde::Serialize;

use crate::dataset::browse::RunInfo;
use crate::dataset::kin::Kin;
use crate::dataset::label::{LabelInfo, LabelVerdict};
use crate::dataset::load::Selection;
use crate::dataset::revision::content::{Histories, gist};
use crate::json::Json;
use crate::model::{Relation, Speaker, Step, Trajectory};

/// The key in a run's `extra` under which its review goes, and so through redaction.
const KEY: &str = "training";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Split {
    Train,
    Validation,
}

/// What a run's labels say, beside their verdict.
#[derive(Clone, Debug, Default, Serialize)]
pub(super) struct Review {
    pub(super) authors: BTreeSet<String>,
    /// The mean of each author's latest score.
    pub(super) score: Option<f64>,
    pub(super) tags: BTreeSet<String>,
    pub(super) notes: Vec<String>,
}

impl Review {
    /// The review as the recipe left it. The host's own steps may have removed it.
    pub(super) fn of(trajectory: &Trajectory) -> Self {
        let kept = trajectory.run.extra.get(KEY).unwrap_or_default();
        let tree = kept.tree();
        let texts = |key| tree.root().get(key).items().filter_map(|item| item.as_str().map(str::to_owned));
        Self {
            authors: texts("authors").collect(),
            score: tree.root().get("score").as_f64(),
            tags: texts("tags").collect(),
            notes: texts("notes").collect(),
        }
    }

    /// What follows `name:` in the tags.
    pub(super) fn tagged<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.tags.iter().filter_map(move |tag| Some(tag.strip_prefix(name)?.strip_prefix(':')?.trim()))
    }
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Choice {
    pub(super) verdict: LabelVerdict,
    pub(super) split: Split,
    #[serde(flatten)]
    review: Review,
    #[serde(skip)]
    pub(super) labelled_at: Timestamp,
    /// Shared by the chosen runs that are forks of one another, if there are several.
    #[serde(skip)]
    pub(super) family: Option<usize>,
    #[serde(skip)]
    digest: Digest,
    #[serde(skip)]
    output: Option<String>,
}

/// For each run with a verdict, how it goes in, or why it does not.
pub(crate) struct Choices(HashMap<String, Result<Choice, &'static str>>);

impl Choices {
    pub(super) fn new(runs: &[RunInfo], labels: &[LabelInfo], histories: &Histories, validation: f64) -> Self {
        let (mut by_content, mut digests) = (HashMap::<_, Vec<_>>::new(), HashMap::new());
        for label in labels {
            let content = histories.identity(&label.run_key, label.run_digest);
            by_content.entry(content).or_default().push(label);
            digests.extend(label.verdict.map(|_| (label.run_key.as_str(), content)));
        }
        // Runs with the same content share their labels, so that a copy cannot escape a rejection.
        let decided: HashMap<_, _> = by_content.iter().map(|(digest, labels)| (digest, decide(labels))).collect();
        let mut choices = HashMap::new();
        let tasks = Kin::new(runs).with_parents(|_| true).with_same(|run| run.run_id.as_ref());
        // A subagent's prompt is no task of its own, and is often the same in unrelated runs.
        let task = |run: &'_ RunInfo| run.task.clone().filter(|_| run.parent_relation != Some(Relation::Subagent));
        let digest = |run: &RunInfo| digests.get(run.run_key.as_str());
        for group in tasks.with_same(|run| run.task_id.as_ref()).with_same(task).with_same(digest).groups() {
            let split = split(&group, validation);
            for (run, digest) in group.iter().filter_map(|run| Some((run, digest(run)?))) {
                choices.insert(run.run_key.clone(), decided[digest].clone().map(|choice| Choice { split, ..choice }));
            }
        }
        let is_fork = |relation| matches!(relation, Relation::Fork | Relation::Replay);
        for (family, group) in Kin::new(runs).with_parents(is_fork).with_same(digest).groups().iter().enumerate() {
            let chosen = |run: &&RunInfo| Some(choices.get(&run.run_key)?.as_ref().ok()?.verdict);
            let verdicts: Vec<_> = group.iter().filter_map(chosen).collect();
            let accepts_any = verdicts.iter().any(|verdict| *verdict != LabelVerdict::Rejected);
            for run in group {
                match choices.get_mut(&run.run_key) {
                    Some(Ok(choice)) if accepts_any => choice.family = (verdicts.len() > 1).then_some(family),
                    Some(rejected @ Ok(_)) => *rejected = Err("rejected"),
                    _ => {}
                }
            }
        }
        Self(choices)
    }

    pub(super) fn get(&self, run_key: &str) -> Option<&Choice> {
        self.0.get(run_key)?.as_ref().ok()
    }

    pub(super) fn accepts_any(&self) -> bool {
        self.0.values().any(Result::is_ok)
    }

    /// The chosen runs among `selection`. The others are counted, by cause.
    pub(crate) fn narrow(&self, mut selection: Selection, changes: &mut BTreeMap<String, u64>) -> Selection {
        selection.retain(|run_key| {
            let cause = self.0.get(run_key).map_or(Some("no_verdict"), |choice| choice.as_ref().err().copied());
            cause.inspect(|cause| *changes.entry(format!("dropped.{cause}")).or_default() += 1).is_none()
        });
        selection
    }

    /// Puts the review and the edited answer into a run, and says whether it is still what was labelled.
    pub(crate) fn apply(&self, run_key: &str, trajectory: &mut Trajectory) -> bool {
        let Some(choice) = self.get(run_key).filter(|choice| choice.digest == gist(&trajectory.steps)) else {
            return false;
        };
        trajectory.run.extra.set(KEY, Json::of(choice));
        if let Some(output) = &choice.output {
            let last = trajectory.steps.iter_mut().rfind(|step| step.source == Speaker::Agent);
            match last.filter(|step| step.tool_calls.is_empty() && !step.is_copied) {
                Some(answer) => (answer.message, answer.reasoning) = (output.as_str().into(), None),
                None => trajectory.push(Step::new(Speaker::Agent, output.as_str())),
            }
        }
        true
    }
}

/// Each author's latest verdict on each of the runs stands, and they must agree.
fn decide(labels: &[&LabelInfo]) -> Result<Choice, &'static str> {
    let (mut standing, mut scores, mut review) = (BTreeMap::new(), BTreeMap::new(), Review::default());
    for (at, label) in labels.iter().enumerate() {
        standing.extend(label.verdict.map(|verdict| ((&label.author, &label.run_key), (at, verdict))));
        scores.extend(label.score.map(|score| (&label.author, score)));
        review.authors.insert(label.author.clone());
        review.tags.extend(label.tags.iter().cloned());
        review.notes.extend(label.note.clone().filter(|note| !review.notes.contains(note)));
    }
    review.score = (!scores.is_empty()).then(|| scores.values().map(|score| score / scores.len() as f64).sum());
    let rejections = standing.values().filter(|(_, verdict)| *verdict == LabelVerdict::Rejected).count();
    if rejections > 0 && rejections < standing.len() {
        return Err("disputed");
    }
    // An acceptance does not undo another author's correction.
    let decisive = standing.into_values().max_by_key(|(at, verdict)| (*verdict == LabelVerdict::Edited, *at));
    let (label, verdict) = decisive.map(|(at, verdict)| (labels[at], verdict)).ok_or("no_verdict")?;
    let (labelled_at, digest, output) = (label.created_at, label.run_digest, label.output.clone());
    Ok(Choice { verdict, split: Split::Train, review, labelled_at, family: None, digest, output })
}

/// The side of a task and all that descends from it. It follows from the task's name alone, so it
/// stays the same as the Dataset grows, unless a new run ties two tasks together.
fn split(group: &[&RunInfo], validation: f64) -> Split {
    let names = group.iter().map(|run| {
        let name = run.task_id.as_ref().or(run.task.as_ref());
        (run.parent_run_key.is_some(), run.task_id.is_none(), name.is_none(), name.unwrap_or(&run.run_key))
    });
    let hash = blake3::hash(names.min().map_or(&[], |(.., name)| name.as_bytes()));
    let place = u32::from_be_bytes(std::array::from_fn(|at| hash.as_bytes()[at]));
    if f64::from(place) < validation * 2f64.powi(32) { Split::Validation } else { Split::Train }
}
