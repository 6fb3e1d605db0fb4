//! Sorting each side's runs into tries, and matching their tasks.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use super::statistics::{amounts, pass_at, shares};
use super::{Comparison, Side, Task, TaskChange, Tries};
use crate::dataset::browse::RunInfo;
use crate::dataset::error::{Error, Result};
use crate::dataset::kin::Kin;
use crate::dataset::progress::Meter;
use crate::dataset::report::page::counted;
use crate::dataset::report::runs::{self, Judge};
use crate::dataset::revision::redact::Mask;
use crate::model::{Relation, Usage};

/// The usual values of k. The most tries that every task has is one more.
const KS: [usize; 5] = [1, 2, 3, 5, 10];

#[derive(PartialEq)]
struct Try {
    /// The run that speaks for it.
    run: RunInfo,
    passed: Option<bool>,
    reward: Option<f64>,
    usage: Usage,
}

/// A side's tries by task. Those that name no task are under none.
fn tries(side: &Side, meter: &Meter) -> Result<BTreeMap<Option<String>, Vec<Try>>> {
    let (all, judge) =
        (runs::all(&side.tables, meter)?, Judge::new(&side.tables, side.view.success.as_deref(), meter)?);
    let filters = side.filters.iter().map(|condition| runs::passing(&side.tables, condition, meter));
    let filters = filters.collect::<Result<Vec<_>>>()?;
    let is_part = |relation| matches!(relation, Relation::Subagent | Relation::Continuation);
    let (mut tasks, mut names) = (BTreeMap::<_, Vec<_>>::new(), [BTreeSet::new(), BTreeSet::new()]);
    for mut group in Kin::new(&all).with_parents(is_part).with_same(|run| run.run_id.as_ref()).groups() {
        // A Run's rows include Attempts that were interrupted, and side conversations with no outcome.
        group.sort_by_key(|run| {
            (run.parent_relation.is_some_and(is_part), judge.of(run).is_none(), run.outcome.is_none(), run.started_at)
        });
        let run = group[0];
        let own = group.iter().filter(|run| run.parent_relation != Some(Relation::Subagent) && judge.of(run).is_some());
        let last = own.max_by_key(|run| (run.reward.is_some(), run.outcome.is_some(), run.started_at));
        let deciding = last.copied().unwrap_or(run);
        let passed = judge.of(deciding);
        let fits = |wanted: &Option<String>, name: &Option<String>| wanted.is_none() || wanted == name;
        names[0].extend(run.model_name.as_deref());
        names[1].extend(run.agent_name.as_deref());
        if fits(&side.model, &run.model_name)
            && fits(&side.agent, &run.agent_name)
            && filters.iter().all(|kept| kept.contains(&run.run_key))
        {
            let usage = runs::usage(group.iter().copied());
            let task = run.task_id.clone().or_else(|| run.task.clone());
            tasks.entry(task).or_default().push(Try { run: run.clone(), passed, reward: deciding.reward, usage });
        }
    }
    if tasks.is_empty() {
        let [models, agents] = names.map(|names| names.into_iter().take(20).collect::<Vec<_>>());
        let reason =
            format!("no run is on the side {:?}; there are models {models:?} and agents {agents:?}", side.name);
        return Err(Error::invalid("comparison", reason));
    }
    Ok(tasks)
}

fn summary(tries: &[Try]) -> Tries {
    let keys = |passed| tries.iter().filter(|it| it.passed == passed).map(|it| it.run.run_key.clone()).collect();
    let mean = |figure: fn(&Try) -> Option<f64>| {
        let stated: Vec<_> = tries.iter().filter(|it| it.passed.is_some()).filter_map(figure).collect();
        (!stated.is_empty()).then(|| stated.iter().sum::<f64>() / stated.len() as f64)
    };
    Tries {
        passed: keys(Some(true)),
        failed: keys(Some(false)),
        unjudged: keys(None),
        cost_usd: mean(|it| it.usage.cost_usd),
        tokens: mean(|it| Some(it.usage.prompt_tokens? as f64 + it.usage.completion_tokens? as f64)),
        reward: mean(|it| it.reward),
    }
}

