//! [`Authority`], the governor that keeps its state in a database, and the records that it keeps.
//!
//! It needs the feature `governance`, and for Postgres the feature `postgres`.
//!
//! ```
//! use pvisor_core::{governance::{Action, ActionKind, authority::Authority}, policy::{ActionRule, Policy}};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! let authority = Authority::open(folder.path().join("governance.db")).await?;
//! authority.set_policy(&Policy::new().rule(ActionRule::ask(ActionKind::Tool, "deploy").other_approver()))?;
//!
//! let gate = authority.gate();
//! let deploy = tokio::spawn(async move { gate.check(Action::tool("deploy", serde_json::json!({}))).await });
//! let request = loop {
//!     if let Some(request) = authority.pending_approvals().await?.pop() {
//!         break request;
//!     }
//! };
//! authority.actor("on-call")?.approve(&request.id, "").await?;
//! deploy.await??;
//! assert!(authority.verify(None).await?.is_intact());
//! # Ok(()) }
//! ```

mod approvals;
mod audit;
mod decisions;
mod entry;
mod performing;
mod receipts;
mod runs;
mod tokens;
mod trips;
mod usage;

use std::{
    collections::HashMap,
    fmt,
    io::Read,
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use bundle::{BoxError, Digest, Timestamp};

pub use approvals::{Approval, ApprovalState};
pub use audit::{AuditFault, AuditHead, AuditVerification};
pub use entry::{AuditEntry, AuditEvent};
pub use receipts::{Completion, Receipt, ReceiptState};
pub use runs::LiveRun;
pub use tokens::{Holder, TokenRole};

use super::{
    ActionRequest, Decision, Gate, GovernanceError, Governor, Pulse, Result, Trip, lock,
    store::{Location, Store, Transaction},
};
use crate::policy::{Policy, Rulebook};

/// A [`Governor`] with durable approvals, a breaker, receipts, tokens and an audit chain.
///
/// A handle acts as one actor of one tenant, at first `host` of `default`. Clones and the handles that
/// [`tenant`](Self::tenant) and [`actor`](Self::actor) give share the connections and the policies. Any
/// number of processes can open one database. Whoever holds a handle is trusted: roles belong to tokens.
///
/// Each method that uses the database can fail with [`Storage`](GovernanceError::Storage) or
/// [`Damaged`](GovernanceError::Damaged), and refuses a name or a text that is too long as
/// [`Invalid`](GovernanceError::Invalid).
#[derive(Clone)]
pub struct Authority {
    shared: Arc<Shared>,
    tenant: Arc<str>,
    actor: Arc<str>,
    lease: Duration,
    token_lifetime: Option<Duration>,
}

struct Shared {
    store: Store,
    policies: Mutex<Policies>,
}

struct Policies {
    common: Arc<Rulebook>,
    tenants: HashMap<Arc<str>, Arc<Rulebook>>,
}

impl fmt::Debug for Authority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Authority").field("tenant", &self.tenant).field("actor", &self.actor).finish_non_exhaustive()
    }
}

