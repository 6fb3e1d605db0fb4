//! The contracts of drivers that serve the boundary over its network.

use std::{collections::BTreeMap, fmt, path::PathBuf, sync::Arc};

use async_trait::async_trait;
use bundle::{Claim, Dimension, Evidence};

use super::{BoxError, Context, InnerNetwork};
use crate::policy::{ModelBudget, NetworkPolicy};

/// Gives a boundary the routes out that a policy allows. Without one it has none.
///
/// It attaches as [the module's example](super) does, and claims [`Dimension::Network`].
/// [`conformance::net_driver`](crate::conformance::net_driver) checks an implementation.
#[async_trait]
pub trait NetDriver: Send + Sync + 'static {
    /// The policy as it stands. It is recorded, and a fork may only narrow it.
    ///
    /// If it can change later, it must stay within [`Context::get_network_ceiling`].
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
///
/// It attaches as [the module's example](super) does, claims [`Dimension::Model`], and refuses calls once there is a
/// [`Context::outcome`]. [`conformance::model_driver`](crate::conformance::model_driver) checks an implementation.
#[async_trait]
pub trait ModelDriver: Send + Sync + 'static {
    /// Its own limits, which become part of the Run's policy.
    ///
    /// `Some` is its promise to hold [`Context::model_budget`]. Without that, a Run that has a budget is refused.
    fn budget(&self) -> Option<ModelBudget> {
        None
    }

    /// Starts to serve a boundary, before its first command.
    ///
    /// A rewind stops the service and attaches to a new boundary, with the same context.
    async fn attach(&self, context: Context, network: Arc<dyn InnerNetwork>) -> Result<Attached, BoxError>;
}

/// Serves a boundary anything other than routes out and model calls, such as secrets or a tool server.
///
/// One that gives commands a way out, or weakens the boundary otherwise, says so with [`Attached::claim`].
/// [The module](super) has an example, and [`conformance::service_driver`](crate::conformance::service_driver)
/// checks an implementation.
#[async_trait]
pub trait ServiceDriver: Send + Sync + 'static {
    /// Names it in errors and in the Evidence.
    fn name(&self) -> String;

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

/// What a driver gives back when it attaches: its running service, what that holds, and how commands find it.
#[must_use]
pub struct Attached {
    pub(crate) service: Box<dyn Service>,
    pub(crate) claims: Evidence,
    pub(crate) env: BTreeMap<String, String>,
}

impl fmt::Debug for Attached {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attached").field("claims", &self.claims).finish_non_exhaustive()
    }
}

impl Attached {
    /// A service that claims nothing and sets no variables.
    pub fn new(service: impl Service + 'static) -> Self {
        Self { service: Box::new(service), claims: Evidence::default(), env: BTreeMap::new() }
    }

    /// Says what the driver installed for a dimension. The Run's Evidence is never stronger than this, and weaker if
    /// the boundary leaves a way round the driver.
    ///
    /// A network driver must claim [`Dimension::Network`], and a model driver [`Dimension::Model`]. Any other claim
    /// joins one that the Run has already, and can only weaken it. Admission refuses it if the Run has none.
    pub fn claim(mut self, dimension: Dimension, claim: Claim) -> Self {
        self.claims.add(dimension, claim);
        self
    }

    /// Sets a variable for every command. The host's own settings override it.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// The claim on a dimension.
    pub fn get_claim(&self, dimension: Dimension) -> Option<&Claim> {
        self.claims.get(dimension)
    }

    /// The value of a variable.
    pub fn get_env(&self, name: &str) -> Option<&str> {
        self.env.get(name).map(String::as_str)
    }

    /// Every variable's name and value.
    pub fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        self.env.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// The running service, for whoever attached the driver without a Run to flush and to stop.
    pub fn service(&self) -> &dyn Service {
        &*self.service
    }
}
