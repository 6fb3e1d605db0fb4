//! From what pChronicle reads to what the Gateway replays. Neither crate knows the other.

use bundle::lifecycle::ImportedParent;
use pchronicle_core::model::{LinkedRun, Relation, Speaker, Trajectory, resolve};
use pvisor_gateway::replay::{Conversation, Original};

use crate::Result;

/// The run at `index` of the first file, with its subagents from any of the files, and how many runs that leaves out.
///
/// Each file is given by its path and its runs.
pub fn original(files: &[(String, Vec<Trajectory>)], index: usize) -> Result<(Original, usize)> {
    let (path, own) = files.first().ok_or("there is no file to replay")?;
    let main = own.iter().position(|trajectory| trajectory.run.index == index);
    let main = main.ok_or_else(|| format!("{path} holds {} runs, and none at index {index}", own.len()))?;
    let (linked, runs): (Vec<_>, Vec<_>) = files
        .iter()
        .flat_map(|(path, runs)| runs.iter().map(move |one| (LinkedRun::new(path, one.run.index, &one.run.links), one)))
        .unzip();
    let mut subagents = vec![Vec::new(); runs.len()];
    for (run, resolution) in resolve(&linked).into_iter().enumerate() {
        if let Some(parent) = resolution.parent.filter(|parent| parent.relation == Relation::Subagent) {
            subagents[parent.run].push((run, parent.step_id));
        }
    }
    let (mut family, mut next) = (vec![(main, conversation(runs[main]))], 0);
    while let Some(&(parent, _)) = family.get(next) {
        let started = subagents[parent].iter();
        family.extend(started.map(|&(run, step_id)| (run, conversation(runs[run]).subagent_of(next, step_id))));
        next += 1;
    }
    let parent = ImportedParent::new(path, index, runs[main].run.links.names.first().cloned());
    let original = Original::from_trajectory(family.into_iter().map(|(_, conversation)| conversation), parent)?;
    Ok((original, runs.len() - next))
}

fn conversation(trajectory: &Trajectory) -> Conversation {
    let replies = trajectory.steps.iter().filter(|step| step.source == Speaker::Agent);
    Conversation::new(trajectory.transcript()).step_ids(replies.map(|step| step.step_id))
}
