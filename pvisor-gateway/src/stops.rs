//! Decides when an agent has to stop, and tells the Attempt what stopped it.
//!
//! Agents retry an error in mid-stream, or miss it, and all of them stop at a 400 and show its message. So where a
//! stream has begun, it is the agent's next request that is refused, which costs nothing.

use std::{collections::HashMap, sync::Mutex, time::Duration};

use bundle::{
    Digest,
    exchange::{Api, Ending, Exchange, Operation},
    harness::{self, Harness},
    lifecycle::{Stop, StopCause},
    transcript::{Message, Part, Role},
};
use pvisor_core::driver::Context;
use tokio::time::Instant;

use crate::{
    api::{Holds, Request},
    lock,
    refusal::{Reason, Refusal},
    stand_in::StandIn,
};

/// How long a request is held to have failed. It outlasts the retries of agents that repeat even a 400.
const MEMORY: Duration = Duration::from_secs(600);

/// Who made a call.
#[derive(Clone, Copy)]
pub(crate) struct Asker {
    /// A command of the Attempt, whose exit status need not show that it was stopped.
    is_inside: bool,
    /// The agent at its work, and not a call on the side for a title or a route.
    is_main: bool,
}

impl Asker {
    pub(crate) fn of(is_inside: bool, request: Option<&Request>, replies: &[Message]) -> Self {
        // For its newer models, Codex lists its tools in an item of the input.
        let lists_tools =
            |request: &Request| request.api == Api::Responses && request.text.contains(r#""additional_tools""#);
        let is_at_work = |request: &Request| {
            let texts = |piece, role| {
                Some(request.message(piece)).filter(|said| said.role == role).map(|said| said.plain_text())
            };
            if request.tools().is_some() || lists_tools(request) {
                // Instructions may follow the prompt.
                let latest = request.pieces.iter().rev().filter(|piece| piece.holds == Holds::Message).take(2);
                let prompt = latest.map(|piece| request.message(piece)).find(|said| said.role != Role::System);
                !prompt.is_some_and(|said| said.role == Role::User && harness::is_side_prompt(&said.plain_text()))
            } else {
                let system = request.history().next().and_then(|(_, piece)| texts(piece, Role::System));
                system.is_some_and(|system| Harness::from_system_prompt(&system).is_some())
            }
        };
        Self { is_inside, is_main: request.is_some_and(is_at_work) || replies.iter().any(Message::has_tool_calls) }
    }
}

const LEFT: &str = "the agent ended before its last model call was answered";

/// The tool whose result the agent is bound to bring back. Only of some agents is that known: any other may end
/// with a call that hands in its work.
fn awaited_tool<'a>(exchange: &Exchange, replies: &'a [Message]) -> Option<&'a str> {
    Harness::from_user_agent(exchange.user_agent.as_ref().filter(|_| exchange.replayed.is_none())?)?;
    let names: Vec<_> = replies.iter().flat_map(Message::tool_calls).map(|call| call.name).collect();
    names.first().copied().filter(|_| !names.contains(&"StructuredOutput"))
}

/// What the end of a call means for its agent.
pub(crate) enum Verdict {
    /// The provider gave a whole reply. With a last word, the reply calls no tool.
    Answered { is_last_word: bool },
    /// The provider gave a whole reply or an error of its own, and the agent has not finished if it ends here.
    Unfinished(StopCause, String),
    /// The agent is stopped, unless a later call of its is answered.
    Stopped(StopCause, String),
    /// The reply broke off, for this cause.
    Cut(String),
    /// The reply came, and the agent got this in its place.
    Withheld(Refusal),
}

impl Verdict {
    /// `refusal` is what the Gateway said in the place of the reply, or of the rest of it.
    pub(crate) fn of(exchange: &Exchange, refusal: Option<&Refusal>, replies: &[Message]) -> Option<Self> {
        if !matches!(exchange.operation, Operation::Generate | Operation::Compact) {
            return None;
        }
        let error = || exchange.error.clone().unwrap_or_default();
        let is_capped = matches!(
            exchange.stop_reason.as_deref(),
            Some("length" | "max_tokens" | "max_output_tokens" | "MAX_TOKENS")
        );
        Some(match (exchange.ending, refusal) {
            (
                Ending::Refused,
                Some(Refusal {
                    reason: Reason::Invalid | Reason::TooLarge | Reason::Busy | Reason::Unrecordable, ..
                }),
            ) => Self::Stopped(StopCause::ModelFailed, error()),
            (Ending::Refused, refusal) => Self::Stopped(refusal?.stop_cause()?, error()),
            // The client left, or the Attempt ended.
            (Ending::Incomplete, None) => Self::Stopped(StopCause::Abandoned, LEFT.to_owned()),
            (Ending::Incomplete, _) => Self::Cut(error()),
            (Ending::Failed, Some(Refusal { reason: Reason::Broken | Reason::Silent, .. })) => Self::Cut(error()),
            // A provider that says why it breaks off, as when it is overloaded, may be asked as often as the agent likes.
            (Ending::Failed, _) if exchange.stream && exchange.status == Some(200) => {
                Self::Stopped(StopCause::StreamCut, format!("the provider broke the reply off: {}", error()))
            }
            (Ending::Complete, _) => match exchange.imposed_cap.filter(|_| is_capped) {
                Some(cap) => Self::Stopped(
                    StopCause::BudgetSpent,
                    format!("the budget cut the last reply short at {cap} tokens"),
                ),
                None => match awaited_tool(exchange, replies) {
                    Some(tool) => {
                        Self::Unfinished(StopCause::Abandoned, format!("the agent ended during its call of `{tool}`"))
                    }
                    None => Self::Answered { is_last_word: !replies.iter().any(Message::has_tool_calls) },
                },
            },
            _ => {
                let status = exchange.status.map(|status| format!(" with status {status}")).unwrap_or_default();
                Self::Unfinished(StopCause::ModelFailed, format!("the last model call failed{status}: {}", error()))
            }
        })
    }
}

