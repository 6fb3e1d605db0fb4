//! Parents and copied context across Sources.

use std::collections::HashMap;

use super::link::StepMark;
use super::{CopyScope, Link, Links, Relation, StepIdentity, Target, Trajectory};

/// A run, as [`resolve`] sees it.
#[derive(Debug, Clone, Copy)]
pub struct LinkedRun<'a> {
    source: &'a str,
    index: usize,
    links: &'a Links,
}

impl<'a> LinkedRun<'a> {
    /// `source` is the path or URL of the run's Source, and `index` its position there.
    pub fn new(source: &'a str, index: usize, links: &'a Links) -> Self {
        Self { source, index, links }
    }
}

/// A resolved parent.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Parent {
    /// Its position in the slice given to [`resolve`], or to a [format's writer](crate::format::SourceFormat::write).
    pub run: usize,
    /// How the child descends from it.
    pub relation: Relation,
    /// Its step at which the child begins.
    pub step_id: Option<i64>,
    /// Its call that started the child.
    pub tool_call_id: Option<String>,
}

/// What the other runs reveal about one run.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Resolution {
    /// The parent, if it is among the runs.
    pub parent: Option<Parent>,
    /// Steps that are copies of another run's, beyond those that the Source itself flags.
    pub copied_steps: Vec<i64>,
}

impl Resolution {
    /// Flags the copied steps of the run that this was resolved for, and recomputes its totals.
    pub fn apply(&self, trajectory: &mut Trajectory) {
        let copied: std::collections::HashSet<_> = self.copied_steps.iter().collect();
        for step in &mut trajectory.steps {
            step.is_copied |= copied.contains(&step.step_id);
        }
        trajectory.summarize();
    }
}

/// Finds each run's parent and copied steps, giving one [`Resolution`] per run.
///
/// This is a pure function of the set of runs: their order changes nothing but the positions.
///
/// 1. A run's own statement of its parent wins over a parent's list of children, unless it names no
///    step and one of that parent's subagents lists it. A path wins over a name. Where several runs
///    share a name, the one whose path is nearest wins, and a tie links nothing. No cycle is made.
/// 2. Of the runs that hold a step with one [`StepIdentity`], one owns it, and in the others it is
///    a copy. An ancestor comes before its descendants; otherwise the run that began first, then the
///    one that went its own way first, is taken for the original.
/// 3. A run with no stated parent that opens with copies is a fork of the last one's owner.
pub fn resolve(runs: &[LinkedRun<'_>]) -> Vec<Resolution> {
    let mut order: Vec<usize> = (0..runs.len()).collect();
    order.sort_by_key(|&run| (runs[run].source, runs[run].index));
    let directory = Directory::new(runs, &order);
    let mut forest = Forest { resolved: vec![Resolution::default(); runs.len()], up: (0..runs.len()).collect() };
    for &run in &order {
        if let Some(link) = &runs[run].links.parent
            && let Some(parent) = directory.find(run, &link.target)
        {
            forest.adopt(run, parent, link);
        }
    }
    let mut listed: Vec<_> =
        order.iter().flat_map(|&run| runs[run].links.children.iter().map(move |link| (run, link))).collect();
    listed.sort_by_key(|(_, link)| matches!(link.target, Target::Name(_)));
    for (run, link) in listed {
        if let Some(child) = directory.find(run, &link.target) {
            forest.adopt(child, run, link);
        }
    }
    forest.mark_copies(runs, order);
    forest.resolved
}

struct Directory<'a> {
    runs: &'a [LinkedRun<'a>],
    by_position: HashMap<(&'a str, usize), usize>,
    by_path: HashMap<String, usize>,
    /// Each list is sorted by path, so that a run's nearest namesakes are its neighbours.
    by_name: HashMap<&'a str, Vec<usize>>,
}

