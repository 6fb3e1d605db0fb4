//! Hashes of what a run is, by which it is known again in another file, or in a later state of its own.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::format::Item;
use crate::json::Json;
use crate::model::{Content, Run, Speaker, Step, Usage};

/// What a run has, beyond its text, to tell it from another try that went the same way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Proof {
    #[default]
    None,
    /// An id of the run, or the time of its start.
    RunId,
    StepTimes,
    StepIds,
}

/// All hashes have 48 bits, which every reader of JSON keeps whole.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    pub(crate) proof: Proof,
    /// Of the run's agent and ids.
    pub(crate) name: u64,
    /// Equal for equal runs. It has two hashes, since any run may be compared with any other.
    pub(crate) digest: (u64, u64),
    /// Of each step's id or, where it has none, of all that led up to it. A reply then has two: as begun, and as finished.
    pub(crate) marks: Vec<u64>,
    /// How many of the last marks a later state need not have, since the last step may yet gain text, calls, results or usage.
    open: usize,
    /// When it started, in microseconds.
    began: Option<i64>,
    steps: u64,
    /// How many texts, calls, results and counts of usage the steps have.
    parts: u64,
    tokens: u64,
    reward: Option<f64>,
}

impl Fingerprint {
    /// The marks that every later state of the run has too.
    pub(crate) fn lasting_marks(&self) -> &[u64] {
        &self.marks[..self.marks.len().saturating_sub(self.open)]
    }

    /// Greater for a later state of the run.
    pub(crate) fn extent(&self) -> (u64, u64, u64, bool) {
        (self.steps, self.parts, self.tokens, self.reward.is_some())
    }

    fn is_namesake_of(&self, other: &Self) -> bool {
        self.name == other.name && (self.proof >= Proof::StepTimes || self.began.is_none() || self.began == other.began)
    }

    fn leads_to(&self, later: &Self) -> bool {
        let lasting = self.lasting_marks();
        later.marks.starts_with(lasting) || {
            let marks: HashSet<_> = later.marks.iter().collect();
            lasting.iter().all(|mark| marks.contains(mark))
        }
    }

    /// Whether `other`, wherever it lies, is this run and has all of it.
    pub(crate) fn is_part_of(&self, other: &Self) -> bool {
        let is_timed = self.proof >= Proof::StepTimes;
        let grew = (other.steps, other.parts) > (self.steps, self.parts);
        self.proof > Proof::None
            && self.is_namesake_of(other)
            && (self.steps > 0 || self.tokens == 0)
            && (self.reward.is_none() || (is_timed && self.reward == other.reward))
            && (grew || (is_timed && self.marks == other.marks))
            && self.leads_to(other)
    }

    /// Whether `later`, which took this run's very place in its file, is the same run.
    pub(crate) fn goes_on_as(&self, later: &Self) -> bool {
        let grew = (later.steps, later.parts) > (self.steps, self.parts);
        let was_scored = self.reward.is_none() && later.reward.is_some();
        let is_same = match self.proof {
            Proof::StepIds => self.leads_to(later),
            // An agent that rewrites its log may edit earlier steps, as when it shortens their results.
            Proof::StepTimes => self.marks.first() == later.marks.first() && later.steps >= self.steps,
            Proof::RunId if self.marks == later.marks => true,
            _ if self.marks == later.marks => was_scored,
            _ => grew && self.reward.is_none() && self.leads_to(later),
        };
        self.digest == later.digest || (self.is_namesake_of(later) && is_same)
    }
}

/// Values on their way to one hash.
#[derive(Default)]
struct Fields(Vec<u8>);

impl Fields {
    fn number(&mut self, number: Option<u64>) -> &mut Self {
        self.0.extend(number.unwrap_or(u64::MAX).to_le_bytes());
        self
    }

    fn text(&mut self, text: Option<&str>) -> &mut Self {
        self.number(text.map(|text| text.len() as u64)).0.extend(text.unwrap_or_default().as_bytes());
        self
    }

    fn content(&mut self, content: &Content) -> &mut Self {
        self.text(Some(&content.text)).json(content.structured.as_ref())
    }

    fn json(&mut self, json: Option<&Json>) -> &mut Self {
        self.text(json.map(Json::as_json_text))
    }

    fn usage(&mut self, usage: &Usage) -> &mut Self {
        self.number(usage.prompt_tokens).number(usage.completion_tokens).number(usage.cached_tokens)
    }

    fn hashes(&mut self) -> (u64, u64) {
        let hash = blake3::hash(&self.0);
        self.0.clear();
        let (words, _) = hash.as_bytes().as_chunks::<8>();
        (u64::from_be_bytes(words[0]) >> 16, u64::from_be_bytes(words[1]) >> 16)
    }

    fn hash(&mut self) -> u64 {
        self.hashes().0
    }
}

fn tokens(usage: &Usage) -> u64 {
    usage.prompt_tokens.unwrap_or_default().saturating_add(usage.completion_tokens.unwrap_or_default())
}

