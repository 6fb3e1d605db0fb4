//! A Gateway on a port with a Bundle behind it, a client, and a provider that a test steers byte by byte.

use std::{net::SocketAddr, time::Duration};

use bundle::{
    Bundle, Identity, Outcome, Recorder,
    exchange::{Api, Exchange},
    transcript::{Message, Role},
};
use http::{HeaderMap, Request, Response};
use http_body_util::Full;
use hyper_util::rt::TokioIo;
use pvisor_gateway::{Body, Bytes, Gateway, GatewayBuilder, HttpUpstream, Scripted, Server};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

pub(crate) const KEY: &str = "sk-real/key+0123456789abcdef";
pub(crate) const CHAT: &str = "/v1/chat/completions";
pub(crate) const APIS: [Api; 4] = [Api::Chat, Api::Responses, Api::Anthropic, Api::Gemini];

/// The path and body of a small call to the model `m`.
pub(crate) fn call_of(api: Api, stream: bool) -> (&'static str, Value) {
    let messages = json!([{"role": "user", "content": "Hi"}]);
    match api {
        Api::Chat => (CHAT, json!({"model": "m", "messages": messages, "stream": stream})),
        Api::Responses => ("/v1/responses", json!({"model": "m", "input": "Hi", "stream": stream})),
        Api::Anthropic => {
            ("/v1/messages", json!({"model": "m", "max_tokens": 64_000, "messages": messages, "stream": stream}))
        }
        _ => (
            if stream { "/v1beta/models/m:streamGenerateContent?alt=sse" } else { "/v1/models/m:generateContent" },
            json!({"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]}),
        ),
    }
}

pub(crate) fn hi() -> Value {
    call_of(Api::Chat, false).1
}

pub(crate) fn always(text: &'static str) -> Scripted {
    Scripted::from_fn(move |_| Some(Message::text(Role::Assistant, text)))
}

pub(crate) fn chat_reply(text: &str, prompt: u64, completion: u64) -> Value {
    json!({
        "choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": prompt, "completion_tokens": completion},
    })
}

pub(crate) fn delta(text: &str) -> String {
    format!("data: {}\n\n", json!({"choices": [{"delta": {"content": text}}]}))
}

/// Fails, where a fault would otherwise hang the test.
pub(crate) async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), work).await.expect("it never happened")
}

pub(crate) async fn until(mut condition: impl FnMut() -> bool) {
    soon(async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    })
    .await;
}

pub(crate) struct Rig {
    pub(crate) gateway: Gateway,
    pub(crate) server: Server,
    pub(crate) recorder: Recorder,
    _folder: TempDir,
}

#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) text: String,
}

impl Answer {
    pub(crate) async fn of(response: Response<Body>) -> Self {
        let (head, body) = response.into_parts();
        let text = String::from_utf8(soon(body.bytes()).await.unwrap().into()).unwrap();
        Self { status: head.status.as_u16(), headers: head.headers, text }
    }

    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap()
    }

    #[track_caller]
    pub(crate) fn assert_refused(&self, status: u16, saying: &str) {
        assert_eq!(self.status, status, "{self:?}");
        assert_eq!(self.headers["x-should-retry"], "false");
        assert!(!self.headers.contains_key("retry-after"));
        assert!(self.json()["error"]["message"].as_str().unwrap().contains(saying), "{}", self.text);
    }
}

/// One request on a connection of its own, which closes when the reply is dropped.
pub(crate) async fn send(address: SocketAddr, request: Request<Bytes>) -> Response<Body> {
    let socket = TokioIo::new(TcpStream::connect(address).await.unwrap());
    let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    soon(sender.send_request(request.map(Full::new))).await.unwrap().map(Body::new)
}

