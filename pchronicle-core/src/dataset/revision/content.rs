//! When two runs are the same: by what was said and done in them, and by the history that they went on from.

use std::collections::HashMap;

use bundle::Digest;

use crate::dataset::background::wait;
use crate::dataset::browse::RunInfo;
use crate::dataset::error::Result;
use crate::dataset::load::Selection;
use crate::dataset::progress::Meter;
use crate::dataset::tables::Tables;
use crate::json::Json;
use crate::model::{Content, Relation, Speaker, Step};

/// The encoding that `docs/dataset-format.md` specifies for a label's `run_digest`. It must never change.
#[derive(Default)]
struct Encoding(Vec<u8>);

impl Encoding {
    fn count(&mut self, count: usize) {
        self.0.extend((count as u64).to_le_bytes());
    }

    fn text(&mut self, text: Option<&str>) {
        self.0.extend(text.map_or(u64::MAX, |text| text.len() as u64).to_le_bytes());
        self.0.extend(text.unwrap_or_default().as_bytes());
    }

    fn content(&mut self, content: Option<&Content>) {
        self.text(content.map(|content| content.text.as_str()));
        self.text(content.and_then(|content| content.structured.as_ref()).map(Json::as_json_text));
    }

    fn step(step: &Step) -> Digest {
        let mut it = Self::default();
        it.text(Some(step.source.as_str()));
        it.content(step.system_prompt.as_ref());
        it.content(step.user_prompt.as_ref());
        it.content(Some(&step.message));
        it.text(step.reasoning.as_deref());
        it.count(step.tool_calls.len());
        for call in &step.tool_calls {
            it.text(Some(&call.function_name));
            it.text(Some(call.arguments.as_json_text()));
            it.count(call.results.len());
            call.results.iter().for_each(|result| it.content(Some(&result.content)));
        }
        it.count(step.results.len());
        step.results.iter().for_each(|result| it.content(Some(&result.content)));
        Digest::of(&it.0)
    }

    /// A step without its results, which a fork may have got afresh.
    fn saying(step: &Step) -> Digest {
        let mut it = Self::default();
        it.text(Some(step.source.as_str()));
        it.content(Some(&step.message));
        for call in &step.tool_calls {
            it.text(Some(&call.function_name));
            it.text(Some(call.arguments.as_json_text()));
        }
        Digest::of(&it.0)
    }
}

fn join(digests: impl IntoIterator<Item = Digest>) -> Digest {
    Digest::of(&digests.into_iter().flat_map(|digest| *digest.as_bytes()).collect::<Vec<_>>())
}

/// A digest of what was said and done in some steps.
pub(crate) fn gist<'a>(steps: impl IntoIterator<Item = &'a Step>) -> Digest {
    join(steps.into_iter().map(Encoding::step))
}

/// What it takes of a step to tell how a fork meets its parent.
#[derive(Clone, Copy)]
pub(crate) struct Outline {
    step_id: i64,
    is_reply: bool,
    is_copied: bool,
    saying: Digest,
    whole: Digest,
}

impl Outline {
    pub(crate) fn of(steps: &[Step]) -> Vec<Self> {
        let outline = |step: &Step| Self {
            step_id: step.step_id,
            is_reply: step.source == Speaker::Agent,
            is_copied: step.is_copied,
            saying: Encoding::saying(step),
            whole: Encoding::step(step),
        };
        steps.iter().map(outline).collect()
    }
}

/// How a fork that marks no step as copied meets its parent.
pub(crate) struct Joint {
    /// How many of the parent's first steps are its history.
    pub(crate) history: usize,
    /// How many of those it repeats.
    pub(crate) repeated: usize,
}

