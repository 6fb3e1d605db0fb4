//! Reading a Bundle's steps out of its journal.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use bundle::{
    Bundle, Digest, Effect, Fault, FaultSite, Lineage, Record as _, Relation,
    exchange::{Ending, Exchange, Outline},
    lifecycle,
    transcript::{Message, Role},
};
use pvisor_core::{
    driver::{AtCheckpoint, CheckpointId},
    policy::Policy,
};

use super::{
    Conversation, ReplayError, Result, Warning,
    comparison::file_effects,
    original::{Asked, Body, Call, Record, SideCall, Step},
    place::{Places, Print},
    serving::is_turn,
    withheld::Denied,
};
use crate::provider_access;

#[derive(Default)]
struct Reader {
    record: Record,
    places: Places,
    host_steps: Vec<Message>,
    /// The step whose tools are running: no request has followed it yet.
    latest: Option<usize>,
    /// The checkpoint that holds the files as they are, and since when, in microseconds.
    checkpoint: Option<(CheckpointId, i64)>,
    /// The step that the latest try of each request got, by the request's parent and words.
    tries: HashMap<(Option<usize>, Print), usize>,
    /// If the Bundle is a replay itself, the steps that it was served. A retry was served one twice.
    replayed: HashSet<u64>,
}

pub(super) fn read(bundle: &Bundle) -> Result<Record> {
    let (mut reader, mut effects, manifest) = (Reader::default(), Vec::new(), bundle.manifest());
    let (mut policy, mut denials) = (None, Vec::new());
    reader.check(bundle)?;
    for event in bundle.events()? {
        let event = event?;
        match event.kind.as_str() {
            Exchange::KIND => event.record()?.map_or(Ok(()), |exchange| reader.exchange(exchange))?,
            Effect::KIND => {
                let effect = event.record::<Effect>()?;
                denials.extend(effect.as_ref().and_then(Denied::of).map(|denied| (denied, reader.record.steps.len())));
                effects.extend(effect);
            }
            Policy::KIND => policy = event.record::<Policy>()?,
            lifecycle::Step::KIND => {
                reader.host_steps.extend(event.record::<lifecycle::Step>()?.map(|step| step.message))
            }
            AtCheckpoint::KIND => {
                let id = event.record::<AtCheckpoint>()?.and_then(|at| at.id);
                reader.checkpoint = id.map(|id| (id, event.timestamp.unix_micros()));
            }
            _ => reader.record.precedent.note(&event)?,
        }
    }
    let Reader { mut record, host_steps, latest, checkpoint, .. } = reader;
    latest.inspect(|&last| record.steps[last].checkpoint = checkpoint.map(|(id, _)| id));
    denials.iter().for_each(|(denied, after)| record.withhold(denied, *after));
    if record.steps.is_empty() {
        record.add_conversations([Conversation::new(host_steps)])?;
    }
    let made = effects.iter().filter_map(|effect| effect.connection.as_ref()).filter(|connection| connection.allowed);
    let connections = made.fold(0, |count: u64, connection| count.saturating_add(connection.count));
    record.warnings.extend((connections > 0).then_some(Warning::Connections(connections)));
    let written = policy.iter().flat_map(Policy::written_through);
    record.warnings.extend(written.map(|path| Warning::WrittenThrough(path.to_owned())));
    record.warnings.extend(record.precedent.was_governed().then_some(Warning::Governed));
    record.restrictions = policy.map(Policy::restrictions);
    record.warnings.extend((manifest.unrecorded > 0).then_some(Warning::Unrecorded(manifest.unrecorded)));
    // The Effects of an Attempt whose host died were never gathered.
    record.files = manifest.outcome.is_terminal().then(|| file_effects(effects));
    record.identity =
        manifest.identity.clone().parent(Lineage::new(manifest.run_id, manifest.attempt_id, Relation::Replay));
    record.identity.retry_of = None;
    Ok(record)
}

impl Reader {
    /// The replies are all in the journal, so only a fork needs the blobs.
    fn check(&mut self, bundle: &Bundle) -> Result<()> {
        for fault in bundle.verify()?.faults() {
            match fault {
                Fault::Removed(item @ (FaultSite::Artifact(_) | FaultSite::Attachment(_)))
                | Fault::Altered(item @ (FaultSite::Artifact(_) | FaultSite::Attachment(_))) => {
                    if matches!(item, FaultSite::Attachment(_)) {
                        self.record.stage_fault = Some(format!("the stage is damaged ({fault})"));
                    }
                    self.record.warnings.push(Warning::Blob(fault.clone()));
                }
                _ => return Err(ReplayError::Damaged(fault.clone())),
            }
        }
        if bundle.is_released("stage")? {
            self.record.stage_fault = Some("the stage was dropped".to_owned());
        }
        Ok(())
    }