impl<'a> Directory<'a> {
    fn new(runs: &'a [LinkedRun<'a>], order: &[usize]) -> Self {
        let (mut by_position, mut by_path) = (HashMap::new(), HashMap::new());
        let mut by_name = HashMap::<_, Vec<_>>::new();
        for &at in order {
            let run = &runs[at];
            by_position.insert((run.source, run.index), at);
            if run.index == 0 {
                by_path.entry(normalize(run.source)).or_insert(at);
            }
            for name in &run.links.names {
                let holders = by_name.entry(name.as_str()).or_default();
                if holders.last() != Some(&at) {
                    holders.push(at);
                }
            }
        }
        Self { runs, by_position, by_path, by_name }
    }

    fn find(&self, from: usize, target: &Target) -> Option<usize> {
        let LinkedRun { source, index, .. } = self.runs[from];
        match target {
            Target::Index(index) => self.by_position.get(&(source, *index)).copied(),
            Target::Path(path) => {
                let folder = source.rfind(['/', '\\']).map_or("", |end| &source[..=end]);
                // A path written on another machine still finds the file beside this one.
                let name = file_name(path);
                let absolute = path.starts_with('/') || path.contains(':');
                let tries = match absolute {
                    true => [path.clone(), format!("{folder}{name}")],
                    false => [format!("{folder}{path}"), format!("{folder}{name}")],
                };
                let mut found = tries.iter().filter_map(|path| self.by_path.get(&normalize(path)));
                found.find(|&&run| run != from).copied()
            }
            Target::Name(name) => {
                let holders = self.by_name.get(name.as_str())?;
                let place =
                    holders.partition_point(|&run| (self.runs[run].source, self.runs[run].index) < (source, index));
                let near = &holders[place.saturating_sub(2)..holders.len().min(place + 3)];
                let others = near.iter().filter(|&&run| run != from);
                let mut scored: Vec<_> = others.map(|&run| (nearness(source, self.runs[run].source), run)).collect();
                scored.sort_unstable();
                let (best, run) = scored.pop()?;
                scored.last().is_none_or(|next| next.0 < best).then_some(run)
            }
            Target::Imported { path, index, name: None } => self.by_position.get(&(path.as_str(), *index)).copied(),
            Target::Imported { path, index, name: Some(name) } => {
                let holders = self.by_name.get(name.as_str())?.iter().map(|&run| (run, self.runs[run]));
                let alike = holders.filter(|(_, run)| run.index == *index && file_name(run.source) == file_name(path));
                let alike: Vec<_> = alike.collect();
                // Names collide, so a file that has moved must be the only one of its kind.
                alike.iter().find(|(_, run)| run.source == path || alike.len() == 1).map(|(run, _)| *run)
            }
        }
    }
}

pub(crate) fn file_name(path: &str) -> &str {
    path.rsplit(['/', '\\']).next().unwrap_or(path)
}

/// How many leading components two paths share. The folder `x` counts as near to the file `x.jsonl`.
fn nearness(a: &str, b: &str) -> usize {
    if a == b {
        return usize::MAX;
    }
    let alike =
        |(a, b): &(&str, &str)| a == b || a.strip_suffix(".jsonl") == Some(b) || b.strip_suffix(".jsonl") == Some(a);
    a.split('/').zip(b.split('/')).take_while(alike).count()
}

