//! Facts about a run that formats keep among their free-form data.

use pchronicle_core::format::{Output, Severity};
use pchronicle_core::json::{Fields, Json, Kind, Node};
use pchronicle_core::model::{CopyScope, Link, Run, Speaker, Target, Trajectory};

/// The key under which a format with no place for a parent is given one.
const PARENT: &str = "parent_trajectory";

/// The key that says among which runs the steps' identities prove a copy, where that is not among all.
const COPY_SCOPE: &str = "step_identity_scope";

/// The key of other formats' leftovers, in Storyline's shape.
pub(crate) const LEFTOVERS: &str = "unknown_fields";

/// Keeps the members of an `extra` object, or the value itself if it is something else.
pub(crate) fn absorb(fields: &mut Fields, extra: Node<'_>) {
    match extra.kind() {
        Kind::Object => extra.entries().for_each(|(key, value)| fields.keep(key, value)),
        _ if extra.is_blank() => {}
        _ => fields.keep_node("extra", extra),
    }
}

/// Whether each of a document's runs can have a copy of what they have in common. If not, that is reported.
pub(crate) fn is_cheap_to_share(common: &Fields, runs: usize, out: &mut Output<'_>) -> bool {
    let is_cheap = runs < 2 || common.to_json().as_json_text().len().saturating_mul(runs) <= 256 << 20;
    if !is_cheap {
        out.report_line(Severity::Warning, None, "what the runs share is too large to copy; only the first keeps it");
    }
    is_cheap
}

pub(crate) fn verdict(correct: bool) -> String {
    if correct { "succeeded" } else { "failed" }.to_owned()
}

fn word(node: Node<'_>) -> Option<String> {
    node.scalar().filter(|word| !word.is_empty()).map(str::to_owned)
}

/// The name of a task. A table with gaps turns its whole numbers into floats, so `7.0` is `7`.
pub(crate) fn task_id(node: Node<'_>) -> Option<String> {
    let whole = node.as_i64().filter(|_| node.kind() == Kind::Number);
    whole.map(|number| number.to_string()).or_else(|| word(node))
}

/// A reward: a number, a boolean, or an object that holds one, under a usual name or as its only member.
pub(crate) fn reward(node: Node<'_>) -> Option<f64> {
    let [reward, value, score] = node.pick(["reward", "value", "score"]);
    let only = node.entries().next().filter(|_| node.len() == 1).map_or(node, |(_, only)| only);
    let node = reward.or(value).or(score).or(only);
    node.as_f64().or_else(|| node.as_bool().map(f64::from))
}

/// Reports a reward that is text and no plain number, such as `"0,5"`, if no other was found.
pub(crate) fn doubt_reward(run: &Run, data: Node<'_>, out: &mut Output<'_>) {
    if run.reward.is_none()
        && let Some(text) = data.pick(["reward", "score"]).into_iter().find(|node| is_text(*node))
    {
        out.warn(text, format_args!("{text} is not a plain number; the reward is unknown"));
    }
}

/// Fills in the task, outcome, reward and parent from the keys that producers use, where still unknown.
/// These are free-form, so a value of another type is no fault: it stays in `extra`.
pub(crate) fn read(run: &mut Run, data: Node<'_>) {
    if data.is_empty() {
        return;
    }
    let [stated_id, task, task_name, instance_id, parent, scope] =
        data.pick(["task_id", "task", "task_name", "instance_id", PARENT, COPY_SCOPE]);
    if scope.as_str() == Some("family") {
        run.links.copy_scope = CopyScope::Family;
    }
    let [id, name] = task.pick(["id", "name"]);
    run.task = run.task.take().or_else(|| task_id(task));
    // A `task` with spaces in it is the task's text, and no name to group by.
    let label = || task_id(task).filter(|task| !task.contains(char::is_whitespace));
    run.task_id = run
        .task_id
        .take()
        .or_else(|| [stated_id, task_name, instance_id, id, name].into_iter().find_map(task_id))
        .or_else(label);

    let [outcome, correct, success, resolved, passed, status, exit_status] =
        data.pick(["outcome", "correct", "success", "resolved", "passed", "status", "exit_status"]);
    run.outcome = run.outcome.take().or_else(|| outcome.as_str().and(word(outcome))).or_else(|| {
        let asked = data.pick(["is_correct", "is_success", "is_resolved", "is_passed"]);
        let stated = [outcome, correct, success, resolved, passed].into_iter().chain(asked).find_map(Node::as_bool);
        stated.map(verdict).or_else(|| [status, exit_status].into_iter().find_map(|node| node.as_str().and(word(node))))
    });
    let [given, score, rewards, verifier] = data.pick(["reward", "score", "rewards", "verifier_result"]);
    run.reward = run.reward.or_else(|| [given, score, rewards, verifier.get("rewards")].into_iter().find_map(reward));

    let [id, relation, step_id, call_id] = parent.pick(["id", "relation", "step_id", "call_id"]);
    if let (None, Some(id), Some(relation)) =
        (&run.links.parent, word(id), relation.as_str().and_then(|name| name.parse().ok()))
    {
        run.links.parent = Some(Link::new(Target::Name(id), relation).at(step_id.as_i64(), word(call_id)));
    }
}

