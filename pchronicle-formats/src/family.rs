//! What writers share: who descends from whom, and steps in the shape that a target can hold.

use std::borrow::Cow;

use pchronicle_core::format::{Encoder, UniqueIds};
use pchronicle_core::json::{Fields, Json, Node};
use pchronicle_core::model::{Content, CopyScope, Link, Run, Speaker, Step, Target, ToolResult, Trajectory};

/// The runs of one call to a writer, with an id and a parent for each.
pub(crate) struct Family {
    /// Unique in the file.
    pub(crate) ids: Vec<String>,
    /// A parent in this family is a [`Target::Index`] of its position in it.
    pub(crate) parents: Vec<Option<Link>>,
    pub(crate) children: Vec<Vec<usize>>,
}

impl Family {
    pub(crate) fn of(runs: &[Trajectory], out: &mut Encoder<'_>) -> Self {
        let mut family = Self { ids: Vec::new(), parents: Vec::new(), children: vec![Vec::new(); runs.len()] };
        for (at, Trajectory { run, .. }) in runs.iter().enumerate() {
            family.ids.push(out.unique_id(&own_id(run)));
            family.parents.push(match (out.parent_of(at), &run.links.parent) {
                (Some(parent), _) => {
                    family.children[parent.run].push(at);
                    Some(Link::new(Target::Index(parent.run), parent.relation).at(parent.step_id, parent.tool_call_id))
                }
                (None, Some(link)) if matches!(link.target, Target::Name(_)) => Some(link.clone()),
                (None, Some(_)) => {
                    out.lose(run, "the link to a parent that is not written with the run");
                    None
                }
                (None, None) => None,
            });
        }
        family
    }

    /// The id of a run's parent, and the link to it.
    pub(crate) fn parent(&self, at: usize) -> Option<(&str, &Link)> {
        let link = self.parents[at].as_ref()?;
        match &link.target {
            Target::Index(parent) => Some((&self.ids[*parent], link)),
            Target::Name(name) => Some((name, link)),
            _ => None,
        }
    }
}

/// The key, among a step's free-form data, of the id by which a fork's copy of the step is recognized.
pub(crate) const IDENTITY: &str = "step_identity";

/// A step's free-form data, with its identity.
pub(crate) fn step_extra(step: &Step) -> Fields {
    let mut extra = step.extra.clone();
    extra.keep_some(IDENTITY, step.identity);
    extra
}

/// Takes back the identity that a writer of ours put among a step's free-form data.
pub(crate) fn restore_identity(step: &mut Step) {
    step.identity = step.extra.get(IDENTITY).and_then(|identity| identity.deserialize_as().ok());
    if step.identity.is_some() {
        step.extra.remove(IDENTITY);
    }
}

/// For a target with no links: identities that hold only among relatives reveal nothing there.
pub(crate) fn lose_identities(run: &Run, steps: &[Step], out: &mut Encoder<'_>) {
    if run.links.copy_scope != CopyScope::Global && steps.iter().any(|step| step.identity.is_some() && !step.is_copied)
    {
        out.lose(run, "the ids that reveal copied steps: a fork that is converted apart counts them again");
    }
}

/// The best id that a run has, or one made from its position.
pub(crate) fn own_id(run: &Run) -> String {
    let mut ids = [&run.trajectory_id, &run.run_id, &run.session_id].into_iter().flatten();
    ids.find(|id| !id.trim().is_empty()).cloned().unwrap_or_else(|| format!("run-{}", run.index + 1))
}

/// The steps, with a step of its own for each attached prompt that differs from the one before.
pub(crate) fn with_prompts(steps: &[Step]) -> Vec<Cow<'_, Step>> {
    let mut all = Vec::with_capacity(steps.len());
    let mut last: [Option<&Content>; 2] = [None; 2];
    for step in steps {
        for (last, (role, prompt)) in
            last.iter_mut().zip([(Speaker::System, &step.system_prompt), (Speaker::User, &step.user_prompt)])
        {
            if let Some(prompt) = prompt.as_ref().filter(|prompt| !prompt.is_empty() && *last != Some(prompt)) {
                let mut own = Step::new(role, prompt.clone());
                (own.step_id, own.is_copied, *last) = (step.step_id, step.is_copied, Some(prompt));
                all.push(Cow::Owned(own));
            }
        }
        all.push(Cow::Borrowed(step));
    }
    all
}

/// Leaves out a prompt that only repeats the last one.
#[derive(Default)]
pub(crate) struct Prompts<'a>([Option<Node<'a>>; 2]);

impl<'a> Prompts<'a> {
    pub(crate) fn attach(&mut self, step: &mut Step, given: [Node<'a>; 2]) {
        for ((last, prompt), slot) in self.0.iter_mut().zip(given).zip([&mut step.system_prompt, &mut step.user_prompt])
        {
            if !prompt.is_blank() && !last.is_some_and(|last| last.same_as(prompt)) {
                (*slot, *last) = (Some(prompt.into()), Some(prompt));
            }
        }
    }
}

/// Content for a place that takes any JSON.
pub(crate) fn any(content: &Content) -> Json {
    content.structured.clone().unwrap_or_else(|| Json::of(&content.text))
}

/// A result's free-form data, with its verdict and, if it is unlinked, the id that led nowhere.
pub(crate) fn result_extra(result: &ToolResult, linked: bool) -> Fields {
    let mut extra = result.extra.clone();
    extra.keep_some("is_error", result.is_error);
    extra.keep_some("unmatched_call_id", result.tool_call_id.as_ref().filter(|_| !linked));
    extra
}

/// A step's metrics under ATIF's names, which Storyline borrows.
pub(crate) fn usage(step: &Step) -> Fields {
    let mut metrics = Fields::new();
    metrics.keep_some("prompt_tokens", step.usage.prompt_tokens);
    metrics.keep_some("completion_tokens", step.usage.completion_tokens);
    metrics.keep_some("cached_tokens", step.usage.cached_tokens);
    metrics.keep_some("cost_usd", step.usage.cost_usd);
    metrics
}

/// Makes call ids unique within a scope, as `<id>#2`, `<id>#3` and so on.
#[derive(Default)]
pub(crate) struct CallIds(UniqueIds);

impl CallIds {
    pub(crate) fn claim(&mut self, id: &str, run: &Run, out: &mut Encoder<'_>) -> String {
        let unique = self.0.claim(if id.trim().is_empty() { "call" } else { id });
        if unique != id {
            out.lose(run, "a call id that is blank or repeats: it was renamed");
        }
        unique
    }
}

/// A tool's name, for a format that requires one.
pub(crate) fn tool_name<'a>(name: &'a str, run: &Run, out: &mut Encoder<'_>) -> &'a str {
    if name.trim().is_empty() {
        out.lose(run, "a call has no tool name: wrote \"unknown\"");
        return "unknown";
    }
    name
}
