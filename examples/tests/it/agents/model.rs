//! A scripted model on loopback that real coding agents accept, in all four APIs, streamed or not.
//!
//! A prompt that holds `[play NAME]` gets the turns of that play, one for each reply since that prompt, and then the text
//! `Finished NAME.` A request with no tools or no play, as for a title or a router, gets a line of text.

use std::{
    collections::HashMap,
    convert::Infallible,
    net::TcpListener,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::{DefaultBodyLimit, State},
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::{
    play::{Action, Play, offered, tool},
    wire::{CACHED_TOKENS, COMPLETION_TOKENS, Call, Reply, Wire},
};

/// Serves from a thread of its own, until it is dropped.
pub(crate) struct Model {
    script: Arc<Script>,
    _stop: oneshot::Sender<()>,
}

/// One request, and the reply if it asked a model for one.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) path: String,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Value,
    /// The play and its turn, from 0.
    pub(crate) turn: Option<(String, usize)>,
    pub(crate) reply: Option<Reply>,
}

struct Script {
    port: u16,
    workspace: PathBuf,
    plays: Mutex<HashMap<String, Play>>,
    ledger: Mutex<Vec<Entry>>,
}

impl Model {
    /// `workspace` is for tools that want absolute paths.
    pub(crate) fn start(workspace: &Path) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let port = listener.local_addr().unwrap().port();
        let script =
            Arc::new(Script { port, workspace: workspace.into(), plays: Mutex::default(), ledger: Mutex::default() });
        let routes = Router::new().fallback(answer).layer(DefaultBodyLimit::disable()).with_state(script.clone());
        let (stop, stopped) = oneshot::channel();
        thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                tokio::spawn(axum::serve(tokio::net::TcpListener::from_std(listener).unwrap(), routes).into_future());
                stopped.await.ok();
            })
        });
        Self { script, _stop: stop }
    }

    pub(crate) fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.script.port)
    }

    /// Adds a play, and gives the prompt that starts it.
    pub(crate) fn play(&self, name: &str, turns: Play) -> String {
        self.script.plays.lock().unwrap().insert(name.into(), turns);
        format!("Do the work. [play {name}]")
    }

    /// Every request so far.
    pub(crate) fn ledger(&self) -> Vec<Entry> {
        self.script.ledger.lock().unwrap().clone()
    }

    /// The tool calls of the last reply that was given for a play's turn, from 0.
    pub(crate) fn calls(&self, play: &str, turn: usize) -> Vec<Call> {
        let entry = self.ledger().into_iter().rfind(|entry| entry.turn == Some((play.into(), turn)));
        entry.and_then(|entry| entry.reply).unwrap_or_else(|| panic!("{play} never reached turn {turn}")).calls
    }

    /// What a provider would bill, in the shape of [`Desk::totals`](super::desk::Desk::totals).
    pub(crate) fn totals(&self) -> Value {
        let replies: Vec<_> = self.ledger().into_iter().filter_map(|entry| entry.reply).collect();
        json!({
            "prompt_tokens": replies.iter().map(|reply| reply.prompt_tokens).sum::<u64>(),
            "completion_tokens": replies.len() as u64 * COMPLETION_TOKENS,
            "cached_tokens": replies.len() as u64 * CACHED_TOKENS,
            "tool_calls": replies.iter().map(|reply| reply.calls.len()).sum::<usize>(),
        })
    }
}

async fn answer(
    State(script): State<Arc<Script>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    raw: Bytes,
) -> Response {
    let body = serde_json::from_slice(&raw).unwrap_or_default();
    let mut entry = Entry { path: uri.path().into(), headers, body, turn: None, reply: None };
    let (path, tokens) = (uri.path(), raw.len() as u64 / 4);
    let error =
        |status: StatusCode, message: String| (status, Json(json!({"error": {"message": message}}))).into_response();
    let mut ledger = script.ledger.lock().unwrap();
    let response = match Wire::of(path).filter(|_| method == Method::POST) {
        Some(wire) => match script.reply(wire, &mut entry, ledger.len(), tokens) {
            Ok(reply) => {
                send(wire, entry.reply.insert(reply), entry.body["stream"] == true || path.contains(":stream"))
            }
            Err(message) => error(StatusCode::BAD_REQUEST, message),
        },
        None if ["/count_tokens", ":countTokens", "/input_tokens"].iter().any(|ending| path.ends_with(ending)) => {
            Json(json!({"input_tokens": tokens, "totalTokens": tokens})).into_response()
        }
        None if path.ends_with("/models") => Json(json!({"object": "list", "data": [], "models": []})).into_response(),
        None => error(StatusCode::NOT_FOUND, format!("no such path: {path}")),
    };
    ledger.push(entry);
    response
}

