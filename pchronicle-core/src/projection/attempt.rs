//! The runs of one Attempt.

use bundle::{
    AttemptId, Event, Identity, Record, RunId,
    exchange::Exchange,
    lifecycle::{self, Finished, ImportedParent, Scored, Started, Stop},
};

use super::{
    Problem, Projection, conversation,
    steps::{HostStep, Writer},
    turns::Turns,
};
use crate::json::Json;
use crate::model::{Link, Relation, Run, Speaker, Target, Trajectory};

pub(super) struct Attempt {
    id: AttemptId,
    /// The main conversation's run.
    run: Run,
    retry_of: Option<AttemptId>,
    /// How many of its parent's replies it begins with.
    parent_replies: Option<u64>,
    stop: Option<Stop>,
    turns: Turns,
    host_steps: Vec<HostStep>,
}

impl Attempt {
    pub(super) fn new(run_id: RunId, id: AttemptId) -> Self {
        let mut run = Run { run_id: Some(run_id.to_string()), attempt_id: Some(id.to_string()), ..Run::default() };
        run.links.names.push(id.to_string());
        Self {
            id,
            run,
            retry_of: None,
            parent_replies: None,
            stop: None,
            turns: Turns::default(),
            host_steps: Vec::new(),
        }
    }

    pub(super) fn retry_of(&self) -> Option<AttemptId> {
        self.retry_of
    }

    pub(super) fn add(&mut self, event: &Event) -> bundle::Result<()> {
        let run = &mut self.run;
        if let Some(exchange) = event.record::<Exchange>()? {
            return self.turns.add(event.seq, exchange);
        } else if let Some(step) = event.record::<lifecycle::Step>()? {
            self.host_steps.push(HostStep { seq: event.seq, at: event.timestamp, step });
        } else if let Some(Started { evidence, .. }) = event.record()? {
            run.evidence = Some(Json::of(&evidence));
        } else if let Some(Scored { reward, .. }) = event.record()? {
            run.reward = Some(reward);
        } else if let Some(stop) = event.record::<Stop>()? {
            run.extra.keep_some("stop", Some(&stop));
            self.stop = Some(stop);
        } else if let Some(Finished { outcome, unrecorded, .. }) = event.record()? {
            run.outcome = Some(outcome.name(self.stop.as_ref()));
            run.finished_at = Some(event.timestamp);
            run.extra.keep_some("unrecorded_events", (unrecorded > 0).then_some(unrecorded));
        } else if event.kind == Identity::KIND {
            let Identity { task, task_id, metadata, agent, parent, imported_parent, retry_of, .. } =
                event.record()?.unwrap_or_default();
            (run.task, run.agent.name, run.started_at, self.retry_of) = (task, agent, Some(event.timestamp), retry_of);
            run.task_id = task_id;
            // Under a key of its own, so that no key of the host's can stand for one of ours.
            run.extra.keep_some("metadata", (!metadata.is_empty()).then_some(metadata));
            if let Some(parent) = parent {
                run.links.parent = Some(Link::new(Target::Name(parent.attempt_id.to_string()), parent.relation));
                run.extra.keep_some("parent_run_id", Some(parent.run_id));
                run.extra.keep_some("parent_replies", parent.step);
                self.parent_replies = parent.step;
            } else if let Some(ImportedParent { path, index, name, step, step_id, .. }) = imported_parent {
                let target = Target::Imported { path, index, name };
                run.links.parent = Some(Link::new(target, Relation::Replay).at(step_id, None));
                run.extra.keep_some("parent_replies", Some(step));
            }
        }
        Ok(())
    }

    /// Appends the Attempt's runs, the main one first.
    pub(super) fn finish(self, projection: &mut Projection) {
        let turns = self.turns.into_list();
        let conversations = conversation::group(&turns);
        let first = projection.trajectories.len();
        let (mut trajectories, unlinked) = Writer::new(&turns, first).write(self.run, &conversations, self.host_steps);
        let step_id = self.parent_replies.and_then(|replies| branch_point(&trajectories, replies));
        if let Some(link) = trajectories.first_mut().and_then(|main| main.run.links.parent.as_mut()) {
            link.step_id = link.step_id.or(step_id);
        }
        projection.trajectories.extend(trajectories);
        projection.problems.extend(unlinked.into_iter().map(|(seq, call)| Problem {
            attempt_id: self.id,
            seq,
            message: format!("a tool result names the call `{call}`, which does not exist; it is kept unlinked"),
        }));
    }
}

/// Once a replay holds all the replies that it copies, its last copy has the number of the parent's step.
fn branch_point(runs: &[Trajectory], replies: u64) -> Option<i64> {
    let copied = |step: &&crate::model::Step| step.is_copied && step.source == Speaker::Agent;
    let held = runs.iter().flat_map(|run| &run.steps).filter(copied).count();
    runs.first()?.steps.iter().rfind(copied).filter(|_| held as u64 >= replies).map(|step| step.step_id)
}
