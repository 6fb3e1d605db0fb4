//! A run as a trace record, an eval case and an instruction row, with the fields of agentic-stack's flywheel.

use bundle::Digest;
use serde_json::{Value, json};

use super::chat::has_media;
use super::choice::{Choice, Review};
use crate::model::{Speaker, Trajectory};

const SUMMARY_CHARACTERS: usize = 500;

/// An accepted run, redacted.
pub(super) struct Trace<'a> {
    pub(super) trajectory: &'a Trajectory,
    pub(super) review: Review,
    pub(super) domain: String,
    pub(super) workflow: String,
    choice: &'a Choice,
    project: Option<&'a str>,
    /// Of the `run_key`.
    hash: String,
    /// The prompt, unless it has media.
    input: Option<&'a str>,
    /// The final answer, if the run ends in one.
    output: Option<&'a str>,
    /// Whether the answer rests on the prompt alone: there was no earlier turn, and no later prompt.
    stands_alone: bool,
}

impl<'a> Trace<'a> {
    pub(super) fn new(run_key: &str, trajectory: &'a Trajectory, choice: &'a Choice, project: Option<&'a str>) -> Self {
        let (review, steps) = (Review::of(trajectory), &trajectory.steps);
        let name = |key: &str, default: &str| {
            let stated = trajectory.run.extra.get(key).and_then(|name| serde_json::from_str(name.as_json_text()).ok());
            review.tagged(key).next().map(str::to_owned).or(stated).unwrap_or_else(|| default.to_owned())
        };
        let prompts = steps.iter().enumerate().flat_map(|(at, step)| {
            let typed = (step.source == Speaker::User).then_some(&step.message);
            typed
                .into_iter()
                .chain(&step.user_prompt)
                .filter(|prompt| !prompt.is_empty())
                .map(move |prompt| (at, prompt))
        });
        let prompts: Vec<_> = prompts.collect();
        let first_reply = steps.iter().position(|step| step.source == Speaker::Agent && !step.is_copied);
        // Harnesses send their own context first, so the task is the last prompt before the reply.
        let prompt = prompts.iter().rfind(|(at, _)| Some(*at) <= first_reply);
        let last_reply = steps.iter().rposition(|step| step.source == Speaker::Agent);
        let answer = last_reply.map(|at| &steps[at]).filter(|step| step.tool_calls.is_empty() && !step.is_copied);
        let is_follow_up = |(at, _): &(usize, _)| Some(*at) > first_reply && Some(*at) <= last_reply;
        Self {
            domain: name("domain", "general"),
            workflow: name("workflow", trajectory.run.agent.name.as_deref().unwrap_or("general")),
            hash: Digest::of(run_key.as_bytes()).to_string(),
            input: prompt.filter(|(_, prompt)| !has_media(prompt)).map(|(_, prompt)| prompt.text.as_str()),
            output: answer.map(|step| step.message.text.as_str()).filter(|text| !text.trim().is_empty()),
            stands_alone: !prompts.iter().any(is_follow_up)
                && !steps.iter().any(|step| step.is_copied && step.source == Speaker::Agent),
            trajectory,
            review,
            choice,
            project,
        }
    }

    fn id(&self, kind: &str) -> String {
        format!("{kind}-{:.16}", self.hash)
    }

    pub(super) fn eval_id(&self) -> String {
        self.id("eval")
    }

    /// The prompt and the answer, if the two make sense with nothing else.
    pub(super) fn exchange(&self) -> Option<(&str, &str)> {
        self.input.zip(self.output).filter(|_| self.stands_alone)
    }

    fn tagged<'s>(&'s self, name: &'s str) -> Vec<&'s str> {
        self.review.tagged(name).collect()
    }

    pub(super) fn record(&self) -> Value {
        let (run, review) = (&self.trajectory.run, &self.review);
        let summary = |text: &str| match text.char_indices().nth(SUMMARY_CHARACTERS) {
            Some((end, _)) => format!("{}…", &text[..end]),
            None => text.to_owned(),
        };
        let uses = if self.exchange().is_some() {
            &["training", "eval", "context_card"][..]
        } else {
            &["training", "context_card"]
        };
        json!({
            "id": self.id("trace"),
            "created_at": run.started_at,
            "project": self.project,
            "domain": self.domain,
            "workflow": self.workflow,
            "skill": review.tagged("skill").next(),
            "host": run.agent.name,
            "model_used": run.agent.model_name,
            "input_summary": self.input.map(summary),
            // Of the redacted text: a hash of the raw one would let a guess at a secret be tested.
            "input_hash": self.input.map(|input| Digest::of(input.as_bytes())),
            "raw_input_stored": false,
            "pii_level": null,
            "redaction_status": "passed",
            "context_tokens_before": self.trajectory.steps.iter().filter_map(|step| step.usage.prompt_tokens).max(),
            "context_tokens_after": null,
            "output_summary": self.output.map(summary),
            "human_review": {
                "status": self.choice.verdict,
                "authors": review.authors,
                "at": self.choice.labelled_at,
                "score": review.score,
                "notes": review.notes,
            },
            "eval_tags": review.tags,
            "failure_modes": self.tagged("failure"),
            "trainable": true,
            "target_use": uses,
            "model_target": null,
            "source_run_id_hash": self.hash,
            "split": self.choice.split,
        })
    }

    pub(super) fn eval_case(&self, (input, output): (&str, &str)) -> Value {
        json!({
            "id": self.eval_id(),
            "domain": self.domain,
            "workflow": self.workflow,
            "input_redacted": input,
            "expected_behavior": output,
            "forbidden_behavior": self.tagged("forbid"),
            "rubric": self.tagged("rubric"),
            "tags": self.review.tags,
            "source_trace_ids": [self.id("trace")],
            "split": self.choice.split,
        })
    }

    pub(super) fn instruction_row(&self, (input, output): (&str, &str)) -> Value {
        let system =
            self.trajectory.steps.iter().take(1).find_map(|step| {
                step.system_prompt.as_ref().or((step.source == Speaker::System).then_some(&step.message))
            });
        json!({
            "instruction": system.map_or("", |prompt| &prompt.text),
            "context": self.tagged("rule").join("\n"),
            "input": input,
            "output": output,
            "metadata": {
                "domain": self.domain,
                "workflow": self.workflow,
                "source_trace_ids": [self.id("trace")],
                "split": self.choice.split,
                "pii_level": null,
                "trainable": true,
                "project": self.project,
                "harness": self.trajectory.run.agent.name,
            },
        })
    }
}