/// What one session has seen of its agent's progress.
pub(crate) struct Stops {
    context: Option<Context>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Whose call the standing stop came from.
    stopped: Option<Asker>,
    /// The agent's last reply called no tool, so it was done.
    is_done: bool,
    /// The requests that have had no usable reply.
    failures: HashMap<Digest, Failures>,
    /// For each stand-in that was one denial too many, the request that first brought its result.
    refused: HashMap<String, Digest>,
}

struct Failures {
    count: u32,
    at: Instant,
    /// What a retry gets once the count is reached.
    refusal: Refusal,
}

/// What a request shares with its retries. Those may differ in their settings, their reasoning and their instructions,
/// which an agent may also move into a prompt or to the end of a result.
fn key(request: &Request) -> Digest {
    let said = request.history().map(|(_, piece)| request.message(piece)).filter(|said| said.role != Role::System);
    let essence = |part: Part| match part {
        Part::Text { text, .. } => harness::prompt(&text).map(Part::text),
        Part::ToolResult { content, .. } => content.split("<system-reminder>").next().map(|own| Part::text(own.trim())),
        Part::Reasoning { .. } | Part::Signature { .. } => None,
        other => Some(other),
    };
    let parts: Vec<_> = said.flat_map(|said| said.parts).filter_map(essence).collect();
    Digest::of(&serde_json::to_vec(&(request.api, &request.continues, parts)).unwrap_or_default())
}

impl Stops {
    pub(crate) fn new(context: Option<Context>) -> Self {
        Self { context, state: Mutex::default() }
    }

    pub(crate) fn note(&self, asker: Asker, request: Option<&Request>, verdict: Verdict) {
        if matches!(verdict, Verdict::Answered { .. } | Verdict::Unfinished(..))
            && let Some(key) = request.and_then(|request| self.key_if_any_has_failed(request))
        {
            lock(&self.state).failures.remove(&key);
        }
        match verdict {
            Verdict::Answered { is_last_word } => self.answered(asker, is_last_word),
            Verdict::Stopped(cause, reason) | Verdict::Unfinished(cause, reason) => self.stopped(asker, cause, &reason),
            Verdict::Cut(cause) => {
                self.stopped(asker, StopCause::StreamCut, &cause);
                let refusal = Reason::Cut.because(format!("{cause}; this request is not sent again"));
                request.inspect(|request| self.failed(request, 1, refusal));
            }
            Verdict::Withheld(refusal) => {
                self.stopped(asker, StopCause::ToolDenied, &refusal.message);
                // A client retries only what fails in mid-stream. Any other request that comes again is meant to.
                let refusal = Reason::ToolsDenied.because(refusal.message);
                request.filter(|request| request.stream).inspect(|request| self.failed(request, u32::MAX, refusal));
            }
        }
    }

    /// Refuses a request that ends in a `denial` too many, or whose reply has broken off `most_cuts` times.
    pub(crate) fn check(&self, request: &Request, denial: Option<&StandIn>, most_cuts: u32) -> Result<(), Refusal> {
        if let Some(denial) = denial {
            // With a new prompt after that denial, the user has taken over.
            let key = key(request);
            if *lock(&self.state).refused.entry(denial.name().to_owned()).or_insert(key) == key {
                let (replies, last) = (denial.denials(), denial.told());
                let message = format!("{last}; each of the last {replies} replies had a call denied");
                return Err(Reason::ToolsDenied.because(if replies == 1 { last.to_owned() } else { message }));
            }
        }
        let Some(key) = self.key_if_any_has_failed(request) else { return Ok(()) };
        let state = lock(&self.state);
        let failures = state.failures.get(&key).filter(|failures| failures.count >= most_cuts);
        failures.map_or(Ok(()), |failures| Err(failures.refusal.clone()))
    }

    /// A call counts as abandoned until it ends, since the Attempt may finish before the Gateway sees its client leave.
    pub(crate) fn begin(&self, asker: Asker) {
        self.stopped(asker, StopCause::Abandoned, LEFT);
    }

    /// A call on the side hides no stop of the agent's work, and undoes no work that is finished.
    fn stopped(&self, asker: Asker, cause: StopCause, reason: &str) {
        let mut state = lock(&self.state);
        if asker.is_main || !(state.is_done || state.stopped.is_some_and(|earlier| earlier.is_main)) {
            state.stopped = Some(asker);
            self.context.iter().for_each(|context| context.set_stop(Stop::new(cause, reason), asker.is_inside));
        }
    }

    fn answered(&self, asker: Asker, is_last_word: bool) {
        let mut state = lock(&self.state);
        if asker.is_main {
            state.is_done = is_last_word;
        }
        if state.stopped.take_if(|earlier| asker.is_main || !earlier.is_main).is_some() {
            self.context.iter().for_each(Context::clear_stop);
        }
    }

    fn failed(&self, request: &Request, times: u32, refusal: Refusal) {
        let (key, at) = (key(request), Instant::now());
        let failures = &mut lock(&self.state).failures;
        let count = failures.get(&key).map_or(0, |failures| failures.count).saturating_add(times);
        failures.insert(key, Failures { count, at, refusal });
    }

    /// A key takes the whole history to be read, which the usual call is spared.
    fn key_if_any_has_failed(&self, request: &Request) -> Option<Digest> {
        let mut state = lock(&self.state);
        state.failures.retain(|_, failures| failures.at.elapsed() < MEMORY);
        let any = !state.failures.is_empty();
        drop(state);
        any.then(|| key(request))
    }
}
