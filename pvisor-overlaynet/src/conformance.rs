//! Checks for your own [`Resolver`].
//!
//! ```
//! use pvisor_overlaynet::{SystemResolver, conformance};
//!
//! # #[tokio::main] async fn main() {
//! conformance::resolver(&SystemResolver::new(), "localhost", [127, 0, 0, 1].into()).await;
//! # }
//! ```

use std::net::IpAddr;

use futures::{FutureExt, future::join_all};

use crate::{Lookup, Resolver};

/// Checks that `resolver` gives `address` for `name`: to many callers at once, and after a caller
/// has given up, as happens when a rule is revoked.
///
/// # Panics
/// If it does not.
pub async fn resolver(resolver: &dyn Resolver, name: &str, address: IpAddr) {
    let lookup = Lookup::new(name);
    drop(resolver.resolve(&lookup).now_or_never());
    for answer in join_all((0..16).map(|_| resolver.resolve(&lookup))).await {
        let addresses = answer.unwrap_or_else(|cause| panic!("resolving {name} failed: {cause}"));
        let found = addresses.iter().any(|answer| answer.to_canonical() == address.to_canonical());
        assert!(found, "{name} resolved to {addresses:?}, without {address}");
    }
}
