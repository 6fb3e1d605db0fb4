//! What can go wrong.

use std::{io, net::SocketAddr};

use crate::NetworkRuleError;

/// Why the driver could not start, change or stop.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A rule cannot be read.
    #[error(transparent)]
    Rule(#[from] NetworkRuleError),
    /// The upstream proxy's URL cannot be used. The URL may hold a password, so it is not repeated.
    #[error("the upstream proxy's URL is not valid: {0}")]
    ProxyUrl(String),
    /// [`Interception::Transparent`](crate::Interception::Transparent) was required, and cannot be had.
    #[error("transparent interception is not available ({0}); `Interception::Auto` falls back to a proxy")]
    NoInterception(#[source] io::Error),
    /// A socket inside the boundary could not be opened.
    #[error("listening on {address} inside the boundary failed: {source}")]
    #[non_exhaustive]
    Listen {
        /// The address inside.
        address: SocketAddr,
        /// The cause.
        source: io::Error,
    },
    /// The host's port for an exposed one could not be opened.
    #[error("exposing port {inside} at port {host} of the host failed: {source}; a host port of 0 picks a free one")]
    #[non_exhaustive]
    Expose {
        /// The port inside.
        inside: u16,
        /// The port on the host.
        host: u16,
        /// The cause.
        source: io::Error,
    },
    /// The driver already serves a boundary.
    #[error("this OverlayNet already serves a boundary; make one for each Attempt")]
    InUse,
    /// The Bundle could not be written or read.
    #[error(transparent)]
    Bundle(#[from] bundle::Error),
}