impl Authority {
    /// Opens or creates a SQLite file, which the processes of one machine can share. Keep it where no Run can see it.
    ///
    /// It begins with a policy that allows everything. Policies are the host's to give, and are not stored.
    /// A file from a later release is [`NewerVersion`](GovernanceError::NewerVersion).
    pub async fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::at(Location::sqlite(path.as_ref())?).await
    }

    /// Connects to Postgres, given `postgres://…` or `host=… user=…`. It needs the feature `postgres`, and is
    /// otherwise like [`open`](Self::open).
    ///
    /// A server on another machine must speak TLS, unless `sslmode=disable` says otherwise. Its certificate is
    /// checked against the PEM file in `sslrootcert`, or else against Mozilla's roots. A role that row-level security
    /// does not hold is refused with [`BypassesRowSecurity`](GovernanceError::BypassesRowSecurity).
    #[cfg(feature = "postgres")]
    pub async fn connect(connection_string: &str) -> Result<Self> {
        Self::at(Location::postgres(connection_string)?).await
    }

    async fn at(location: Location) -> Result<Self> {
        let policies = Policies { common: Arc::new(Rulebook::new(&Policy::new())?), tenants: HashMap::new() };
        let shared = Arc::new(Shared { store: Store::open(location).await?, policies: policies.into() });
        let (tenant, actor) = ("default".into(), "host".into());
        Ok(Self { shared, tenant, actor, lease: Duration::from_secs(30), token_lifetime: None })
    }

    /// A handle on another tenant, whose name has up to 64 letters, digits, `.`, `_` and `-`.
    pub fn tenant(&self, name: &str) -> Result<Self> {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        if !is_plain || !(1..=64).contains(&name.len()) {
            return Err(GovernanceError::invalid(
                "a tenant's name",
                "expected 1 to 64 letters, digits, `.`, `_` and `-`",
            ));
        }
        Ok(Self { tenant: name.into(), ..self.clone() })
    }

    /// A handle that requests, approves and trips under another name.
    pub fn actor(&self, name: &str) -> Result<Self> {
        Ok(Self { actor: check_label("an actor's name", name)?.into(), ..self.clone() })
    }

    /// Sets the rules and tripwires of every tenant that has none of its own, from now on.
    ///
    /// A policy's files, network and limits are held by a boundary, so they count only in a Run's own policy.
    pub fn set_policy(&self, policy: &Policy) -> Result<()> {
        let rulebook = Arc::new(Rulebook::new(policy)?);
        lock(&self.shared.policies).common = rulebook;
        Ok(())
    }

    /// Sets the rules and tripwires of this handle's tenant, in place of the common ones.
    pub fn set_tenant_policy(&self, policy: &Policy) -> Result<()> {
        let rulebook = Arc::new(Rulebook::new(policy)?);
        lock(&self.shared.policies).tenants.insert(Arc::clone(&self.tenant), rulebook);
        Ok(())
    }

    /// A gate for the host's own actions, outside any Run.
    pub fn gate(&self) -> Gate {
        Gate::default().governor(self.clone())
    }

    /// What [`Governor::decide`] does, with a typed error.
    pub async fn decide(&self, request: &ActionRequest) -> Result<Decision> {
        let case = decisions::Case::new(request, &self.rulebook())?;
        self.write(move |transaction, actor| case.decide(transaction, actor)).await
    }

    fn rulebook(&self) -> Arc<Rulebook> {
        let policies = lock(&self.shared.policies);
        Arc::clone(policies.tenants.get(&self.tenant).unwrap_or(&policies.common))
    }

    /// `work` is also given the actor.
    async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Transaction<'_>, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let actor = Arc::clone(&self.actor);
        self.shared.store.write(&self.tenant, move |transaction| work(transaction, &actor)).await
    }

    async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Transaction<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.shared.store.read(&self.tenant, work).await
    }
}

#[async_trait]
impl Governor for Authority {
    async fn decide(&self, request: &ActionRequest) -> Result<Decision, BoxError> {
        Ok(Self::decide(self, request).await?)
    }

    async fn pulse(&self, pulse: &Pulse) -> Result<Option<Trip>, BoxError> {
        Ok(Self::pulse(self, pulse).await?)
    }
}

/// Text that becomes a key in the database.
fn check_label<'a>(what: &'static str, text: &'a str) -> Result<&'a str> {
    if !(1..=256).contains(&text.len()) || text.contains(char::is_control) || text.trim() != text {
        return Err(GovernanceError::invalid(
            what,
            "expected 1 to 256 bytes, without control characters or space at the ends",
        ));
    }
    Ok(text)
}

/// A person's words, which go into the audit chain and into denials.
fn check_remark(what: &'static str, text: &str) -> Result<String> {
    if text.len() > 4096 {
        Err(GovernanceError::invalid(what, "it has more than 4096 bytes"))
    } else {
        Ok(text.to_owned())
    }
}

/// 64 hexadecimal digits that nobody can guess.
fn random() -> Result<String> {
    let mut bytes = [0; 32];
    let filled = std::fs::File::open("/dev/urandom").and_then(|mut source| source.read_exact(&mut bytes));
    filled.map_err(|cause| GovernanceError::Storage { cause: format!("reading /dev/urandom failed: {cause}") })?;
    Ok(Digest::from_bytes(bytes).to_string())
}

/// A span that leaves the present within the years that every reader of a time knows.
fn span(duration: Duration) -> Duration {
    duration.min(Duration::from_hours(24 * 36_500))
}

fn later(now: Timestamp, duration: Duration) -> Timestamp {
    now + span(duration)
}