impl Joint {
    pub(crate) fn of(parent: &[Outline], parent_step: Option<i64>, fork: &[Outline]) -> Option<Self> {
        let history = &parent[..=parent.iter().rposition(|step| Some(step.step_id) == parent_step)?];
        let repeated = history.iter().zip(fork).take_while(|(one, other)| one.saying == other.saying).count();
        let is_reply = |step: Option<&Outline>| step.is_some_and(|step| step.is_reply);
        let has_history = fork[..repeated].iter().any(|step| step.is_reply)
            // The link may name the very reply that the fork gave differently.
            || (repeated > 0 && repeated + 1 == history.len() && is_reply(history.last()) && is_reply(fork.get(repeated)));
        let history = if has_history { repeated } else { history.len() };
        (!fork.iter().any(|step| step.is_copied)).then_some(Self { history, repeated })
    }
}

/// The positions of each fork among `runs` and of its parent. A parent comes before its own forks.
pub(crate) fn forks(runs: &[&RunInfo]) -> Vec<(usize, usize)> {
    let positions: HashMap<_, _> = runs.iter().enumerate().map(|(at, run)| (&run.run_key, at)).collect();
    let parent = |run: &&RunInfo| {
        let is_fork = matches!(run.parent_relation, Some(Relation::Fork | Relation::Replay));
        positions.get(run.parent_run_key.as_ref().filter(|_| is_fork)?).copied()
    };
    let parents: Vec<_> = runs.iter().map(parent).collect();
    let mut forks: Vec<_> = parents.iter().enumerate().filter_map(|(at, parent)| Some((at, (*parent)?))).collect();
    forks.sort_by_cached_key(|(at, _)| std::iter::successors(Some(*at), |at| parents[*at]).take(runs.len()).count());
    forks
}

/// A digest of the history of each fork that only points to it. Two such forks may both say "Done."
/// and yet be different runs.
pub(crate) struct Histories(HashMap<String, Digest>);

impl Histories {
    pub(crate) fn read(tables: &Tables, meter: &Meter) -> Result<Self> {
        let sql = "WITH forks AS (SELECT run_key, parent_run_key FROM runs \
                   WHERE parent_relation IN ('fork', 'replay') AND parent_step IS NOT NULL \
                   AND run_key NOT IN (SELECT run_key FROM steps WHERE is_copied)) \
                   SELECT run_key FROM runs WHERE run_key IN \
                   (SELECT run_key FROM forks UNION ALL SELECT parent_run_key FROM forks)";
        let (mut rows, mut outlines, mut histories) = (Vec::new(), Vec::new(), HashMap::new());
        tables.load(&Selection::of(&wait(tables.sql(sql).collect())?)?, |_, group| {
            for (trajectory, row) in group {
                outlines.push(Outline::of(&trajectory.steps));
                rows.push(row);
            }
            meter.advance(0)
        })?;
        for (fork, parent) in forks(&rows.iter().collect::<Vec<_>>()) {
            let joint = Joint::of(&outlines[parent], rows[fork].parent_step, &outlines[fork]);
            if let Some(Joint { history, repeated }) = joint.filter(|joint| joint.repeated < joint.history) {
                let history = outlines[parent][..history].to_vec();
                histories.insert(rows[fork].run_key.clone(), join(history.iter().map(|step| step.whole)));
                outlines[fork].splice(..repeated, history);
            }
        }
        Ok(Self(histories))
    }

    /// What a run has in common with its duplicates alone, given the [`gist`] of its own steps.
    pub(crate) fn identity(&self, run_key: &str, gist: Digest) -> Digest {
        self.0.get(run_key).map_or(gist, |history| join([*history, gist]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_runs_digest_is_of_the_specified_bytes() {
        let text = |text: &str| [&(text.len() as u64).to_le_bytes()[..], text.as_bytes()].concat();
        let (null, none) = (vec![0xff; 8], vec![0; 8]);
        let step = [text("agent"), null.repeat(4), text("Done."), null.repeat(2), none.repeat(2)].concat();
        assert_eq!(gist(&[Step::new(Speaker::Agent, "Done.")]), Digest::of(Digest::of(&step).as_bytes()));
    }
}
