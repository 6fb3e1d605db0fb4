//! Replacing matches in every text of a run.

mod disguises;
mod entropy;
mod files;
#[cfg(feature = "report")]
mod mask;
mod secrets;
mod text;
mod vendors;

use std::borrow::Cow;

#[cfg(feature = "report")]
pub(crate) use mask::Mask;
pub(super) use secrets::VERSION as SECRETS_VERSION;
pub(super) use text::{Placeholders, Rules};

use crate::json::{Fields, Json, Kind, Node};
use crate::model::{Agent, Content, Link, Run, Step, Target, ToolCall, ToolResult, Trajectory};

pub(super) struct Redactor<'a> {
    rules: &'a Rules,
    placeholders: &'a mut Placeholders,
}

// The model's records are taken apart without `..`, so that a new field cannot be forgotten here.
impl<'a> Redactor<'a> {
    pub(super) fn new(rules: &'a Rules, placeholders: &'a mut Placeholders) -> Self {
        Self { rules, placeholders }
    }

    pub(super) fn trajectory(&mut self, Trajectory { run, steps }: &mut Trajectory) {
        self.run(run);
        steps.iter_mut().for_each(|step| self.step(step));
    }

    fn run(&mut self, run: &mut Run) {
        let Run {
            run_id,
            session_id,
            trajectory_id,
            attempt_id,
            agent,
            task_id,
            task,
            outcome,
            notes,
            evidence,
            extra,
            links,
            index: _,
            format: _,
            reward: _,
            started_at: _,
            finished_at: _,
            totals: _,
            original,
        } = run;
        let Agent { name, version, model_name, tools, extra: agent_extra } = agent;
        let ids = [run_id, session_id, trajectory_id, attempt_id, task_id];
        ids.into_iter().flatten().chain(&mut links.names).for_each(|id| self.id(id));
        [task, outcome, notes, name, version, model_name].into_iter().flatten().for_each(|text| self.text(text));
        [evidence, tools].into_iter().flatten().for_each(|json| self.json(json));
        [extra, agent_extra].into_iter().for_each(|fields| self.fields(fields));
        for Link { target, tool_call_id: call_id, relation: _, step_id: _ } in
            links.parent.iter_mut().chain(&mut links.children)
        {
            match target {
                Target::Index(_) => {}
                Target::Name(text) | Target::Path(text) => self.id(text),
                Target::Imported { path, name, index: _ } => {
                    name.iter_mut().chain([path]).for_each(|text| self.id(text))
                }
            }
            call_id.iter_mut().for_each(|id| self.id(id));
        }
        *original = Default::default();
    }

    fn step(&mut self, step: &mut Step) {
        let Step {
            model_name,
            message,
            reasoning,
            reasoning_effort,
            system_prompt,
            user_prompt,
            tool_calls,
            results,
            metrics,
            extra,
            step_id: _,
            source: _,
            timestamp: _,
            finished_at: _,
            usage: _,
            latency_ms: _,
            ttft_ms: _,
            llm_call_count: _,
            is_copied: _,
            identity: _,
        } = step;
        [model_name, reasoning].into_iter().flatten().for_each(|text| self.text(text));
        [system_prompt, user_prompt]
            .into_iter()
            .flatten()
            .chain([message])
            .for_each(|content| self.content(None, content));
        reasoning_effort.iter_mut().for_each(|json| self.json(json));
        [metrics, extra].into_iter().for_each(|fields| self.fields(fields));
        for ToolCall { tool_call_id, function_name, arguments, results, extra, duration_ms: _ } in tool_calls {
            let name = files::prints_secret(arguments.as_json_text()).then_some(files::PRINTED);
            self.id(tool_call_id);
            self.text(function_name);
            self.json(arguments);
            self.fields(extra);
            results.iter_mut().for_each(|result| self.result(name, result));
        }
        results.iter_mut().for_each(|result| self.result(None, result));
    }

    fn result(
        &mut self,
        name: Option<&str>,
        ToolResult { tool_call_id: call_id, content, extra, is_error: _ }: &mut ToolResult,
    ) {
        call_id.iter_mut().for_each(|id| self.id(id));
        self.content(name, content);
        self.fields(extra);
    }

    fn content(&mut self, name: Option<&str>, Content { text, structured }: &mut Content) {
        // The text repeats the structured value, whose matches are the ones to count.
        self.placeholders.is_repeating = structured.is_some();
        self.named(name, text);
        self.placeholders.is_repeating = false;
        structured.iter_mut().for_each(|json| self.json(json));
    }

    pub(super) fn text(&mut self, text: &mut String) {
        self.named(None, text);
    }

    /// An id is no secret for being random. A report shows none, and needs them to match the tables'.
    pub(super) fn id(&mut self, id: &mut String) {
        if !self.placeholders.is_mask {
            self.named(Some("id"), id);
        }
    }

    fn named(&mut self, name: Option<&str>, text: &mut String) {
        if let Cow::Owned(redacted) = self.rules.replace(name, text, self.placeholders) {
            *text = redacted;
        }
    }

    fn fields(&mut self, fields: &mut Fields) {
        if let Some(redacted) = fields.non_empty().and_then(|fields| self.redacted(&fields.to_json())) {
            *fields = redacted.tree().root().into();
        }
    }

    fn json(&mut self, json: &mut Json) {
        if let Some(redacted) = self.redacted(json) {
            *json = redacted;
        }
    }

    /// The value with its matches replaced, if it has any.
    fn redacted(&mut self, json: &Json) -> Option<Json> {
        let before = self.placeholders.given;
        let redacted = self.node(None, json.tree().root());
        (self.placeholders.given > before).then_some(redacted)
    }

    /// `name` is that of the member which holds the value.
    fn node(&mut self, name: Option<&str>, node: Node<'_>) -> Json {
        match node.kind() {
            Kind::Array => Json::array(node.items().map(|item| self.node(name, item))),
            Kind::Object => {
                // Headers and variables also come as `{"name": …, "value": …}`.
                let stated = node.get("name").or(node.get("key")).as_str();
                let mut fields = Fields::new();
                for (key, value) in node.entries() {
                    let value = self.node(stated.filter(|_| key == "value").or(Some(key)), value);
                    fields.keep(&self.rules.replace(None, key, self.placeholders), value);
                }
                fields.into()
            }
            // A number can be a secret too, and then becomes a string.
            _ => match node.scalar().map(|text| self.rules.replace(name, text, self.placeholders)) {
                Some(Cow::Owned(redacted)) => Json::of(&redacted),
                _ => node.to_json(),
            },
        }
    }
}
