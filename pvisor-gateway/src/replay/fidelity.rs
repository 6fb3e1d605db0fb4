//! How closely a replay followed its original.

use std::{collections::BTreeSet, fmt};

use bundle::{Bundle, Effect};
use serde::Serialize;

use super::{
    Prefix, Replay, Result,
    comparison::{diff, file_effects, reply_text},
    error::counted,
    original::Step,
    progress::{Finding, Mark},
    withheld::Denied,
};
use crate::lock;

/// What a replay has shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ReplayVerdict {
    /// Every step of the prefix was replayed with the recorded observation. Where the whole of a Bundle
    /// was replayed and nothing more, the files are the same too.
    Verified,
    /// The prompt, an observation or a file differs.
    Diverged,
    /// Nothing was seen to differ, but not everything was compared.
    Unverified,
}

/// How what followed a reply stands to what followed it in the original.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "observation", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Observation {
    /// It is the same.
    Equal,
    /// It is the same but for times and random ids, or after [`normalize`](super::ReplayBuilder::normalize).
    EqualNormalized,
    /// It is not.
    #[non_exhaustive]
    Differs {
        /// From the recorded one to the fresh one, in the unified format.
        diff: String,
    },
    /// It differs, and need not be a divergence. Either the agent sends no history and its next prompt differs, as it
    /// would for a date, or an imported observation differs only in parts such as images, which each format spells its way.
    #[non_exhaustive]
    Inconclusive {
        /// From the recorded one to the fresh one.
        diff: String,
    },
    /// There is nothing to compare: the conversation ended here.
    Final,
    /// The step started a subagent that goes on after step N, so that result is not compared. Its other results agree.
    Delegated,
    /// The record holds no observation to compare the fresh one with.
    Unrecorded,
    /// The agent got the reply, and did not come back as the original had.
    Missing,
    /// The agent never asked for this reply.
    NotReached,
    /// The step was not re-executed, as when the replay starts from a checkpoint.
    Skipped,
}

/// One step of the prefix.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct StepFidelity {
    /// Its number, from 1.
    pub step: u64,
    /// Whether the agent got the recorded bytes, and not a reply rebuilt from the message.
    pub byte_exact: bool,
    /// What came of it.
    #[serde(flatten)]
    pub observation: Observation,
}

/// A path that the two Runs left differently.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FileDifference {
    /// The path, as the Effects name it.
    pub path: String,
    /// What the original did to it, such as `modified (DIGEST)`.
    pub recorded: Option<String>,
    /// What the replay did to it.
    pub fresh: Option<String>,
}

/// The first live reply that has a counterpart in the original.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LiveReply {
    /// The original's step in the same place.
    pub step: u64,
    /// How their text and their calls differ, or `None` if they are equal. Ids and reasoning do not count.
    pub diff: Option<String>,
}

/// The report on a replay. It prints as text, with control characters made harmless, and serializes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Fidelity {
    /// The version of the report's serialized form.
    pub version: u64,
    /// What it comes to.
    pub verdict: ReplayVerdict,
    /// The lowest step whose observation differs.
    pub first_divergence: Option<u64>,
    /// Each step of the prefix.
    pub steps: Vec<StepFidelity>,
    /// How the final file Effects differ, or `None` if they were not compared.
    pub files: Option<Vec<FileDifference>>,
    /// Whether the files should be the same: the whole original was replayed, and nothing more.
    pub files_must_agree: bool,
    /// The first live reply beside the original's.
    pub first_live_reply: Option<LiveReply>,
    /// How many model calls were sent on to the upstream, and have ended.
    pub live_calls: u64,
    /// How many calls had no place in the record, whether or not they then went live.
    pub unexpected_calls: u64,
    /// Whether [`after_prefix`](super::ReplayBuilder::after_prefix) never ran, because the prefix left a process running.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub held_closed: bool,
}

impl Fidelity {
    /// The report on a finished replay. The final file Effects in its `bundle` are compared with the original's.
    pub fn from_bundle(replay: &Replay, bundle: &Bundle) -> Result<Self> {
        let effects = bundle.outcome().is_terminal().then(|| bundle.records()).transpose()?;
        Ok(replay.report(effects))
    }

