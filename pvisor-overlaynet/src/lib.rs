//! An enforced egress policy for pVisor that works for every client.
//!
//! A boundary has no route out. [`OverlayNet`] answers its name lookups with made-up addresses, holds
//! each TCP connection until the [`NetworkPolicy`] has decided it, and relays those that are allowed.
//! Clients need no proxy settings, and cannot get round the policy by ignoring them.
//!
//! ```
//! use pvisor_overlaynet::{NetworkPolicy, OverlayNet};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let policy = NetworkPolicy::deny_all().allow("*.example.com:443")?.forward(5432)?.max_total_bytes(1 << 30);
//! let network = OverlayNet::new(policy);
//! let control = network.control();
//! // Hand `network` to `Run::builder(dir).network(network)`. While the Attempt runs:
//! control.update(|policy| policy.deny("uploads.example.com")).await?;
//! assert!(!control.policy().decide(&"uploads.example.com".parse()?, 443).is_allowed());
//! # Ok(()) }
//! ```
//!
//! - [`OverlayNet`] is the driver, and [`Control`] changes its rules while it runs.
//! - [`Resolver`] and [`UpstreamProxy`] say how allowed names are reached.
//! - [`Suggestion`] is the smallest policy that would have served a finished Run.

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

pub use bundle::async_trait;
pub use pvisor_core::policy::{Host, NetworkDecision, NetworkLimits, NetworkPolicy, NetworkRule, NetworkRuleError};

pub use control::{Control, PolicyChanged};
pub use driver::{Interception, OverlayNet};
pub use error::Error;
pub use resolver::{Resolver, SystemResolver};
pub use suggestion::Suggestion;
pub use upstream::UpstreamProxy;

use bundle::internal::lock;