fn change(old: &Tries, new: &Tries) -> TaskChange {
    match (new.passed.len() * old.judged()).cmp(&(old.passed.len() * new.judged())) {
        _ if old.judged() == 0 || new.judged() == 0 => TaskChange::Unpaired,
        Ordering::Less if old.failed.is_empty() && new.passed.is_empty() => TaskChange::Broke,
        Ordering::Less => TaskChange::Worse,
        Ordering::Greater if old.passed.is_empty() && new.failed.is_empty() => TaskChange::Fixed,
        Ordering::Greater => TaskChange::Better,
        Ordering::Equal => TaskChange::Same,
    }
}

pub(super) fn compare(sides: [Side; 2], meter: &Meter) -> Result<Comparison> {
    let (mut old, mut new) = (tries(&sides[0], meter)?, tries(&sides[1], meter)?);
    if old == new {
        let [baseline, candidate] = sides.map(|side| side.name);
        let reason = format!(
            "the sides {baseline:?} and {candidate:?} hold the same runs; tell them apart by model, agent, filter or Snapshot"
        );
        return Err(Error::invalid("comparison", reason));
    }
    let nameless = [&mut old, &mut new].into_iter().filter_map(|side| side.remove(&None)).flatten().count();
    let (mut tasks, mut inherited) = (Vec::new(), 0);
    let mut mask = Mask::new(sides.iter().all(|side| side.view.shows_secrets));
    for name in old.keys().chain(new.keys()).cloned().collect::<BTreeSet<_>>() {
        let (old, mut new) = (old.remove(&name).unwrap_or_default(), new.remove(&name).unwrap_or_default());
        // A later Snapshot of a growing Dataset still holds the baseline's runs, which would dilute its own.
        let earlier: BTreeMap<_, _> = old.iter().map(|it| (&it.run.run_key, it)).collect();
        let is_earlier = |it: &Try| earlier.get(&it.run.run_key).is_some_and(|earlier| *earlier == it);
        if new.len() > old.len() && new.iter().filter(|it| is_earlier(it)).count() == old.len() {
            new.retain(|it| !is_earlier(it));
            inherited += old.len();
        }
        let (baseline, candidate) = (summary(&old), summary(&new));
        tasks.push(Task {
            name: mask.masked(&name.unwrap_or_default()),
            change: change(&baseline, &candidate),
            baseline,
            candidate,
        });
    }
    let rate = |it: &Tries| it.passed.len() as f64 / it.judged().max(1) as f64;
    let size = |it: &Task| {
        if it.change == TaskChange::Unpaired { 0.0 } else { (rate(&it.candidate) - rate(&it.baseline)).abs() }
    };
    tasks.sort_by(|one, other| one.change.cmp(&other.change).then(size(other).total_cmp(&size(one))));

    let paired = || {
        tasks.iter().filter(|task| task.change != TaskChange::Unpaired).map(|task| [&task.baseline, &task.candidate])
    };
    let fewest = |[old, new]: &[&Tries; 2]| old.judged().min(new.judged());
    let Some(common) = paired().map(|both| fewest(&both)).min() else {
        let reason = "no task has a verdict on both sides; tasks are matched by task_id or task, and judged by reward or outcome";
        return Err(Error::invalid("comparison", reason));
    };
    let pass_at = KS.into_iter().chain([common]).collect::<BTreeSet<_>>().into_iter().filter_map(|k| {
        let chances = paired()
            .filter(|both| fewest(both) >= k)
            .map(|both| both.map(|it| pass_at(k, it.passed.len(), it.judged())));
        Some((k as u64, shares(&chances.collect::<Vec<_>>())?))
    });
    let measure = |figure: fn(&Tries) -> Option<f64>| {
        amounts(&paired().filter_map(|[old, new]| Some([figure(old)?, figure(new)?])).collect::<Vec<_>>())
    };
    let unjudged = tasks.iter().map(|task| task.baseline.unjudged.len() + task.candidate.unjudged.len()).sum();
    let notes = [
        (tasks.len() - paired().count(), "task", "with a verdict on one side at most"),
        (unjudged, "try", "with no verdict"),
        (nameless, "try", "with no task"),
        (inherited, "try", "of the baseline's, from the candidate's side, which has later ones"),
    ];
    let notes = notes.into_iter().filter(|(count, ..)| *count > 0);
    let notes = notes.map(|(count, noun, why)| format!("Left out: {} {why}.", counted(count as u64, noun)));
    Ok(Comparison {
        pass_at: pass_at.collect(),
        cost_usd: measure(|it| it.cost_usd),
        tokens: measure(|it| it.tokens),
        reward: measure(|it| it.reward),
        notes: notes.collect(),
        sides,
        tasks,
    })
}