/// Folds `.` and `..`, and drops a compression suffix, which links do not mention.
fn normalize(path: &str) -> String {
    let path = path.strip_suffix(".gz").or(path.strip_suffix(".zst")).unwrap_or(path);
    let mut parts = Vec::new();
    for part in path.trim_start_matches("file://").split(['/', '\\']) {
        match part {
            "." => {}
            ".." if parts.last().is_some_and(|last| *last != "..") => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

struct Forest {
    resolved: Vec<Resolution>,
    /// Some ancestor of each run, or the run itself at a root.
    up: Vec<usize>,
}

#[derive(PartialEq, Eq, Hash, Clone, Copy)]
enum Scope<'a> {
    Global,
    Root(usize),
    /// Siblings still share their copies when the parent's file is gone.
    MissingParent(&'a Target),
}

impl Forest {
    fn root(&mut self, mut run: usize) -> usize {
        while self.up[run] != run {
            self.up[run] = self.up[self.up[run]];
            run = self.up[run];
        }
        run
    }

    fn adopt(&mut self, child: usize, parent: usize, link: &Link) {
        let root = self.root(parent);
        if link.relation == Relation::Subagent && self.is_delegated_below(child, parent) {
            self.resolved[child].parent = None;
        }
        match &mut self.resolved[child].parent {
            Some(known) if known.run == parent => {
                known.step_id = known.step_id.or(link.step_id);
                known.tool_call_id = known.tool_call_id.take().or_else(|| link.tool_call_id.clone());
            }
            slot @ None if root != child => {
                let Link { relation, step_id, .. } = *link;
                *slot = Some(Parent { run: parent, relation, step_id, tool_call_id: link.tool_call_id.clone() });
                self.up[child] = root;
            }
            _ => {}
        }
    }

    /// Whether `child` only names the session that it worked for, and `spawner` is another subagent there.
    fn is_delegated_below(&self, child: usize, spawner: usize) -> bool {
        let delegator = |run: usize| self.resolved[run].parent.as_ref().filter(|it| it.relation == Relation::Subagent);
        let Some(stated) = delegator(child).filter(|it| it.step_id.is_none() && it.run != spawner) else {
            return false;
        };
        let above = std::iter::successors(Some(spawner), |&run| Some(delegator(run)?.run));
        above.take_while(|&run| run != child).any(|run| run == stated.run)
    }

    fn depths(&self) -> Vec<usize> {
        let mut depths = vec![0; self.resolved.len()];
        for start in 0..depths.len() {
            let (mut chain, mut run) = (Vec::new(), start);
            while let (0, Some(parent)) = (depths[run], &self.resolved[run].parent) {
                chain.push(run);
                run = parent.run;
            }
            for (below, link) in chain.into_iter().rev().enumerate() {
                depths[link] = depths[run] + below + 1;
            }
        }
        depths
    }

    fn mark_copies(&mut self, runs: &[LinkedRun<'_>], mut order: Vec<usize>) {
        order.retain(|&run| !runs[run].links.steps.is_empty());
        let mut holders = HashMap::<StepIdentity, u32>::new();
        for mark in order.iter().flat_map(|&run| &runs[run].links.steps) {
            *holders.entry(mark.identity).or_default() += 1;
        }
        let depths = self.depths();
        order.sort_by_cached_key(|&run| {
            let links = runs[run].links;
            let own = links.steps.iter().find(|mark| holders[&mark.identity] == 1);
            let began = links.steps[0].micros;
            (depths[run], links.parent.is_some(), began, own.map(|mark| mark.micros), links.steps.len())
        });
        let scopes: Vec<_> = order.iter().map(|&run| self.scope(runs, run)).collect();
        let mut owners = HashMap::<(Scope<'_>, StepIdentity), (usize, i64)>::new();
        for (run, scope) in order.into_iter().zip(scopes) {
            let (mut leading, mut branch) = (true, None);
            let shared = |mark: &StepMark| holders[&mark.identity] > 1;
            for mark in &runs[run].links.steps {
                let owner = shared(mark).then(|| *owners.entry((scope, mark.identity)).or_insert((run, mark.step_id)));
                let owner = owner.filter(|owner| owner.0 != run);
                leading &= owner.is_some();
                if leading {
                    branch = owner;
                }
                if leading || (owner.is_some() && scope == Scope::Global) {
                    self.resolved[run].copied_steps.push(mark.step_id);
                }
            }
            if let Some((owner, step_id)) = branch
                && (runs[run].links.parent.is_none() || self.resolved[run].parent.is_some())
            {
                self.adopt(run, owner, &Link::new(Target::Index(0), Relation::Fork).at(Some(step_id), None));
            }
        }
    }

    fn scope<'a>(&mut self, runs: &[LinkedRun<'a>], run: usize) -> Scope<'a> {
        let root = self.root(run);
        match (runs[run].links.copy_scope, &runs[root].links.parent) {
            (CopyScope::Global, _) => Scope::Global,
            (CopyScope::Family, Some(missing)) => Scope::MissingParent(&missing.target),
            (CopyScope::Family, None) => Scope::Root(root),
        }
    }
}
