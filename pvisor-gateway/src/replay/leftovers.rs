//! Finds the processes that the tool calls of a prefix have left running.
//!
//! Such a job would do on an open network what it did in the original, so the network stays closed while one lives.

use std::collections::HashSet;

use pvisor_core::driver::ProcessActivity;

#[derive(Default)]
pub(super) struct Leftovers {
    /// The processes of the agent program, and whatever else ran before the first tool call.
    own: HashSet<u64>,
    commands: HashSet<u64>,
    /// A reply that is acted on has been served.
    pub(super) has_begun: bool,
    /// The agent starts a process for each request, so only what has left its tree of processes counts.
    is_script: bool,
    /// Those of the last listing, once the prefix is over.
    left: Option<HashSet<u64>>,
}

impl Leftovers {
    /// Takes a listing from the time of a request. One from inside is that of the latest command, which may be new.
    pub(super) fn note(&mut self, processes: &[ProcessActivity], is_inside: bool, user_agent: Option<&str>) {
        let is_one_shot = |client: &str| ["curl/", "Wget", "HTTPie/"].iter().any(|name| client.starts_with(name));
        self.is_script = is_inside && user_agent.is_none_or(is_one_shot);
        let latest = processes.iter().map(|process| process.command).max();
        let new_agent = latest.filter(|command| is_inside && self.commands.insert(*command));
        let is_own = |process: &&ProcessActivity| !self.has_begun || Some(process.command) == new_agent;
        let own: Vec<_> = processes.iter().filter(is_own).map(|process| process.id).collect();
        self.own.extend(own);
    }

    /// Takes a listing from after the prefix, with parents first, and says whether any is left.
    pub(super) fn remain(&mut self, processes: &[ProcessActivity]) -> bool {
        let mut left = HashSet::new();
        for process in processes.iter().filter(|process| !self.own.contains(&process.id)) {
            // A new process without a parent may be that of one that has ended since.
            let descends = |before: &HashSet<u64>| {
                before.contains(&process.id)
                    || process.parent.map_or(!before.is_empty(), |parent| left.contains(&parent))
            };
            let is_request = self.is_script && process.parent.is_some_and(|parent| !left.contains(&parent));
            if !is_request && self.left.as_ref().is_none_or(descends) {
                left.insert(process.id);
            }
        }
        !self.left.insert(left).is_empty()
    }

    pub(super) fn has_looked(&self) -> bool {
        self.left.is_some()
    }

    pub(super) fn any(&self) -> bool {
        self.left.as_ref().is_some_and(|left| !left.is_empty())
    }
}