    /// Whether the verdict is [`ReplayVerdict::Verified`].
    pub fn is_verified(&self) -> bool {
        self.verdict == ReplayVerdict::Verified
    }

    fn judge(&mut self, has_files: bool) {
        let is_shown = |step: &StepFidelity| {
            use Observation::{Delegated, Equal, EqualNormalized, Final};
            matches!(step.observation, Equal | EqualNormalized | Final | Delegated)
        };
        let is_all_shown = !self.steps.is_empty() && self.steps.iter().all(is_shown);
        let files = self.files.as_ref().map(Vec::is_empty);
        let files_agree = if self.files_must_agree { files.or((!has_files).then_some(true)) } else { Some(true) };
        self.verdict = match files_agree {
            _ if self.first_divergence.is_some() => ReplayVerdict::Diverged,
            Some(false) => ReplayVerdict::Diverged,
            Some(true) if self.unexpected_calls == 0 && is_all_shown => ReplayVerdict::Verified,
            _ => ReplayVerdict::Unverified,
        };
    }
}

fn observation(prefix: &Prefix, step: &Step, mark: Mark, went_live: bool, denials: &[Denied]) -> Observation {
    if let Some(Finding::Differs { recorded, fresh }) = &mark.changed_task {
        return Observation::Differs { diff: diff(&recorded.text(), &fresh.text()) };
    }
    match mark.finding {
        _ if mark.skipped => Observation::Skipped,
        _ if !mark.is_served() => Observation::NotReached,
        Some(Finding::Equal | Finding::EqualNormalized) if !prefix.cut_calls(step).is_empty() => Observation::Delegated,
        Some(Finding::Equal) => Observation::Equal,
        Some(Finding::EqualNormalized) => Observation::EqualNormalized,
        Some(Finding::Differs { recorded, fresh }) => {
            Observation::Differs { diff: diff(&recorded.text(), &fresh.text()) }
        }
        Some(Finding::Inconclusive { recorded, fresh }) => {
            Observation::Inconclusive { diff: diff(&recorded.text(), &fresh.text()) }
        }
        // Going on from the original's last word is what a live call is for.
        Some(Finding::Unrecorded) if went_live && !step.is_acted_on() => Observation::Final,
        Some(Finding::Unrecorded) => Observation::Unrecorded,
        None if prefix.cuts_all_of(step) => Observation::Delegated,
        None if step.sequel.is_some() || step.restated.is_some() => Observation::Missing,
        None if step.withheld.is_none() && denials.iter().any(|denied| denied.is_in(step)) => Observation::Missing,
        None => Observation::Final,
    }
}

impl Replay {
    /// The report so far, without the files. [`Fidelity::from_bundle`] compares those too.
    pub fn fidelity(&self) -> Fidelity {
        self.report(None)
    }

    fn report(&self, effects: Option<Vec<Effect>>) -> Fidelity {
        let (prefix, record) = (&self.0.prefix, &self.0.prefix.record);
        let (marks, first_live, live_calls, unexpected_calls) = {
            let progress = lock(&self.0.progress);
            (progress.marks.clone(), progress.first_live.clone(), progress.live_calls, progress.unexpected_calls)
        };
        let denials: Vec<_> = effects.iter().flatten().filter_map(Denied::of).collect();
        let step = |((step, mark), number): ((&Step, Mark), u64)| StepFidelity {
            step: number,
            byte_exact: mark.is_served() && !mark.rebuilt && step.withheld.is_none(),
            observation: observation(prefix, step, mark, live_calls > 0, &denials),
        };
        let steps: Vec<_> = prefix.steps().iter().zip(marks).zip(1..).map(step).collect();
        let files = record.files.as_ref().zip(effects.map(file_effects)).map(|(recorded, fresh)| {
            let paths: BTreeSet<_> = recorded.keys().chain(fresh.keys()).collect();
            let difference = |path: &String| {
                let [recorded, fresh] = [recorded, &fresh].map(|files| files.get(path).map(ToString::to_string));
                FileDifference { path: path.clone(), recorded, fresh }
            };
            paths.into_iter().filter(|path| recorded.get(*path) != fresh.get(*path)).map(difference).collect()
        });
        let live_reply = |(index, reply): (usize, _)| {
            let (recorded, fresh) = (reply_text(&record.steps[index].reply), reply_text(&reply));
            LiveReply { step: index as u64 + 1, diff: (recorded != fresh).then(|| diff(&recorded, &fresh)) }
        };
        let differs = |step: &&StepFidelity| matches!(step.observation, Observation::Differs { .. });
        let mut fidelity = Fidelity {
            version: 1,
            verdict: ReplayVerdict::Unverified,
            first_divergence: steps.iter().find(differs).map(|step| step.step),
            files_must_agree: prefix.length == record.steps.len() && live_calls == 0,
            first_live_reply: first_live.map(live_reply),
            steps,
            files,
            live_calls,
            unexpected_calls,
            held_closed: lock(&self.0.leftovers).any(),
        };
        // A Run that changed no file has files to compare too, since its replay may change some.
        fidelity.judge(record.restrictions.is_some() || record.files.as_ref().is_some_and(|files| !files.is_empty()));
        fidelity
    }
}

