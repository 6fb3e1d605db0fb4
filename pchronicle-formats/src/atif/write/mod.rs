mod step;

use std::collections::{HashMap, HashSet};

use pchronicle_core::format::Encoder;
use pchronicle_core::json::{Fields, Json};
use pchronicle_core::model::{Link, Relation, Run, Target, Trajectory, Usage};

use super::strict;
use crate::facts::{self, take_if};
use crate::family::{self, Family};
use step::StepWriter;

/// Deeper children become documents of their own, which keeps the output within readers' limits.
const MAX_NESTING: usize = 16;

pub(super) fn documents(runs: &[Trajectory], out: &mut Encoder<'_>) {
    let family = Family::of(runs, out);
    let embedded = |link: &Link| link.relation == Relation::Subagent && matches!(link.target, Target::Index(_));
    let mut roots: Vec<_> =
        (0..runs.len()).rev().filter(|&at| !family.parents[at].as_ref().is_some_and(embedded)).collect();
    while let Some(root) = roots.pop() {
        let document = Nest { runs, family: &family, roots: &mut roots }.trajectory(root, 0, out);
        out.record(document);
    }
}

struct Nest<'a> {
    runs: &'a [Trajectory],
    family: &'a Family,
    roots: &'a mut Vec<usize>,
}

/// References to subagents that are still to be written, by the id of their step.
type Spawns<'a> = HashMap<i64, Vec<(Option<&'a str>, &'static str, &'a str)>>;

impl<'a> Nest<'a> {
    fn trajectory(&mut self, at: usize, depth: usize, out: &mut Encoder<'_>) -> Json {
        let (trajectory, family) = (&self.runs[at], self.family);
        let run = &trajectory.run;
        let subagents: Vec<_> = family.children[at]
            .iter()
            .copied()
            .filter(|&child| family.parents[child].as_ref().is_some_and(|link| link.relation == Relation::Subagent))
            .collect();
        let mut spawns = self.spawns(at, &subagents, out);
        let steps = family::with_prompts(&trajectory.steps);
        let mut written = Vec::with_capacity(steps.len());
        for (step, id) in steps.iter().zip(1..) {
            let own = matches!(step, std::borrow::Cow::Borrowed(_));
            let spawned = own.then(|| spawns.remove(&step.step_id)).flatten().unwrap_or_default();
            written.push(StepWriter { run, out, spawned }.step(step, id, own));
        }
        if written.is_empty() {
            out.lose(run, "the run has no step: wrote an empty one");
            written.push(Json::decode(r#"{"step_id":1,"source":"system","message":""}"#));
        }

        let mut extra = facts::extra(trajectory, Run::default());
        extra.keep_some("attempt_id", run.attempt_id.as_ref());
        let times = || trajectory.steps.iter().flat_map(|step| step.timestamp);
        extra.keep_some("started_at", run.started_at.filter(|time| times().min() != Some(*time)));
        extra.keep_some("finished_at", run.finished_at.filter(|time| times().max() != Some(*time)));
        if let Some((id, link)) = family.parent(at).filter(|_| depth == 0) {
            facts::write_parent(&mut extra, id, link);
        }
        let totals = take_if(&mut extra, "final_metrics", |totals| strict::FINAL_METRICS.fits(totals));

        let mut document = Fields::new();
        document.keep("schema_version", Json::of("ATIF-v1.8"));
        document.keep_some("session_id", run.session_id.as_ref());
        let named = depth > 0
            || run.trajectory_id.is_some()
            || run.run_id.is_some()
            || run.session_id.is_none()
            || !family.children[at].is_empty();
        document.keep_some("trajectory_id", named.then(|| &family.ids[at]));
        document.keep("agent", agent(run, out));
        document.keep("steps", Json::array(&written));
        document.keep_some("notes", run.notes.as_ref());
        document.keep("final_metrics", totals.unwrap_or_else(|| final_metrics(trajectory, written.len())));
        document.keep_some("continued_trajectory_ref", crate::atif::continuation(run));
        if depth == MAX_NESTING {
            self.roots.extend(subagents.iter().rev());
        } else if !subagents.is_empty() {
            document.keep(
                "subagent_trajectories",
                Json::array(subagents.into_iter().map(|child| self.trajectory(child, depth + 1, out))),
            );
        }
        document.keep_some("extra", extra.non_empty());
        document.into()
    }

    fn spawns(&self, at: usize, subagents: &[usize], out: &mut Encoder<'_>) -> Spawns<'a> {
        let (run, family) = (&self.runs[at].run, self.family);
        let here: HashSet<_> = subagents.iter().flat_map(|&child| &self.runs[child].run.links.names).collect();
        let embedded = subagents
            .iter()
            .filter_map(|&child| Some((family.parents[child].as_ref()?, "trajectory_id", family.ids[child].as_str())));
        let elsewhere =
            run.links.children.iter().filter(|link| link.relation == Relation::Subagent).filter_map(|link| match &link
                .target
            {
                Target::Path(path) => Some((link, "trajectory_path", path.as_str())),
                Target::Name(name) if !here.contains(name) && !super::is_session_name(name) => {
                    Some((link, "trajectory_id", name.as_str()))
                }
                _ => None,
            });
        let mut spawns = Spawns::new();
        for (link, key, id) in embedded.chain(elsewhere) {
            match link.step_id {
                Some(step) => spawns.entry(step).or_default().push((link.tool_call_id.as_deref(), key, id)),
                None if matches!(link.target, Target::Index(_)) => {}
                None => out.lose(run, "the link to a subagent in another file that no step started"),
            }
        }
        spawns
    }
}

fn agent(run: &Run, out: &mut Encoder<'_>) -> Json {
    let (mut agent, mut extra) = (Fields::new(), run.agent.extra.clone());
    for (key, value) in [("name", &run.agent.name), ("version", &run.agent.version)] {
        if value.is_none() {
            out.lose(run, &format!("the agent's {key} is not known: wrote \"unknown\""));
        }
        agent.keep(key, Json::of(value.as_deref().unwrap_or("unknown")));
    }
    agent.keep_some("model_name", run.agent.model_name.as_ref());
    if let Some(tools) = &run.agent.tools {
        let place = if strict::TOOLS.fits(tools.tree().root()) { &mut agent } else { &mut extra };
        place.keep("tool_definitions", tools.clone());
    }
    agent.keep_some("extra", extra.non_empty());
    agent.into()
}

fn final_metrics(trajectory: &Trajectory, steps: usize) -> Json {
    let mut usage = Usage::default();
    trajectory.steps.iter().filter(|step| !step.is_copied).for_each(|step| usage.add(&step.usage));
    let within = |count: Option<u64>| count.and_then(|count| i64::try_from(count).ok());
    let mut totals = Fields::new();
    totals.keep_some("total_prompt_tokens", within(usage.prompt_tokens));
    totals.keep_some("total_completion_tokens", within(usage.completion_tokens));
    totals.keep_some("total_cached_tokens", within(usage.cached_tokens));
    totals.keep_some("total_cost_usd", usage.cost_usd);
    totals.keep_some("total_steps", Some(steps));
    totals.into()
}
