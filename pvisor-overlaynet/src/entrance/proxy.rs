//! The HTTP proxy, for CONNECT and for plain requests.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{
    hear_clients, listen,
    proxy_request::{Request, parse},
};
use crate::{
    Error, Result,
    connection::Connection,
    dial::{LOCALHOST, Unmade},
    lock,
    relay::Filter,
    seats::Seat,
    session::{Job, Session},
};

const LONGEST_HEAD: usize = 64 * 1024;
const TUNNEL_OPEN: &[u8] = b"HTTP/1.1 200 Connection established\r\n\r\n";

/// Starts the proxy, and returns the variables that point clients to it.
pub(crate) async fn start(session: &Arc<Session>) -> Result<Vec<(String, String)>> {
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    let listener = listen(session, address).await?;
    let address = listener.local_addr().map_err(|cause| Error::Listen { address, cause })?;
    *lock(&session.shared.proxy) = Some(address);
    let url = format!("http://{address}");
    let own = Arc::clone(session);
    session.start(Job::Proxy, hear_clients(listener, move |client| hear(Arc::clone(&own), client)));

    let mut variables = vec![("http_proxy", url.clone()), ("https_proxy", url)];
    // On a shared network, the proxy is the only way to the host's loopback too.
    if session.network.is_private() {
        variables.push(("no_proxy", "localhost,127.0.0.1,::1".to_owned()));
    }
    let both_cases = |(name, value): (&str, String)| [(name.to_uppercase(), value.clone()), (name.to_owned(), value)];
    Ok(variables.into_iter().flat_map(both_cases).chain([("NODE_USE_ENV_PROXY".into(), "1".into())]).collect())
}

async fn hear(session: Arc<Session>, mut client: TcpStream) -> io::Result<()> {
    client.set_nodelay(true)?;
    let mut bytes = Vec::with_capacity(1024);
    let request = loop {
        if client.read_buf(&mut bytes).await? == 0 {
            return Ok(());
        }
        match parse(&bytes) {
            Ok(Some(request)) => break request,
            Ok(None) if bytes.len() < LONGEST_HEAD => {}
            Ok(None) => return refuse(client, "431 Request Header Fields Too Large", "the head is over 64 KiB").await,
            Err(cause) => return refuse(client, "400 Bad Request", &cause).await,
        }
    };
    let is_loopback = request.host.name() == Some("localhost") || request.host.address() == Some(LOCALHOST[0]);
    if is_loopback && session.network.is_served(request.port) && request.port != client.local_addr()?.port() {
        return to_another_driver(&session, client, request).await;
    }
    match Connection::outbound(&session, request.host.clone(), request.port) {
        Ok(connection) => drop(tokio::spawn(serve(connection, client, request))),
        Err(rule) => explain(client, &request, Unmade::Denied(rule)).await?,
    }
    Ok(())
}

async fn serve(connection: Connection, mut client: TcpStream, request: Request) -> io::Result<()> {
    let server = match connection.dial().await {
        Ok(server) => server,
        Err(unmade) => return explain(client, &request, unmade).await,
    };
    if request.tunnel {
        client.write_all(TUNNEL_OPEN).await?;
    }
    connection.relay(client, request.early, server, &mut LastResponse { announced: request.tunnel }).await;
    Ok(())
}

/// The Gateway is part of the boundary, so reaching it is not the policy's business.
async fn to_another_driver(session: &Session, mut client: TcpStream, request: Request) -> io::Result<()> {
    let seat = match Seat::take(session.room) {
        Ok(seat) => seat,
        Err(cause) => return refuse(client, "503 Service Unavailable", &cause).await,
    };
    let mut driver = session.network.connect((LOCALHOST[0], request.port).into()).await?;
    driver.set_nodelay(true)?;
    if request.tunnel {
        client.write_all(TUNNEL_OPEN).await?;
    }
    driver.write_all(&request.early).await?;
    // It ends when that driver closes its sockets, as it does with the boundary.
    tokio::spawn(async move {
        let _seat = seat;
        tokio::io::copy_bidirectional(&mut client, &mut driver).await
    });
    Ok(())
}

async fn explain(client: TcpStream, request: &Request, unmade: Unmade) -> io::Result<()> {
    let target = request.host.with_port(request.port);
    match unmade {
        Unmade::Denied(rule) | Unmade::Ruled(rule) => {
            refuse(client, "403 Forbidden", &format!("the network policy denies {target}: {rule}")).await
        }
        Unmade::Failed(cause) => {
            refuse(client, "502 Bad Gateway", &format!("{target} cannot be reached: {cause}")).await
        }
    }
}

async fn refuse(mut client: TcpStream, status: &str, message: &str) -> io::Result<()> {
    let head = format!("HTTP/1.1 {status}\r\nContent-Type: text/plain; charset=utf-8\r\nConnection: close\r\n");
    client.write_all(format!("{head}Content-Length: {}\r\n\r\n{message}\n", message.len() + 1).as_bytes()).await?;
    client.shutdown().await?;
    // Closing on an unread body would be a reset, which can cost the client this answer.
    let _ = tokio::time::timeout(Duration::from_secs(1), tokio::io::copy(&mut client, &mut tokio::io::sink())).await;
    Ok(())
}

/// Tells the client that its connection ends with this response, which not every server does.
struct LastResponse {
    announced: bool,
}

impl Filter for LastResponse {
    fn pass(&mut self, bytes: &mut Vec<u8>) -> bool {
        let is_final = bytes.starts_with(b"HTTP/1.") && bytes.get(9) != Some(&b'1');
        if !std::mem::replace(&mut self.announced, true)
            && let Some(end) = bytes.iter().position(|byte| *byte == b'\n').filter(|_| is_final)
        {
            bytes.splice(end + 1..end + 1, *b"Connection: close\r\n");
        }
        true
    }

    fn skippable(&self) -> u64 {
        if self.announced { u64::MAX } else { 0 }
    }
}
