//! The contracts of drivers that serve the boundary over its network.

use std::{path::PathBuf, sync::Arc};

use async_trait::async_trait;
use bundle::Claim;

use super::{BoxError, Context, InnerNetwork};
use crate::policy::NetworkPolicy;

/// Gives a boundary the routes out that a policy allows. Without one it has none.
#[async_trait]
pub trait NetDriver: Send + Sync + 'static {
    /// The policy as it stands. It is recorded, and a fork may only narrow it.
    fn policy(&self) -> NetworkPolicy;

    /// Files to replace in a boundary with a private network, such as `/etc/resolv.conf`, with their contents.
    fn files(&self) -> Vec<(PathBuf, Vec<u8>)> {
        Vec::new()
    }

    /// Starts to serve a boundary, before its first command.
    ///
    /// A rewind stops the service and attaches to a new boundary, with the same context.
    async fn attach(&self, context: Context, network: Arc<dyn InnerNetwork>) -> Result<Attached, BoxError>;
}

/// Serves a boundary's model calls.
#[async_trait]
pub trait ModelDriver: Send + Sync + 'static {
    /// Starts to serve a boundary, before its first command.
    ///
    /// A rewind stops the service and attaches to a new boundary, with the same context.
    async fn attach(&self, context: Context, network: Arc<dyn InnerNetwork>) -> Result<Attached, BoxError>;
}

/// A driver at work on one boundary. Dropping it must end its tasks and close its sockets.
#[async_trait]
pub trait Service: Send + Sync {
    /// A command has ended: report now what belongs with its result. Be quick when there is nothing.
    async fn flush(&self) {}

    /// The boundary has ended: close what is open and record it. Nothing is recorded after this returns.
    async fn stop(&self) -> Result<(), BoxError>;
}

/// What a driver gives back when it attaches.
#[non_exhaustive]
pub struct Attached {
    /// The running service.
    pub service: Box<dyn Service>,
    /// What it installed, for the dimension that it serves. The Run's Evidence is never stronger than
    /// this, and weaker if the boundary leaves a way round the driver.
    pub claim: Claim,
    /// Variables for every command. The host's own settings override them.
    pub env: Vec<(String, String)>,
}

impl Attached {
    /// A service that sets no variables.
    pub fn new(service: impl Service + 'static, claim: Claim) -> Self {
        Self { service: Box::new(service), claim, env: Vec::new() }
    }

    /// Sets a variable for every command.
    #[must_use]
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }
}
