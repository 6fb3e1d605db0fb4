//! Tells whether a process that an earlier tool call left running may have changed files.

use std::collections::{BTreeSet, HashMap, HashSet};

/// One process of a command, as an executor sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProcessActivity {
    /// A number that no other process of the boundary has had.
    pub id: u64,
    /// Its parent, unless that is no process of a command.
    pub parent: Option<u64>,
    /// The same for all processes of one command, and higher for a later command.
    pub command: u64,
    /// A count that rises whenever the process writes or runs a program, if that can be read.
    pub work: Option<u64>,
}

impl ProcessActivity {
    /// The process with these fields.
    pub fn new(id: u64, parent: Option<u64>, command: u64, work: Option<u64>) -> Self {
        Self { id, parent, command, work }
    }
}

/// What was going on when the processes were listed.
pub(super) struct Moment {
    /// How many commands have a process.
    pub(super) commands: usize,
    /// The turns whose tool calls may have run since the last listing.
    pub(super) turns: BTreeSet<u64>,
    /// Whether an agent program is asking its model.
    pub(super) is_request: bool,
}

#[derive(Debug)]
struct Leftover {
    work: Option<u64>,
    /// The turns of which one started it.
    turns: BTreeSet<u64>,
}

#[derive(Debug, Default)]
pub(super) struct Background {
    /// The processes of the agent program itself, which does what its tool calls say.
    agent: HashSet<u64>,
    leftovers: HashMap<u64, Leftover>,
    /// The last listing may have missed a process.
    is_incomplete: bool,
}

impl Background {
    /// Takes a listing, with parents first, and says whether a leftover may have written since the last one.
    pub(super) fn observe(&mut self, processes: Option<&[ProcessActivity]>, moment: &Moment) -> bool {
        let (before, processes) = (std::mem::take(self), processes.unwrap_or_default());
        let commands: BTreeSet<_> = processes.iter().map(|process| process.command).collect();
        self.is_incomplete = commands.len() < moment.commands;
        // What a turn that is still open has started is that turn's own work.
        let counts = |leftover: &Leftover| leftover.turns.is_empty() || !leftover.turns.is_subset(&moment.turns);
        let agent_command = commands.last().filter(|_| moment.is_request && moment.turns.is_empty());
        let mut was_active = before.is_incomplete;
        for &ProcessActivity { id, parent, command, work } in processes {
            let earlier = before.leftovers.get(&id).or_else(|| {
                let parent = parent.filter(|parent| self.leftovers.contains_key(parent))?;
                before.leftovers.get(&parent)
            });
            let turns = match earlier {
                Some(earlier) => {
                    let is_new = !before.leftovers.contains_key(&id);
                    was_active |= counts(earlier) && (is_new || work.is_none() || work != earlier.work);
                    earlier.turns.clone()
                }
                None if before.agent.contains(&id) || agent_command == Some(&command) => {
                    self.agent.insert(id);
                    continue;
                }
                None => moment.turns.clone(),
            };
            self.leftovers.insert(id, Leftover { work, turns });
        }
        // Nobody knows what a process did before it ended.
        was_active || before.leftovers.iter().any(|(id, leftover)| !self.leftovers.contains_key(id) && counts(leftover))
    }
}
