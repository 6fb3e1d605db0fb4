//! A client and a provider that do as little as they can, so that the proxy is what is measured.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use benches::Result;
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Shape {
    Small,
    /// The provider writes each chunk by itself, as fast as it can.
    Stream,
    Burst,
    History,
    Large,
}

/// Stands where each call writes its own number.
const STAMP: &str = "################";

fn prose(bytes: usize) -> String {
    "The test `parses_dates` fails on line 42, where it expects \"2024-01-02\" and gets another day.\n"
        .chars()
        .cycle()
        .take(bytes)
        .collect()
}

fn find(bytes: &[u8], text: &str) -> Option<usize> {
    bytes.windows(text.len()).position(|window| window == text.as_bytes())
}

/// Reads one request or reply into `buffer`, and gives the length of its head. `None` at the connection's end.
async fn read_message(socket: &mut TcpStream, buffer: &mut Vec<u8>) -> Result<Option<usize>> {
    buffer.clear();
    let mut sizes = None;
    while socket.read_buf(buffer).await? > 0 {
        sizes = sizes.or_else(|| {
            let head = find(buffer, "\r\n\r\n")? + 4;
            let length = find(&buffer[..head], "ength: ").and_then(|at| {
                str::from_utf8(buffer[at + 7..].split(|&byte| byte == b'\r').next()?).ok()?.parse::<usize>().ok()
            });
            Some((head, length))
        });
        match sizes {
            Some((head, Some(length))) if buffer.len() >= head + length => return Ok(Some(head)),
            Some((head, None)) if buffer.ends_with(b"\r\n0\r\n\r\n") => return Ok(Some(head)),
            _ => {}
        }
    }
    Ok(None)
}

pub(crate) struct Client {
    socket: TcpStream,
    request: Vec<u8>,
    stamps: Vec<usize>,
    buffer: Vec<u8>,
}

impl Client {
    pub(crate) async fn connect(address: SocketAddr, token: &str, shape: Shape) -> Result<Self> {
        let earlier = if matches!(shape, Shape::History | Shape::Large) { 199 } else { 0 };
        let messages: Vec<_> = (0..=earlier)
            .map(|at| {
                let stamp = if at == earlier || shape == Shape::Large { STAMP } else { "" };
                let role = if (earlier - at) % 2 == 0 { "user" } else { "assistant" };
                json!({"role": role, "content": format!("{at} {stamp} {}", prose(930))})
            })
            .collect();
        let body = json!({"model": "m", "messages": messages, "stream": matches!(shape, Shape::Stream | Shape::Burst)});
        let body = body.to_string();
        let request = format!(
            "POST /v1/chat/completions?{shape:?} HTTP/1.1\r\nHost: proxy\r\nAuthorization: Bearer {token}\r\n\
             Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let stamps = request.match_indices(STAMP).map(|(at, _)| at).collect();
        Ok(Self { socket, request: request.into(), stamps, buffer: Vec::with_capacity(1 << 17) })
    }

    /// The time from the first byte sent to the last byte received.
    pub(crate) async fn call(&mut self) -> Result<Duration> {
        static CALLS: AtomicU64 = AtomicU64::new(0);
        let number = format!("{:016}", CALLS.fetch_add(1, Ordering::Relaxed));
        for &at in &self.stamps {
            self.request[at..at + STAMP.len()].copy_from_slice(number.as_bytes());
        }
        let begun = Instant::now();
        self.socket.write_all(&self.request).await?;
        match read_message(&mut self.socket, &mut self.buffer).await? {
            Some(_) if self.buffer.starts_with(b"HTTP/1.1 200") => Ok(begun.elapsed()),
            _ => Err(format!("the call failed: {:.300}", String::from_utf8_lossy(&self.buffer)).into()),
        }
    }
}

async fn serve(mut socket: TcpStream) -> Result {
    socket.set_nodelay(true)?;
    let usage = json!({"prompt_tokens": 250, "completion_tokens": 200, "total_tokens": 450});
    let reply = |object: &str, choices, usage| json!({"id": "chatcmpl-C3kBOLGARFj2WJrm5MRyuTiK4u6eF", "object": object, "created": 1_755_008_546, "model": "m", "choices": choices, "usage": usage});
    let choice =
        json!([{"index": 0, "message": {"role": "assistant", "content": prose(200)}, "finish_reason": "stop"}]);
    let whole = reply("chat.completion", choice, &usage).to_string();
    let whole =
        format!("HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{whole}", whole.len());

    let text = prose(2000);
    let events = text.split_inclusive(' ').take(200).enumerate().map(|(at, word)| {
        let choice = json!([{"index": 0, "delta": {"content": word}, "finish_reason": (at == 199).then_some("stop")}]);
        reply("chat.completion.chunk", choice, &serde_json::Value::Null).to_string()
    });
    let events = events.chain([reply("chat.completion.chunk", json!([]), &usage).to_string(), "[DONE]".to_owned()]);
    let mut writes =
        vec!["HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n".to_owned()];
    writes.extend(events.map(|event| format!("{:x}\r\ndata: {event}\n\n\r\n", event.len() + 8)));
    writes.push("0\r\n\r\n".to_owned());
    let burst = writes.concat();

    let mut buffer = Vec::with_capacity(1 << 18);
    while read_message(&mut socket, &mut buffer).await?.is_some() {
        match buffer.get("POST /v1/chat/completions?".len()..).unwrap_or_default() {
            shape if shape.starts_with(b"Stream") => {
                for write in &writes {
                    socket.write_all(write.as_bytes()).await?;
                }
            }
            shape if shape.starts_with(b"Burst") => socket.write_all(burst.as_bytes()).await?,
            _ => socket.write_all(whole.as_bytes()).await?,
        }
    }
    Ok(())
}

/// Starts the provider on a thread of its own.
pub(crate) fn provider() -> Result<SocketAddr> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0"))?;
    let address = listener.local_addr()?;
    std::thread::spawn(move || {
        runtime.block_on(async {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(serve(socket));
            }
        });
    });
    Ok(address)
}
