use pchronicle_core::format::Encoder;
use pchronicle_core::json::{Fields, Json, Node};
use pchronicle_core::model::{Content, CopyScope, Run, Speaker, Step, ToolCall, Trajectory};

use super::strict;
use crate::facts::{self, is_text, take_if};
use crate::family::{self, CallIds};
use crate::media::{self, Part};

/// One step as messages: what is said, then what answers it.
struct Turn {
    said: Option<Json>,
    answers: Vec<Json>,
    unlinked: Vec<Json>,
}

struct Messages<'a, 'e> {
    run: &'a Run,
    out: &'a mut Encoder<'e>,
    /// Rows find a call by its id alone, so there ids must be unique in the whole run.
    run_ids: Option<CallIds>,
}

impl Messages<'_, '_> {
    fn lose(&mut self, lost: bool, what: &str) {
        if lost {
            self.out.lose(self.run, what);
        }
    }

    /// Free-form data goes back in place only if it came from here: APIs refuse keys they do not know.
    fn is_native(&self) -> bool {
        self.run.format.as_deref().is_some_and(|format| format.starts_with("openai-")) && self.run.agent.name.is_none()
    }

    fn finish(&mut self, mut fields: Fields, extra: &Fields, what: &str) -> Json {
        let native = self.is_native();
        for (key, value) in extra.iter() {
            let fits = |node: Node<'_>| match &*key {
                "name" | "refusal" => is_text(node),
                "weight" => matches!(node.to_json().as_json_text(), "0" | "1"),
                "role" | "type" | "function" | "custom" | "function_call" | "tool_calls" | "tool_call_id"
                | "functions" | "step_id" => false,
                _ => true,
            };
            match native && fields.get(&key).is_none() && fits(value.tree().root()) {
                true => fields.keep(&key, value),
                false => self.lose(true, what),
            }
        }
        fields.into()
    }

    fn turn(&mut self, step: &Step, is_last: bool) -> Turn {
        let mut extra = step.extra.clone();
        let remembered =
            |role: Node<'_>| step.source == Speaker::System && matches!(role.as_str(), Some("developer" | "user"));
        let role = take_if(&mut extra, "role", remembered);
        let by_agent = step.source == Speaker::Agent;
        let calls = if by_agent { &step.tool_calls[..] } else { &[] };
        self.lose(!by_agent && !step.tool_calls.is_empty(), "calls on a step that is not the agent's");

        let mut said = Fields::new();
        said.keep("role", role.unwrap_or_else(|| Json::of(if by_agent { "assistant" } else { step.source.as_str() })));
        let silent = step.message.is_empty();
        said.keep(
            "content",
            if silent && !calls.is_empty() {
                Json::NULL
            } else {
                self.content(&step.message, step.source == Speaker::User)
            },
        );
        said.keep_some("reasoning_content", step.reasoning.as_ref());
        let may_end_open = is_last && step.results.is_empty() && calls.iter().all(|call| call.results.is_empty());
        let (mut written, mut answers, mut own_ids) = (Vec::new(), Vec::new(), CallIds::default());
        for call in calls {
            let id = self.run_ids.as_mut().unwrap_or(&mut own_ids).claim(&call.tool_call_id, self.run, self.out);
            written.push(self.call(call, &id));
            if !call.results.is_empty() || !(may_end_open || self.run_ids.is_some()) {
                answers.push(self.answer(call, &id));
            }
        }
        if !written.is_empty() {
            said.keep("tool_calls", Json::array(written));
        }
        if by_agent && self.run_ids.is_none() && (step.is_copied || step.llm_call_count == Some(0)) {
            said.keep("weight", Json::of(&0));
        }
        let unlinked = step.results.iter().map(|result| {
            self.lose(true, "a result that belongs to no call: written as a user message");
            let mut message = Fields::new();
            message.keep("role", Json::of("user"));
            message.keep("content", self.content(&result.content, true));
            Json::from(message)
        });
        let unlinked = unlinked.collect();
        let only_holds_results = !by_agent && silent && !step.results.is_empty();
        let said = self.finish(said, &extra, "a step's extra data");
        Turn { said: (!only_holds_results).then_some(said), answers, unlinked }
    }

    fn call(&mut self, call: &ToolCall, id: &str) -> Json {
        let mut extra = call.extra.clone();
        let arguments = call.arguments.tree();
        let text = arguments.root().as_str();
        let custom = text.is_some()
            && take_if(&mut extra, "type", |kind| matches!(kind.as_str(), Some("custom" | "custom_tool_call")))
                .is_some();
        let (kind, key) = if custom { ("custom", "input") } else { ("function", "arguments") };
        let (mut fields, mut function) = (Fields::new(), Fields::new());
        function.keep("name", Json::of(family::tool_name(&call.function_name, self.run, self.out)));
        function.keep(key, Json::of(text.unwrap_or(call.arguments.as_json_text())));
        fields.keep("id", Json::of(id));
        fields.keep("type", Json::of(kind));
        fields.keep(kind, function);
        self.lose(call.duration_ms.is_some(), "a call's duration");
        self.finish(fields, &extra, "a call's extra data")
    }

    fn answer(&mut self, call: &ToolCall, id: &str) -> Json {
        self.lose(call.results.is_empty(), "a call has no result: wrote an empty one, as the format requires");
        self.lose(call.results.len() > 1, "several results of one call: their text was joined");
        self.lose(call.is_error().is_some(), "whether a call failed");
        let mut fields = Fields::new();
        fields.keep("role", Json::of("tool"));
        fields.keep("tool_call_id", Json::of(id));
        match call.results.as_slice() {
            [only] => {
                fields.keep("content", self.content(&only.content, false));
                self.finish(fields, &only.extra, "a result's extra data")
            }
            _ => {
                fields.keep("content", Json::of(&call.result_text().unwrap_or_default()));
                fields.into()
            }
        }
    }

    fn content(&mut self, content: &Content, media_allowed: bool) -> Json {
        let Some(structured) = &content.structured else { return Json::of(&content.text) };
        let tree = structured.tree();
        let Some(parts) = media::parts(tree.root()) else {
            self.lose(true, "content that is neither text nor parts: written as text");
            return Json::of(&content.text);
        };
        if self.is_native() && parts.iter().all(|(node, _)| node.as_str().is_none()) {
            return structured.clone();
        }
        let converted: Vec<_> =
            parts.iter().filter_map(|(node, part)| convert_part(*node, part, media_allowed)).collect();
        self.lose(converted.len() < parts.len(), "media that this role cannot send, or that is only a local path");
        let only_text = converted.len() == parts.iter().filter(|(_, part)| matches!(part, Part::Text(_))).count();
        if only_text { Json::of(&content.text) } else { Json::array(converted) }
    }

    fn tools(&mut self) -> Option<Json> {
        let tools = self.run.agent.tools.clone()?;
        let fits = strict::TOOLS.fits(tools.tree().root());
        self.lose(!fits, "tool definitions that are not in OpenAI's style");
        fits.then_some(tools)
    }

    fn lose_run_facts(&mut self) {
        let run = self.run;
        self.lose(run.links.parent.is_some() || !run.links.children.is_empty(), "links between runs");
        self.lose(run.agent.version.is_some() || !run.agent.extra.is_empty(), "the agent's version and extra data");
        self.lose(run.notes.is_some(), "the run's notes");
        self.lose(run.evidence.is_some(), "the run's Evidence");
    }
}