/// The task, unless a reader would find it again in the first prompt or the task's name.
pub(crate) fn stated_task(trajectory: &Trajectory) -> Option<&str> {
    let task = trajectory.run.task.as_deref()?;
    let prompts = trajectory
        .steps
        .iter()
        .flat_map(|step| (step.source == Speaker::User).then_some(&step.message).into_iter().chain(&step.user_prompt));
    let derived =
        trajectory.run.task_id.as_deref() == Some(task) || prompts.into_iter().any(|prompt| prompt.text == task);
    (!derived).then_some(task)
}

/// Adds the task, outcome and reward to free-form data, where [`read`] would not already find them.
/// `known` holds what the record says in other places.
pub(crate) fn write(trajectory: &Trajectory, data: &mut Fields, mut known: Run) {
    let run = &trajectory.run;
    read(&mut known, data.to_json().tree().root());
    let mut put = |key, value: Option<Json>, held: bool| {
        if let Some(value) = value.filter(|_| !held) {
            let old = data.remove(key);
            data.keep(key, value);
            data.keep_some(key, old);
        }
    };
    put("task_id", run.task_id.as_ref().map(Json::of), known.task_id == run.task_id);
    put("task", stated_task(trajectory).map(Json::of), known.task == run.task);
    put("outcome", run.outcome.as_ref().map(Json::of), known.outcome == run.outcome);
    put("reward", run.reward.as_ref().map(Json::of), known.reward == run.reward);
}

/// The run's free-form data, with all the facts that no format has a place for.
pub(crate) fn extra(trajectory: &Trajectory, known: Run) -> Fields {
    let run = &trajectory.run;
    let mut extra = run.extra.clone();
    extra.remove(PARENT);
    write(trajectory, &mut extra, known);
    extra.keep_some(COPY_SCOPE, Some(run.links.copy_scope).filter(|scope| *scope != CopyScope::Global));
    extra.keep_some("run_id", run.run_id.as_ref());
    extra.keep_some("evidence", run.evidence.as_ref());
    extra
}

/// Records a parent for a reader of ours to find.
pub(crate) fn write_parent(extra: &mut Fields, id: &str, link: &Link) {
    let mut parent = Fields::new();
    parent.keep("id", Json::of(id));
    parent.keep("relation", Json::of(link.relation.as_str()));
    parent.keep_some("step_id", link.step_id);
    parent.keep_some("call_id", link.tool_call_id.as_ref());
    extra.set(PARENT, parent);
}

/// Attaches what a root `_storyline` key holds for the run at this pointer.
pub(crate) fn attach_leftovers(run: &mut Run, carrier: Node<'_>, pointer: &str) {
    if carrier.exists() {
        run.extra.keep_node(LEFTOVERS, carrier.get(LEFTOVERS).get("by_trajectory").get(pointer));
    }
}

pub(crate) type Fits = fn(Node<'_>) -> bool;

/// Takes a member out, if it has the type that its place in the target requires.
pub(crate) fn take_if(fields: &mut Fields, key: &str, fits: impl Fn(Node<'_>) -> bool) -> Option<Json> {
    fields.get(key).filter(|value| fits(value.tree().root()))?;
    fields.remove(key)
}

pub(crate) fn is_text(node: Node<'_>) -> bool {
    node.as_str().is_some_and(|text| !text.trim().is_empty())
}

pub(crate) fn is_flag(node: Node<'_>) -> bool {
    node.kind() == Kind::Bool
}

pub(crate) fn is_integer(node: Node<'_>) -> bool {
    node.kind() == Kind::Number && node.scalar().is_some_and(|digits| digits.parse::<i64>().is_ok())
}
