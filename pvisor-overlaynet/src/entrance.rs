//! The ways in which clients reach the driver.

pub(crate) mod dns;
mod dns_message;
mod ports;
pub(crate) mod proxy;
mod proxy_request;
mod transparent;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

pub(crate) use ports::Ports;
pub(crate) use transparent::Transparent;

use crate::{Error, Result, lock, session::Session};

/// How many clients may be connected without having said what they want. The rest wait in the backlog.
const MOST_UNDECIDED: usize = 64;
/// How long each may take.
const PATIENCE: Duration = Duration::from_secs(30);
/// The pause after an error that may pass, such as a lack of descriptors.
const RETRY: Duration = Duration::from_millis(50);

async fn listen(session: &Session, address: SocketAddr) -> Result<Arc<TcpListener>> {
    let listener = session.network.listen(address).await.map_err(|cause| Error::Listen { address, cause })?;
    let listener = Arc::new(listener);
    let mut listeners = lock(&session.listeners);
    listeners.retain(|listener| listener.strong_count() > 0);
    listeners.push(Arc::downgrade(&listener));
    Ok(listener)
}

async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((client, _)) => return client,
            Err(cause) => {
                tracing::warn!(%cause, "accepting a connection failed");
                tokio::time::sleep(RETRY).await;
            }
        }
    }
}

/// Lets `hear` read from each client, for ever, within the bounds above.
async fn hear_clients<F>(listener: Arc<TcpListener>, hear: impl Fn(TcpStream) -> F)
where
    F: Future<Output: Send> + Send + 'static,
{
    let mut undecided = JoinSet::new();
    loop {
        while undecided.try_join_next().is_some() {}
        if undecided.len() >= MOST_UNDECIDED {
            undecided.join_next().await;
        }
        undecided.spawn(tokio::time::timeout(PATIENCE, hear(accept(&listener).await)));
    }
}
