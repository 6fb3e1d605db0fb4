//! Changing the rules while an Attempt runs.

use std::{
    collections::BTreeMap,
    fmt,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex, Weak},
};

use bundle::Record;
use serde::{Deserialize, Serialize};

use crate::{Error, NetworkPolicy, NetworkRuleError, entrance::Ports, lock, meter::Meter, session::Session};

/// What outlasts one boundary, since a rewind starts another.
pub(crate) struct Shared {
    policy: Mutex<Arc<NetworkPolicy>>,
    pub(crate) meter: Meter,
    /// Held while the driver attaches or the policy changes.
    pub(crate) session: tokio::sync::Mutex<Weak<Session>>,
    /// The host's port that each exposure got.
    pub(crate) exposed: Mutex<BTreeMap<(u16, u16), u16>>,
}

impl Shared {
    pub(crate) fn new(policy: NetworkPolicy) -> Self {
        let meter = Meter::new(policy.limits());
        Self { policy: Arc::new(policy).into(), meter, session: Default::default(), exposed: Mutex::default() }
    }

    pub(crate) fn policy(&self) -> Arc<NetworkPolicy> {
        Arc::clone(&lock(&self.policy))
    }

    fn set(&self, policy: NetworkPolicy) {
        self.meter.set(policy.limits());
        *lock(&self.policy) = Arc::new(policy);
    }
}

/// The journal's record of a change to a live Attempt's network policy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PolicyChanged {
    /// The whole policy from then on.
    pub policy: NetworkPolicy,
}

impl Record for PolicyChanged {
    const KIND: &'static str = "network_policy_changed";
}

/// The host's handle on an [`OverlayNet`](crate::OverlayNet) that a Run has taken. Clones share it.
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
    pub async fn update(
        &self,
        change: impl FnOnce(NetworkPolicy) -> Result<NetworkPolicy, NetworkRuleError>,
    ) -> Result<(), Error> {
        let attached = self.0.session.lock().await;
        let changed = PolicyChanged { policy: change(self.policy())? };
        let Some(session) = attached.upgrade().filter(|session| session.is_live()) else {
            self.0.set(changed.policy);
            return Ok(());
        };
        let ports = Ports::open(&session, &changed.policy).await?;
        session.ledger.context().recorder().record(&changed)?;
        self.0.set(changed.policy);
        session.enforce();
        ports.serve(&session).await;
        Ok(())
    }

    /// Where the host reaches a port that the policy exposes, once the Attempt has started.
    pub fn exposed(&self, inside_port: u16) -> Option<SocketAddr> {
        let exposed = lock(&self.0.exposed);
        let (_, host_port) = exposed.iter().find(|((inside, _), _)| *inside == inside_port)?;
        Some((Ipv4Addr::LOCALHOST, *host_port).into())
    }
}