/// A run of which some steps have passed.
#[derive(Default)]
struct Partial {
    print: Fingerprint,
    /// Of what else the steps without a time say, such as a provider's id of a reply.
    details: u64,
}

impl Partial {
    fn add(&mut self, step: &Step, fields: &mut Fields) {
        let print = &mut self.print;
        let results = || step.tool_calls.iter().flat_map(|call| &call.results).chain(&step.results);
        let present = [!step.message.text.is_empty(), step.reasoning.is_some(), !step.usage.is_empty()];
        print.steps += 1;
        print.parts += (present.iter().filter(|is| **is).count() + step.tool_calls.len() + results().count()) as u64;
        print.tokens = print.tokens.saturating_add(tokens(&step.usage));
        print.open = 0;
        fields.number(step.timestamp.map(|time| time.unix_micros() as u64)).text(Some(step.source.as_str()));
        if let Some(identity) = step.identity {
            print.proof = Proof::StepIds;
            return print.marks.push(fields.json(Some(&Json::of(&identity))).hash());
        }
        fields.number(print.marks.last().copied()).text(Some(&step.message.text));
        if step.source == Speaker::Agent {
            let begun = fields.hash();
            print.marks.push(begun);
            fields.number(Some(begun));
            print.open = match step.timestamp.is_some() && step.usage.is_empty() {
                true if step.message.text.is_empty() && step.tool_calls.is_empty() => 2,
                is_unbilled => usize::from(is_unbilled || step.tool_calls.iter().any(|call| call.results.is_empty())),
            };
        }
        fields.json(step.message.structured.as_ref()).text(step.reasoning.as_deref());
        fields.text(step.model_name.as_deref()).usage(&step.usage);
        for prompt in [&step.system_prompt, &step.user_prompt].into_iter().flatten() {
            fields.content(prompt);
        }
        for call in &step.tool_calls {
            fields.text(Some(&call.tool_call_id)).text(Some(&call.function_name)).json(Some(&call.arguments));
        }
        for result in results() {
            fields.content(&result.content);
        }
        print.marks.push(fields.hash());
        match (step.timestamp, step.extra_json()) {
            (Some(_), _) => print.proof = print.proof.max(Proof::StepTimes),
            (None, Some(extra)) => self.details = fields.number(Some(self.details)).json(Some(&extra)).hash(),
            (None, None) => {}
        }
    }

    fn finish(self, run: &Run, fields: &mut Fields) -> Fingerprint {
        let mut print = self.print;
        let ids = [&run.session_id, &run.trajectory_id, &run.run_id];
        if ids.iter().any(|id| id.is_some()) || run.started_at.is_some() {
            print.proof = print.proof.max(Proof::RunId);
        }
        for text in ids.into_iter().chain([&run.agent.name, &run.task_id, &run.attempt_id]) {
            fields.text(text.as_deref());
        }
        let is_timed = print.proof >= Proof::StepTimes;
        print.name = fields.hash();
        print.began = run.started_at.map(|at| at.unix_micros());
        if print.steps == 0 {
            print.tokens = tokens(&run.totals.usage);
        }
        print.reward = run.reward.filter(|reward| reward.is_finite());
        for number in print.marks.iter().chain([&print.name, &print.parts, &print.tokens]) {
            fields.number(Some(*number));
        }
        fields.number(run.reward.map(f64::to_bits));
        if !is_timed {
            let extra = run.extra_json().unwrap_or_else(|| Json::decode("{}"));
            let extra = extra.tree();
            // A conversion notes where it came from, and is still the same run.
            for (key, value) in extra.root().entries().filter(|(key, _)| *key != "origin") {
                fields.text(Some(key)).json(Some(&value.to_json()));
            }
            fields.number(Some(self.details)).json(run.agent.tools.as_ref());
            fields.text(run.outcome.as_deref()).text(run.task.as_deref()).text(run.agent.model_name.as_deref());
            fields.usage(&run.totals.usage).number(print.began.map(|micros| micros as u64));
        }
        print.digest = fields.hashes();
        print
    }
}

/// Takes the fingerprints of a Source's runs as a format reads it.
#[derive(Default)]
pub(crate) struct Fingerprinter {
    runs: HashMap<usize, Partial>,
    fields: Fields,
}

impl Fingerprinter {
    /// Gives a run's position and fingerprint once its last item has passed.
    pub(crate) fn push(&mut self, item: &Item) -> Option<(usize, Fingerprint)> {
        match item {
            Item::Steps { run, steps } => {
                let run = self.runs.entry(*run).or_default();
                steps.iter().for_each(|step| run.add(step, &mut self.fields));
                None
            }
            Item::Run(run) => {
                Some((run.index, self.runs.remove(&run.index).unwrap_or_default().finish(run, &mut self.fields)))
            }
            _ => None,
        }
    }
}