fn send(wire: Wire, reply: &Reply, streamed: bool) -> Response {
    let (whole, events) = wire.write(reply);
    if !streamed {
        return Json(whole).into_response();
    }
    let mut due = Duration::ZERO;
    let events = stream::iter(events.0).then(move |(event, pause)| {
        let wait = std::mem::replace(&mut due, pause);
        async move {
            tokio::time::sleep(wait).await;
            Ok::<_, Infallible>(event)
        }
    });
    ([("content-type", "text/event-stream")], Body::from_stream(events)).into_response()
}

impl Script {
    fn reply(&self, wire: Wire, entry: &mut Entry, serial: usize, tokens: u64) -> Result<Reply, String> {
        let body = &entry.body;
        let model = body["model"].as_str().or(entry.path.rsplit(['/', ':']).nth(1)).unwrap_or_default();
        let mut reply = Reply {
            id: format!("{}x{serial}", self.port),
            model: model.into(),
            prompt_tokens: tokens + CACHED_TOKENS,
            text: "A short title".into(),
            calls: Vec::new(),
        };
        // Gemini CLI's router, and the titles of terminal interfaces.
        if body["generationConfig"]["responseMimeType"] == "application/json" {
            let choice = json!({"reasoning": "-", "complexity_reasoning": "-", "complexity_score": 10,
                "model_choice": "flash", "next_speaker": "user"});
            return Ok(Reply { text: choice.to_string(), ..reply });
        }
        if body["text"]["format"].is_object() || body["output_config"]["format"].is_object() {
            return Ok(Reply { text: json!({"title": reply.text}).to_string(), ..reply });
        }
        let (offered, plays) = (offered(body), self.plays.lock().unwrap());
        let tools: Vec<_> = offered.iter().map(|tool| tool.name.as_str()).collect();
        let position = position(wire, body).filter(|(play, _)| !tools.is_empty() && plays.contains_key(play));
        let Some((play, turn)) = position else { return Ok(reply) };
        let mut actions = plays[&play].get(turn).cloned().unwrap_or_default();
        reply.text =
            if actions.is_empty() { format!("Finished {play}.") } else { format!("Turn {} of {play}.", turn + 1) };
        // A subagent of Gemini CLI must end so.
        if actions.is_empty() && tools.contains(&"complete_task") {
            actions.push(tool("complete_task", json!({"result": {"response": reply.text}})));
        }
        for action in actions {
            let action = if let Action::Computed(compute) = action { compute(body) } else { action };
            if let (Action::Pause(pause), Some(call)) = (&action, reply.calls.last_mut()) {
                call.pause = *pause;
                continue;
            }
            let (name, arguments) = action.call(&tools, &self.workspace)?;
            let id = format!(
                "{}_{}x{}",
                if wire == Wire::Anthropic { "toolu" } else { "call" },
                reply.id,
                reply.calls.len()
            );
            let namespace = offered.iter().find(|tool| tool.name == name).and_then(|tool| tool.namespace.clone());
            reply.calls.push(Call { id, name, namespace, arguments, pause: Duration::ZERO });
        }
        entry.turn = Some((play, turn));
        Ok(reply)
    }
}

/// The last play that a prompt named, and how many replies have followed it.
fn position(wire: Wire, body: &Value) -> Option<(String, usize)> {
    let items = match wire {
        Wire::Responses => &body["input"],
        Wire::Gemini => &body["contents"],
        Wire::Anthropic | Wire::Chat => &body["messages"],
    };
    let lone = [json!({"role": "user", "content": items.as_str()})];
    let (mut position, mut after_model) = (None, false);
    for item in items.as_array().map_or(&lone[..], Vec::as_slice) {
        let content = item.get("content").unwrap_or(&item["parts"]);
        let texts = content
            .as_array()
            .into_iter()
            .flatten()
            .flat_map(|part| [&part["text"], &part["encrypted_content"]])
            .chain([content]);
        let text: String = texts.filter_map(Value::as_str).collect();
        let is_prompt = item["role"] == "user" || item["type"] == "agent_message";
        if let Some((name, _)) =
            text.rsplit_once("[play ").and_then(|(_, rest)| rest.split_once(']')).filter(|_| is_prompt)
        {
            position = Some((name.to_owned(), 0));
        }
        let by_model = item["role"] == "assistant"
            || item["role"] == "model"
            || item["type"].as_str().is_some_and(|kind| kind.ends_with("_call"));
        if let Some((_, turn)) = position.as_mut().filter(|_| by_model && !after_model) {
            *turn += 1;
        }
        after_model = by_model;
    }
    position
}