impl Rig {
    pub(crate) async fn new(builder: GatewayBuilder) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let recorder = Recorder::create(folder.path().join("bundle"), Identity::new()).unwrap();
        let gateway = builder.recorder(recorder.clone()).build().unwrap();
        Self { server: gateway.listen().await.unwrap(), gateway, recorder, _folder: folder }
    }

    /// With a provider of its own.
    pub(crate) async fn steered(builder: GatewayBuilder) -> (Self, Provider) {
        let provider = Provider::new().await;
        (Self::new(builder.upstream(provider.upstream())).await, provider)
    }

    pub(crate) fn request(&self, method: &str, path: &str) -> http::request::Builder {
        Request::builder().method(method).uri(path).header("authorization", format!("Bearer {}", self.gateway.token()))
    }

    pub(crate) async fn send(&self, request: http::request::Builder, body: impl Into<Bytes>) -> Answer {
        Answer::of(send(self.server.address(), request.body(body.into()).unwrap()).await).await
    }

    pub(crate) async fn open(&self, path: &str, body: impl ToString) -> Response<Body> {
        send(self.server.address(), self.request("POST", path).body(body.to_string().into()).unwrap()).await
    }

    pub(crate) async fn post(&self, path: &str, body: impl ToString) -> Answer {
        Answer::of(self.open(path, body).await).await
    }

    pub(crate) fn journal(&self) -> String {
        self.recorder.dir().read_to_string("events.jsonl").unwrap()
    }

    pub(crate) fn seal(&self) -> Bundle {
        self.gateway.close().unwrap();
        let bundle = self.recorder.clone().seal(Outcome::Succeeded).unwrap();
        assert!(bundle.verify().unwrap().is_intact());
        bundle
    }

    pub(crate) fn exchanges(&self) -> Vec<Exchange> {
        self.seal().records().unwrap()
    }
}

pub(crate) struct Provider(TcpListener);

/// A request that the provider has read.
pub(crate) struct Asked {
    pub(crate) head: String,
    pub(crate) body: String,
    pub(crate) socket: TcpStream,
}

impl Provider {
    pub(crate) async fn new() -> Self {
        Self(TcpListener::bind("127.0.0.1:0").await.unwrap())
    }

    pub(crate) fn url(&self) -> String {
        format!("http://{}", self.0.local_addr().unwrap())
    }

    pub(crate) fn upstream(&self) -> HttpUpstream {
        HttpUpstream::new(&self.url()).unwrap().key(KEY)
    }

    pub(crate) async fn next(&self) -> Asked {
        Asked::read(soon(self.0.accept()).await.unwrap().0).await
    }

    /// Gives the next request this reply, and returns the request.
    pub(crate) async fn answer(&self, reply: impl ToString) -> Asked {
        let mut asked = self.next().await;
        asked.reply(200, "", reply.to_string().as_bytes()).await;
        asked
    }

    /// Streams these reads to the next request, and ends the reply cleanly.
    pub(crate) async fn stream(&self, reads: &[&str]) -> Asked {
        let mut asked = self.next().await;
        asked.begin_stream().await;
        for read in reads.iter().chain(&[""]) {
            asked.chunk(read).await;
        }
        asked
    }
}

impl Asked {
    pub(crate) async fn read(mut socket: TcpStream) -> Self {
        socket.set_nodelay(true).unwrap();
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            head.push(soon(socket.read_u8()).await.unwrap().into());
        }
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        socket.read_exact(&mut body).await.unwrap();
        Self { head, body: String::from_utf8(body).unwrap(), socket }
    }

    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    pub(crate) async fn write(&mut self, bytes: impl AsRef<[u8]>) {
        self.socket.write_all(bytes.as_ref()).await.unwrap();
    }

    pub(crate) async fn reply(&mut self, status: u16, headers: &str, body: &[u8]) {
        let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-type: application/json\r\n{headers}");
        self.write([format!("{head}content-length: {}\r\n\r\n", body.len()).as_bytes(), body].concat()).await;
    }

    pub(crate) async fn begin_stream(&mut self) {
        self.write("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n").await;
    }

    /// An empty one ends the reply. The Gateway may have hung up by then.
    pub(crate) async fn chunk(&mut self, text: &str) {
        let _ = self.socket.write_all(format!("{:x}\r\n{text}\r\n", text.len()).as_bytes()).await;
    }

    pub(crate) async fn assert_hung_up(&mut self) {
        assert!(soon(self.socket.read_u8()).await.is_err());
    }
}