    fn exchange(&mut self, mut exchange: Exchange) -> Result<()> {
        let (mut body, mut reply) = (None, None);
        if let Some(wire) = exchange.wire.take() {
            body = Some(self.record.pieces.outline(wire.request)?);
            reply = Some(Body { content_type: wire.content_type, bytes: wire.reply.into() });
        }
        let reply = reply.filter(|reply| !reply.bytes.is_empty());
        let refusal = exchange.error.as_ref().filter(|_| exchange.ending == Ending::Refused);
        self.record.refusals.extend(refusal.filter(|words| words.starts_with(provider_access::REFUSED)).cloned());
        let is_turn = is_turn(&exchange);
        let is_complete = exchange.ending == Ending::Complete;
        if let (false, true, Some(body), Some(reply)) = (is_turn, is_complete, &body, &reply) {
            let request: String = self.record.pieces.items(body)?.iter().map(|piece| piece.as_str()).collect();
            let (line, request) = (exchange.request.clone(), Digest::of(request.as_bytes()));
            self.record.side_calls.push(SideCall { line, request, reply: reply.clone() });
        }
        let Some(dialogue) = exchange.dialogue.take() else {
            return if is_turn && is_complete { Err(ReplayError::NoDialogue) } else { Ok(()) };
        };
        let list = self.record.messages.outline(dialogue.messages)?;
        let first_reply = self.record.messages.backwards(&list).take(dialogue.replies).last().transpose()?.cloned();
        if !is_turn {
            self.poll(&exchange, first_reply);
            return Ok(());
        }
        let call = Call { exchange, offered_tools: dialogue.tools.is_some(), reply };
        self.turn(call, (list, dialogue.replies), body, first_reply)
    }

    /// A reply that was made in the background arrives with a later poll.
    fn poll(&mut self, poll: &Exchange, reply: Option<Arc<Message>>) {
        let index = poll.reply_id.as_deref().and_then(|id| self.places.named(id));
        if let Some((index, reply)) =
            index.zip(reply).filter(|(index, _)| self.record.steps[*index].reply.parts.is_empty())
        {
            let step = &mut self.record.steps[index];
            self.places.add(index, &reply, step.landmarks);
            step.reply = reply;
        }
    }

    fn turn(
        &mut self,
        call: Call,
        (list, replies): (Outline, usize),
        body: Option<Outline>,
        reply: Option<Arc<Message>>,
    ) -> Result<()> {
        let Exchange { api, continues, ending, reply_id, replayed, retry, .. } = &call.exchange;
        let mut fault = None;
        let history = self.record.messages.backwards(&list).skip(replies);
        let history = history.map_while(|said| said.map_err(|cause| fault = Some(cause)).ok().cloned());
        let place = self.places.locate((list.length().saturating_sub(replies), history), continues.as_deref());
        fault.map_or(Ok(()), Err)?;

        let is_whole = continues.is_none();
        let body = body.filter(|_| is_whole).map(|body| (*api, body));
        let request = Asked { fresh: place.fresh, history: is_whole.then_some((list, replies)), body };
        if let Some(parent) = place.parent {
            self.record.follow(parent, &request);
            self.places.go_on_from(parent);
        }
        if let Some(done) = self.latest.take().filter(|&latest| place.parent == Some(latest)) {
            // A call is recorded at its end, and a harness may start on a streamed reply's tool calls before that.
            let Exchange { started_at, first_byte_us, duration_us, checkpoint, .. } = &call.exchange;
            let replied = started_at.unix_micros().saturating_add_unsigned(first_byte_us.unwrap_or(*duration_us));
            let by_host = self.checkpoint.filter(|(_, at)| *at <= replied).map(|(id, _)| id);
            self.record.steps[done].checkpoint = checkpoint.map(CheckpointId::new).or(by_host);
        }
        // A client that says it retries never got the reply before, so this one takes that one's place.
        let key = (place.parent, Print::of_prompt(&request.fresh));
        if retry.is_none() {
            self.tries.remove(&key);
        }
        let lost = self.tries.get(&key).copied().filter(|&step| self.record.steps[step].sequel.is_none());
        if *ending != Ending::Complete || replayed.is_some_and(|step| !self.replayed.insert(step)) {
            return Ok(());
        }
        let index = lost.unwrap_or(self.record.steps.len());
        let reply = reply.unwrap_or_else(|| Message::new(Role::Assistant, Vec::new()).into());
        self.places.add(index, &reply, place.landmarks);
        self.places.name(index, reply_id.as_deref(), continues.as_deref());
        let step = Step { call: Some(call), landmarks: place.landmarks, ..Step::new(request, reply, place.parent) };
        match lost {
            Some(lost) => self.record.steps[lost] = step,
            None => _ = self.record.push(step),
        }
        self.tries.insert(key, index);
        self.latest = Some(index);
        Ok(())
    }
}
