//! Finds the model calls that an agent's own log shares with the Gateway or with another file, so that they count once.
//!
//! A reply in a log is a captured one if it was logged while that Attempt ran, and has the same id from the provider,
//! or belongs to the same session and has the same first tool call or the same token counts.

#[cfg(feature = "dataset")]
mod pieces;

use serde::{Deserialize, Serialize};

use super::{Speaker, Step, StepIdentity};

/// How long after its first line a reply's last may be written, in microseconds.
#[cfg(feature = "dataset")]
const LONGEST_REPLY: i64 = 3_600_000_000;

/// The replies of a run that another Source may hold too.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ModelCalls {
    /// Digests of the sessions or the agent under which the other Source would know them.
    scopes: Vec<u64>,
    /// For a captured run, when its Attempt began and ended, in microseconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) span: Option<(i64, i64)>,
    /// The log lacks its beginning: it names no session, or has no prompt before its first reply.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_piece: bool,
    replies: Vec<Reply>,
}

/// A step's id, its time in microseconds, its [`Keys`], and the steps since the reply before it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Reply(i64, i64, Keys, Vec<i64>);

/// Digests of the reply's id, of its first tool call's id and of its token counts: the surest first.
type Keys = [Option<u64>; 3];

fn digest(texts: &[&str]) -> u64 {
    StepIdentity::of(texts).short()
}

/// Gathers the replies of a run as its steps pass.
#[derive(Default)]
pub(crate) struct Gatherer {
    replies: Vec<Reply>,
    prompts: Vec<i64>,
    was_asked: bool,
}

impl Gatherer {
    pub(crate) fn add(&mut self, step: &Step) {
        self.was_asked |= step.source == Speaker::User && self.replies.is_empty();
        if step.source != Speaker::Agent {
            return self.prompts.extend((!step.is_copied).then_some(step.step_id));
        }
        let prompts = std::mem::take(&mut self.prompts);
        let Some(time) = step.timestamp.filter(|_| !step.is_copied || step.is_replayed()) else { return };
        let id = step.extra.get("response_id").or_else(|| step.extra.get("message_id"));
        let call = step.tool_calls.first().map(|call| call.tool_call_id.as_str());
        let tokens = step.usage.prompt_tokens.filter(|&tokens| tokens > 0).zip(step.usage.completion_tokens);
        let keys = [
            id.map(|id| digest(&[id.as_json_text()])),
            call.filter(|id| !id.starts_with("step-")).map(|id| digest(&[id])),
            tokens.map(|(prompt, completion)| digest(&[&prompt.to_string(), &completion.to_string()])),
        ];
        self.replies.push(Reply(step.step_id, time.unix_micros(), keys, prompts));
    }

    pub(crate) fn finish<'a>(self, scopes: impl IntoIterator<Item = &'a str>, span: Option<(i64, i64)>) -> ModelCalls {
        let scopes: Vec<_> = scopes.into_iter().map(|scope| digest(&[scope])).collect();
        let is_piece = span.is_none() && (scopes.len() < 2 || !self.was_asked);
        match scopes.is_empty() || self.replies.is_empty() {
            true => ModelCalls::default(),
            false => ModelCalls { scopes, span, is_piece, replies: self.replies },
        }
    }
}

impl ModelCalls {
    pub(crate) fn is_empty(&self) -> bool {
        self.replies.is_empty()
    }
}

#[cfg(feature = "dataset")]
pub(crate) use matching::{mark_captured, mark_logged};

#[cfg(feature = "dataset")]
mod matching {
    use std::collections::{BTreeSet, HashMap, HashSet};

    use super::{LONGEST_REPLY, ModelCalls, Reply};

    /// Adds to each log's copied steps those that another file holds under no common identity. `is_export` says which
    /// logs another tool has rewritten without the agent's ids. Those keep the tokens, since they add prices and rewards.
    pub(crate) fn mark_logged(logs: &mut [(&ModelCalls, &mut Vec<i64>)], is_export: &[bool]) {
        super::pieces::mark_pieces(logs);
        let (mut exports, mut own) = (Vec::new(), Vec::new());
        for ((calls, copied), is_export) in logs.iter_mut().zip(is_export) {
            match is_export {
                true => exports.extend(as_captured(calls, copied)),
                false => own.push((*calls, &mut **copied)),
            }
        }
        if !exports.is_empty() {
            mark_captured(&exports.iter().collect::<Vec<_>>(), &mut own);
        }
    }