fn convert_part(node: Node<'_>, part: &Part<'_>, media_allowed: bool) -> Option<Json> {
    let mut fields = Fields::new();
    match part {
        Part::Text(text) => {
            fields.keep("type", Json::of("text"));
            fields.keep("text", Json::of(text));
        }
        _ if !media_allowed => return None,
        Part::Image { location, .. }
            if ["data:", "http://", "https://"].iter().any(|scheme| location.starts_with(scheme)) =>
        {
            let mut image = Fields::new();
            image.keep("url", Json::of(location));
            image.keep_node("detail", node.get("image_url").get("detail"));
            fields.keep("type", Json::of("image_url"));
            fields.keep("image_url", image);
        }
        _ if matches!(node.get("type").as_str(), Some("input_audio" | "file")) => return Some(node.to_json()),
        _ => return None,
    }
    Some(fields.into())
}

pub(super) fn chat(trajectory: &Trajectory, out: &mut Encoder<'_>) {
    let run = &trajectory.run;
    let mut writer = Messages { run, out, run_ids: None };
    let steps = family::with_prompts(&trajectory.steps);
    let mut messages = Vec::new();
    for (at, step) in steps.iter().enumerate() {
        let turn = writer.turn(step, at + 1 == steps.len());
        messages.extend(turn.said.into_iter().chain(turn.answers).chain(turn.unlinked));
        writer.lose(step.timestamp.is_some(), "a step's time");
        writer.lose(!step.usage.is_empty(), "a step's tokens and cost");
        writer.lose(
            !step.metrics.is_empty() || step.latency_ms.is_some() || step.reasoning_effort.is_some(),
            "a step's other metrics",
        );
        writer.lose(
            step.model_name.is_some() && step.model_name != run.agent.model_name,
            "a step's model, where it is not the run's",
        );
        writer.lose(step.is_copied, "the mark of copied context: replies got `weight` 0 instead");
    }
    if messages.is_empty() {
        return writer.lose(true, "a run with no step: it was left out");
    }
    let mut record = Fields::new();
    record.keep("messages", Json::array(messages));
    record.keep_some("model", run.agent.model_name.as_ref());
    record.keep_some("tools", writer.tools());
    writer.lose_run_facts();
    writer.lose(run.agent.name.is_some(), "the agent's name");
    writer.lose(
        !writer.is_native() && (run.session_id.is_some() || run.trajectory_id.is_some() || run.run_id.is_some()),
        "the run's ids",
    );

    let mut extra = run.extra.clone();
    let (mut metadata, mut known) = (Fields::new(), Run::default());
    if writer.is_native() {
        metadata = take_if(&mut extra, "metadata", |metadata| metadata.entries().next().is_some())
            .map(|json| json.tree().root().into())
            .unwrap_or_default();
        facts::read(&mut known, extra.to_json().tree().root());
    }
    facts::write(trajectory, &mut metadata, known);
    record.keep_some("metadata", metadata.non_empty());
    let record = writer.finish(record, &extra, "the run's extra data");
    out.record(record);
}

