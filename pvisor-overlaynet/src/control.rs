//! Changing the rules while an Attempt runs.

use std::{
    collections::BTreeMap,
    fmt,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex, Weak},
};

use bundle::Record;
use serde::{Deserialize, Serialize};

use crate::{
    Error, NetworkPolicy, NetworkRuleError, Result,
    entrance::Ports,
    lock,
    meter::Meter,
    session::{Exposure, Session},
};

/// What outlasts one boundary, since a rewind starts another.
pub(crate) struct Shared {
    policy: Mutex<Arc<NetworkPolicy>>,
    pub(crate) meter: Meter,
    /// Held while the driver attaches or the policy changes.
    pub(crate) attachment: tokio::sync::Mutex<Attachment>,
    /// The host's port that each exposure got.
    pub(crate) exposed: Mutex<BTreeMap<Exposure, u16>>,
    pub(crate) proxy: Mutex<Option<SocketAddr>>,
}

/// The Attempt that the driver serves, or last served.
#[derive(Default)]
pub(crate) struct Attachment {
    session: Weak<Session>,
    /// Kept here, so that it also holds between the two boundaries of a rewind.
    ceiling: Option<NetworkPolicy>,
    /// The policy has changed while there was no journal to tell.
    unrecorded: bool,
}

impl Attachment {
    pub(crate) fn live(&self) -> Option<Arc<Session>> {
        self.session.upgrade().filter(|session| session.is_live())
    }

    /// Takes on a session that is ready to serve `policy`.
    pub(crate) fn begin(&mut self, session: &Arc<Session>, policy: &NetworkPolicy) -> Result<()> {
        let context = session.ledger.context();
        if self.unrecorded {
            context.recorder().record(&PolicyChanged { policy: policy.clone() })?;
        }
        context.set_network(policy.clone());
        *self = Self {
            session: Arc::downgrade(session),
            ceiling: context.get_network_ceiling().cloned(),
            unrecorded: false,
        };
        Ok(())
    }
}

pub(crate) fn check_ceiling(policy: &NetworkPolicy, ceiling: Option<&NetworkPolicy>) -> Result<()> {
    match ceiling {
        Some(ceiling) if !policy.is_within(ceiling) => Err(Error::Widens { ceiling: ceiling.clone().into() }),
        _ => Ok(()),
    }
}

impl Shared {
    pub(crate) fn new(policy: NetworkPolicy) -> Self {
        let (meter, (attachment, exposed, proxy)) = (Meter::new(policy.get_limits()), Default::default());
        Self { policy: Arc::new(policy).into(), meter, attachment, exposed, proxy }
    }

    pub(crate) fn policy(&self) -> Arc<NetworkPolicy> {
        Arc::clone(&lock(&self.policy))
    }

    fn set(&self, policy: NetworkPolicy) {
        self.meter.set(policy.get_limits());
        *lock(&self.policy) = Arc::new(policy);
    }
}

/// The journal's record of a change to an Attempt's network policy. Read them with
/// [`Bundle::records`](bundle::Bundle::records).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PolicyChanged {
    /// The whole policy from then on.
    pub policy: NetworkPolicy,
}

impl Record for PolicyChanged {
    const KIND: &'static str = "network.policy_changed";
}

/// The host's handle on an [`OverlayNet`](crate::OverlayNet) that a Run has taken. Clones share it.
///
/// A Run that states a network in its [`Policy`](pvisor_core::policy::Policy), or inherits one as a fork, a retry or
/// a delegate does, has that network as its ceiling. One that requires enforced model calls stays closed. Any other Run
/// has no ceiling. To start closed and open later, as a replay does, state the open policy. `narrow` keeps the rest of
/// the policy that a replay has from its original:
///
/// ```
/// use pvisor_core::{Outcome, Run};
/// use pvisor_overlaynet::{Error, NetworkPolicy, OverlayNet};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// # let bundle_dir = folder.path().join("bundle");
/// let open = NetworkPolicy::deny_all().allow("crates.io:443")?;
/// let network = OverlayNet::new(NetworkPolicy::deny_all());
/// let control = network.control();
/// let run = Run::builder(bundle_dir).narrow(|policy| policy.network(open.clone()));
/// let attempt = run.network(network).start().await?;
///
/// control.update(|_| Ok(open)).await?;
/// let wider = control.update(|policy| policy.allow("pypi.org:443")).await;
/// assert!(matches!(wider, Err(Error::Widens { .. })));
/// attempt.finish(Outcome::Succeeded).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Control(pub(crate) Arc<Shared>);

impl fmt::Debug for Control {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Control").field(&self.0.policy()).finish()
    }
}

impl Control {
    /// The policy as it stands.
    pub fn policy(&self) -> NetworkPolicy {
        NetworkPolicy::clone(&self.0.policy())
    }

    /// Replaces the policy by what `change` makes of it, and records that in the journal.
    /// Connections that it no longer allows are reset. After an error the policy is as it was.
    ///
    /// # Errors
    /// [`Error::Rule`] if `change` fails, [`Error::Widens`] if the result passes the Run's ceiling, [`Error::Expose`]
    /// or [`Error::Listen`] if a port cannot be opened, [`Error::Ended`] if the Attempt has ended and is yet to be
    /// finished, and [`Error::Bundle`] if the journal cannot be written.
    pub async fn update(
        &self,
        change: impl FnOnce(NetworkPolicy) -> Result<NetworkPolicy, NetworkRuleError>,
    ) -> Result<()> {
        let mut attachment = self.0.attachment.lock().await;
        let changed = PolicyChanged { policy: change(self.policy())? };
        check_ceiling(&changed.policy, attachment.ceiling.as_ref())?;
        let Some(session) = attachment.live() else {
            attachment.unrecorded = true;
            self.0.set(changed.policy);
            return Ok(());
        };
        if session.ledger.context().outcome().is_some() {
            return Err(Error::Ended);
        }
        let ports = Ports::open(&session, &changed.policy).await?;
        session.ledger.context().recorder().record(&changed)?;
        session.ledger.context().set_network(changed.policy.clone());
        self.0.set(changed.policy);
        session.enforce();
        ports.serve(&session).await;
        Ok(())
    }

    /// Where the host reaches a port that the policy exposes, once the Attempt has started.
    pub fn exposed(&self, inside_port: u16) -> Option<SocketAddr> {
        let exposed = lock(&self.0.exposed);
        let (_, host_port) = exposed.iter().find(|(port, _)| port.inside == inside_port)?;
        Some((Ipv4Addr::LOCALHOST, *host_port).into())
    }

    /// Where commands reach the HTTP proxy, once the Attempt has started and if the driver offers one. On
    /// [`HostLoopback`](pvisor_core::driver::HostLoopback) the host reaches it there too.
    pub fn proxy_address(&self) -> Option<SocketAddr> {
        *lock(&self.0.proxy)
    }
}
