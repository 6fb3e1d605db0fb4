//! Connections that the kernel holds for a decision.

use std::sync::{Arc, Mutex};

use pvisor_core::driver::{Handshake, Intercepted, Interceptor};

use super::RETRY;
use crate::{
    connection::Connection,
    ledger::{DATAGRAM, Miss},
    lock,
    relay::Unfiltered,
    session::{Job, Session},
};

/// A flood must not keep the host's thread.
const MOST_AT_ONCE: usize = 256;

pub(crate) struct Transparent {
    interceptor: Box<dyn Interceptor>,
    /// Held from taking an attempt until the ledger has it, so that a flush finds it in one or the other.
    taking: Mutex<()>,
}

impl Transparent {
    pub(crate) fn start(session: &Arc<Session>, interceptor: Box<dyn Interceptor>) {
        let _ = session.transparent.set(Self { interceptor, taking: Mutex::default() });
        let own = Arc::clone(session);
        session.start(Job::Interceptor, async move {
            while let Some(transparent) = own.transparent.get() {
                if let Err(cause) = transparent.interceptor.ready().await {
                    tracing::error!(%cause, "waiting for intercepted traffic failed; no more connections are served");
                    return;
                }
                match transparent.take_some(&own) {
                    Ok(true) => {}
                    Ok(false) => tokio::task::yield_now().await,
                    Err(cause) => {
                        tracing::warn!(%cause, "reading intercepted traffic failed");
                        tokio::time::sleep(RETRY).await;
                    }
                }
            }
        });
    }

    /// Takes up the attempts that have been made, without waiting for the task that does so.
    pub(crate) fn take_waiting(&self, session: &Arc<Session>) {
        let _ = (0..64).find(|_| !matches!(self.take_some(session), Ok(false)));
    }

    /// Returns whether none is left.
    fn take_some(&self, session: &Arc<Session>) -> std::io::Result<bool> {
        let _taking = lock(&self.taking);
        for _ in 0..MOST_AT_ONCE {
            match self.interceptor.take()? {
                Some(Intercepted::Connection { destination: to, handshake, .. }) => {
                    if let Ok(connection) = Connection::outbound(session, to.ip().into(), to.port()) {
                        tokio::spawn(serve(connection, handshake));
                    }
                }
                Some(Intercepted::Datagram { destination: to, .. }) => {
                    let host = lock(&session.names).host(to.ip()).to_string();
                    let (rule, origin) = ("UDP is not carried".to_owned(), session.ledger.context().origin());
                    session.ledger.count(Miss {
                        action: DATAGRAM,
                        host,
                        port: Some(to.port()),
                        rule,
                        error: None,
                        origin,
                    });
                }
                Some(_) => {}
                None => return Ok(true),
            }
        }
        Ok(false)
    }
}

/// The server is dialled first, so that the client's `connect` fails if the server's would.
async fn serve(connection: Connection, handshake: Box<dyn Handshake>) {
    let Ok(server) = connection.dial().await else { return };
    match handshake.accept().await {
        Ok(client) => connection.relay(client, Vec::new(), server, &mut Unfiltered).await,
        Err(_) => connection.abandon(),
    }
}
