//! Checks for your own [`Resolver`].

use std::net::IpAddr;

use futures::{FutureExt, future::join_all};

use crate::Resolver;

/// Checks that `resolver` gives `address` for `name`: to many callers at once, and after a caller
/// has given up, as happens when a rule is revoked.
///
/// # Panics
/// If it does not.
pub async fn resolver(resolver: &dyn Resolver, name: &str, address: IpAddr) {
    drop(resolver.resolve(name).now_or_never());
    for answer in join_all((0..16).map(|_| resolver.resolve(name))).await {
        let addresses = answer.unwrap_or_else(|cause| panic!("resolving {name} failed: {cause}"));
        let found = addresses.iter().any(|answer| answer.to_canonical() == address.to_canonical());
        assert!(found, "{name} resolved to {addresses:?}, without {address}");
    }
}