impl fmt::Display for ReplayVerdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What an agent wrote must not steer a terminal, nor pass for a line of the report.
fn quote(f: &mut fmt::Formatter<'_>, text: &str) -> fmt::Result {
    let harmless = |line: &str| bundle::text::line(line);
    text.lines().try_for_each(|line| writeln!(f, "    {}", harmless(line)))
}

impl fmt::Display for Fidelity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let at = self.first_divergence.map(|step| format!(", first at step {step}")).unwrap_or_default();
        writeln!(f, "replay of {}: {}{at}", counted(self.steps.len() as u64, "step", "steps"), self.verdict)?;
        for run in self.steps.chunk_by(|one, next| one.observation == next.observation) {
            let steps = match run {
                [first, .., last] => format!("steps {} to {}", first.step, last.step),
                _ => format!("step {}", run[0].step),
            };
            let (words, diff) = match &run[0].observation {
                Observation::Equal => ("equal", ""),
                Observation::EqualNormalized => ("equal once normalized", ""),
                Observation::Differs { diff } => ("the observation differs", diff.as_str()),
                Observation::Inconclusive { diff } => {
                    ("inconclusive: a whole prompt or an image differs", diff.as_str())
                }
                Observation::Final => ("final, with nothing to compare", ""),
                Observation::Delegated => ("a subagent that goes on past the prefix is not compared", ""),
                Observation::Unrecorded => ("the record has no observation to compare", ""),
                Observation::Missing => ("the agent sent no observation", ""),
                Observation::NotReached => ("not reached", ""),
                Observation::Skipped => ("not re-executed", ""),
            };
            writeln!(f, "  {steps}: {words}")?;
            quote(f, diff)?;
        }
        if self.unexpected_calls > 0 {
            writeln!(f, "  {} had no place in the record", counted(self.unexpected_calls, "call", "calls"))?;
        }
        if self.held_closed {
            writeln!(f, "  the network stayed closed, because a replayed tool call left a process running")?;
        }
        match &self.files {
            None => writeln!(f, "  files: not compared")?,
            Some(files) if files.is_empty() => writeln!(f, "  files: the same as the original's")?,
            Some(files) => {
                let caveat = if self.files_must_agree { "" } else { ", as they may when the Runs part ways" };
                writeln!(f, "  files: {} differ from the original's{caveat}", files.len())?;
                for FileDifference { path, recorded, fresh } in files {
                    let [recorded, fresh] = [recorded, fresh].map(|effect| effect.as_deref().unwrap_or("untouched"));
                    quote(f, &format!("{path}: {recorded} then, {fresh} now"))?;
                }
            }
        }
        if let Some(LiveReply { step, diff }) = &self.first_live_reply {
            let relation = if diff.is_some() { "differs from" } else { "equals" };
            writeln!(f, "  the first live reply {relation} step {step}")?;
            quote(f, diff.as_deref().unwrap_or_default())?;
        }
        Ok(())
    }
}
