//! Context cards: what the accepted runs of one workflow have in common.

use std::collections::{BTreeMap, BTreeSet};

use bundle::Digest;
use serde::Serialize;

use super::folder::VERSION;
use super::records::Trace;
use crate::dataset::markdown::escape;

#[derive(Default, Serialize)]
pub(super) struct Card {
    version: u32,
    id: String,
    domain: String,
    workflow: String,
    goal: Option<String>,
    stable_rules: BTreeSet<String>,
    tool_contracts: BTreeMap<String, Contract>,
    human_approval_required_for: BTreeSet<String>,
    source_trace_count: u64,
    /// The most that one run spent.
    token_budget: Option<u64>,
    eval_refs: Vec<String>,
}

/// How a tool was called.
#[derive(Default, Serialize)]
struct Contract {
    calls: u64,
    arguments: BTreeSet<String>,
    /// Those that every call had.
    always: BTreeSet<String>,
}

/// A name that is safe as a file's, and is no other name's even where case is ignored.
fn slug(name: &str) -> String {
    let is_safe = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let safe: String =
        name.chars().take(48).map(|c| Some(c.to_ascii_lowercase()).filter(|c| is_safe(*c)).unwrap_or('-')).collect();
    if safe == name && !safe.is_empty() {
        safe
    } else {
        format!("{safe}_{:.12}", Digest::of(name.as_bytes()).to_string())
    }
}

impl Card {
    /// The card's place under `context-cards/`, without an extension.
    pub(super) fn id(trace: &Trace<'_>) -> String {
        format!("{}/{}", slug(&trace.domain), slug(&trace.workflow))
    }

    pub(super) fn new(trace: &Trace<'_>) -> Self {
        let (domain, workflow) = (trace.domain.clone(), trace.workflow.clone());
        Self { version: VERSION, id: Self::id(trace), domain, workflow, ..Self::default() }
    }

    pub(super) fn add(&mut self, trace: &Trace<'_>, eval_id: Option<String>) {
        let tagged = |name| trace.review.tagged(name).map(str::to_owned);
        self.goal = self.goal.take().or_else(|| tagged("goal").next());
        self.stable_rules.extend(tagged("rule"));
        self.human_approval_required_for.extend(tagged("approval"));
        self.source_trace_count += 1;
        self.eval_refs.extend(eval_id);
        let usage = trace.trajectory.run.totals.usage;
        let tokens = usage.prompt_tokens.into_iter().chain(usage.completion_tokens).reduce(u64::saturating_add);
        self.token_budget = self.token_budget.max(tokens);
        for call in trace.trajectory.steps.iter().filter(|step| !step.is_copied).flat_map(|step| &step.tool_calls) {
            let keys: BTreeSet<_> = call.arguments.tree().root().entries().map(|(key, _)| key.to_owned()).collect();
            let first = || Contract { always: keys.clone(), ..Contract::default() };
            let contract = self.tool_contracts.entry(call.function_name.clone()).or_insert_with(first);
            contract.calls += 1;
            contract.always.retain(|key| keys.contains(key));
            contract.arguments.extend(keys);
        }
    }

    pub(super) fn markdown(&self) -> String {
        let tools = self.tool_contracts.iter().map(|(name, tool)| {
            let spell = |key: &String| if tool.always.contains(key) { key.clone() } else { format!("{key}?") };
            let arguments: Vec<_> = tool.arguments.iter().map(spell).collect();
            format!("{name}({}): {} call(s)", arguments.join(", "), tool.calls)
        });
        let budget = self.token_budget.map_or("unknown".into(), |tokens| tokens.to_string());
        let mut text = format!("# {}: {}\n\n", escape(&self.domain), escape(&self.workflow));
        text.extend(self.goal.iter().map(|goal| format!("{}\n\n", escape(goal))));
        text += &format!("Accepted runs: {}. Most tokens spent by one: {budget}.\n", self.source_trace_count);
        for (heading, items) in [
            ("Rules", self.stable_rules.iter().cloned().collect::<Vec<_>>()),
            ("Needs a person's approval", self.human_approval_required_for.iter().cloned().collect()),
            ("Tools", tools.collect()),
            ("Eval cases", self.eval_refs.clone()),
        ] {
            text.extend((!items.is_empty()).then(|| format!("\n## {heading}\n\n")));
            text.extend(items.iter().map(|item| format!("- {}\n", escape(item))));
        }
        text
    }
}