    /// The replies that count in an export, to be looked for only in its session.
    fn as_captured(calls: &ModelCalls, copied: &[i64]) -> Option<ModelCalls> {
        let copied: HashSet<_> = copied.iter().collect();
        let own = calls.replies.iter().filter(|reply| !copied.contains(&reply.0));
        let replies: Vec<_> = own.map(|it| Reply(it.0, it.1, [None, it.2[1], it.2[2]], Vec::new())).collect();
        let times = || replies.iter().map(|reply| reply.1);
        let span = (times().min()?.saturating_sub(LONGEST_REPLY), times().max()?.saturating_add(LONGEST_REPLY));
        Some(ModelCalls { scopes: vec![*calls.scopes.get(1)?], span: Some(span), is_piece: false, replies })
    }

    /// Adds to each log's copied steps those that a captured run holds. One captured reply stands for one logged reply.
    pub(crate) fn mark_captured(captured: &[&ModelCalls], logs: &mut [(&ModelCalls, &mut Vec<i64>)]) {
        let spans = Spans::of(captured);
        let mut logged = Vec::new();
        for (log, (calls, copied)) in logs.iter().enumerate() {
            let copied: HashSet<_> = copied.iter().collect();
            let own = calls.replies.iter().filter(|Reply(step, time, ..)| spans.hold(*time) && !copied.contains(step));
            logged.extend(own.map(|reply| (log, *calls, reply)));
        }
        let mut is_taken = vec![false; logged.len()];
        let mut open: Vec<_> =
            captured.iter().flat_map(|calls| calls.replies.iter().map(move |it| (*calls, it))).collect();
        for kind in 0..3 {
            // The provider's id needs no session, which a fork of the log changes.
            let keys = |calls: &ModelCalls, reply: &Reply| -> Vec<_> {
                let scopes = if kind == 0 { &[0][..] } else { &calls.scopes };
                scopes.iter().filter_map(|scope| Some((*scope, reply.2[kind]?))).collect()
            };
            let mut by_key = HashMap::<_, BTreeSet<_>>::new();
            for (at, (_, calls, reply)) in logged.iter().enumerate().filter(|(at, _)| !is_taken[*at]) {
                for key in keys(calls, reply) {
                    by_key.entry(key).or_default().insert((reply.1, at));
                }
            }
            open.retain(|(calls, reply)| {
                let (Some((start, end)), time) = (calls.span, reply.1) else { return false };
                let alike = keys(calls, reply).into_iter().filter_map(|key| by_key.get(&key));
                let near = alike.flat_map(|all| [all.range(..(time, 0)).next_back(), all.range((time, 0)..).next()]);
                let within = near.flatten().filter(|(logged, _)| (start..=end).contains(logged));
                let Some(&(logged_at, at)) = within.min_by_key(|(logged, _)| logged.abs_diff(time)) else {
                    return true;
                };
                is_taken[at] = true;
                for key in keys(logged[at].1, logged[at].2) {
                    by_key.entry(key).or_default().remove(&(logged_at, at));
                }
                false
            });
        }
        for ((log, _, Reply(step, .., prompts)), _) in
            logged.into_iter().zip(is_taken).filter(|(_, is_taken)| *is_taken)
        {
            logs[log].1.extend(prompts.iter().chain([step]));
        }
        for (_, copied) in logs {
            copied.sort_unstable();
            copied.dedup();
        }
    }

    /// The Attempts by their starts, each with the latest end so far.
    struct Spans(Vec<(i64, i64)>);

    impl Spans {
        fn of(captured: &[&ModelCalls]) -> Self {
            let mut spans: Vec<_> = captured.iter().filter_map(|calls| calls.span).collect();
            spans.sort_unstable();
            for at in 1..spans.len() {
                spans[at].1 = spans[at].1.max(spans[at - 1].1);
            }
            Self(spans)
        }

        fn hold(&self, time: i64) -> bool {
            self.0[..self.0.partition_point(|(start, _)| *start <= time)].last().is_some_and(|(_, end)| time <= *end)
        }
    }
}