pub(super) fn rows(trajectory: &Trajectory, out: &mut Encoder<'_>) {
    let run = &trajectory.run;
    let session = out
        .unique_id(&run.session_id.clone().filter(|id| !id.trim().is_empty()).unwrap_or_else(|| family::own_id(run)));
    let mut writer = Messages { run, out, run_ids: Some(CallIds::default()) };
    let steps = family::with_prompts(&trajectory.steps);
    let has_output =
        |step: &Step| step.source == Speaker::Agent && (!step.message.text.is_empty() || !step.tool_calls.is_empty());
    let Some(last) = steps.iter().rposition(|step| has_output(step) && !step.is_copied) else {
        return writer.lose(true, "a run with no reply of its own: it was left out");
    };
    writer.lose_run_facts();
    family::lose_identities(run, &trajectory.steps, writer.out);
    writer.lose(
        !run.extra.is_empty() || run.task_id.is_some() || run.outcome.is_some(),
        "the run's task name, outcome and extra data",
    );
    writer.lose(last + 1 < steps.len() || !steps[last].results.is_empty(), "what follows the last reply");
    let (tools, mut history, mut row_id) = (writer.tools(), Vec::new(), 0);
    for (at, step) in steps[..=last].iter().enumerate() {
        let turn = writer.turn(step, at == last);
        if has_output(step) && !step.is_copied {
            row_id += 1;
            let mut row = Fields::new();
            row.keep("session_id", Json::of(&session));
            row.keep("step_id", Json::of(&row_id));
            row.keep_some("created_at", step.timestamp);
            row.keep_some("agent_id", run.agent.name.as_ref());
            row.keep_some("agent_model", step.model_name.as_ref());
            // The last results have no next row, so they close this one's history.
            row.keep("messages", Json::array(history.iter().chain(turn.answers.iter().filter(|_| at == last))));
            row.keep_some("response", turn.said.as_ref());
            row.keep_some("tools", tools.as_ref());
            row.keep_some("reward", run.reward.filter(|_| at == last));
            row.keep_some("meta_json", meta(run, step));
            writer.out.record(row);
        } else {
            writer.lose(
                step.source == Speaker::Agent,
                "a copied or empty reply: it is only in later rows' history, without its tokens",
            );
            writer.lose(step.source != Speaker::Agent && step.timestamp.is_some(), "the time of a system or user step");
        }
        history.extend(turn.said.into_iter().chain(turn.answers).chain(turn.unlinked));
    }
}

fn meta(run: &Run, step: &Step) -> Option<Fields> {
    let mut state = family::usage(step);
    state.keep_some("total_latency_ms", step.latency_ms);
    state.keep_some("ttft_ms", step.ttft_ms);
    state.merge(&step.metrics);
    let mut meta = Fields::new();
    meta.keep_some("env_state", state.non_empty());
    meta.keep_some(family::IDENTITY, step.identity.filter(|_| run.links.copy_scope == CopyScope::Global));
    (!meta.is_empty()).then_some(meta)
}
