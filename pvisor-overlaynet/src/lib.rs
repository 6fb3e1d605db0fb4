//! An enforced egress policy for pVisor that works for every client.
//!
//! A boundary has no route out. [`OverlayNet`] answers its name lookups with made-up addresses, holds
//! each TCP connection until the [`NetworkPolicy`] has decided it, and relays those that are allowed.
//! Clients need no proxy settings, and cannot get round the policy by ignoring them.
//!
//! ```
//! use pvisor_overlaynet::pvisor_core::{Outcome, Run};
//! use pvisor_overlaynet::{NetworkPolicy, OverlayNet};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let bundle_dir = folder.path().join("bundle");
//! let policy = NetworkPolicy::deny_all().allow("*.pkg.test:443")?.max_total_bytes(1 << 30);
//! let network = OverlayNet::new(policy);
//! let control = network.control();
//! let attempt = Run::builder(bundle_dir).network(network).start().await?;
//!
//! control.update(|policy| policy.deny("upload.pkg.test")).await?;
//! let output = attempt.command("bash").args(["-c", ": </dev/tcp/upload.pkg.test/443"]).output().await?;
//! assert!(!output.status.success());
//!
//! // Each connection and each denial is an Effect, here and in the Bundle.
//! let connection = output.status.effects().iter().find_map(|effect| effect.connection.as_ref()).unwrap();
//! assert_eq!((connection.host.as_str(), connection.allowed), ("upload.pkg.test", false));
//! assert_eq!(connection.rule, "deny upload.pkg.test");
//! attempt.finish(Outcome::Succeeded).await?;
//! # Ok(()) }
//! ```
//!
//! - [`OverlayNet`] is the driver. Its page shows how to [run and measure it alone](OverlayNet#without-a-run).
//! - [`NetworkRule`] has the syntax of rules, and [`Control`] changes them while the Attempt runs.
//! - [`Resolver`] and [`UpstreamProxy`] say how allowed names are reached.
//! - [`Suggestion`] is the smallest policy that would have served a finished Run.
//!
//! Only TCP is carried, and TLS is never opened.

pub mod conformance;
mod connection;
mod control;
mod dial;
mod driver;
mod entrance;
mod error;
mod inspect;
mod ledger;
mod meter;
mod names;
mod relay;
mod resolver;
mod seats;
mod session;
mod suggestion;
mod upstream;

pub use bundle::{self, async_trait};
pub use pvisor_core::{
    self,
    policy::{NetworkPolicy, NetworkRule, NetworkRuleError},
};

pub use control::{Control, PolicyChanged};
pub use driver::{Interception, OverlayNet};
pub use error::{Error, Result};
pub use resolver::{Lookup, Resolver, SystemResolver};
pub use suggestion::Suggestion;
pub use upstream::UpstreamProxy;

use bundle::internal::lock;
use pvisor_core::policy::{Host, NetworkDecision, NetworkLimits};
