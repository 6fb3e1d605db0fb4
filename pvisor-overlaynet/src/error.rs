//! What can go wrong.

use std::{io, net::SocketAddr};

use crate::{NetworkPolicy, NetworkRuleError};

/// The result of an operation of the driver.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why the driver could not start, change or stop.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A rule cannot be read.
    #[error(transparent)]
    Rule(#[from] NetworkRuleError),
    /// The policy would reach further than the Run may.
    #[error(
        "the network policy would reach further than the one that the Run states or inherits; \
         stay within that, or start a new Run that states a wider one with `Policy::network`"
    )]
    #[non_exhaustive]
    Widens {
        /// The widest policy that the Run may have.
        ceiling: Box<NetworkPolicy>,
    },
    /// The upstream proxy's URL cannot be used. The URL may hold a password, so it is not repeated.
    #[error("the upstream proxy's URL is not valid: {cause}")]
    #[non_exhaustive]
    ProxyUrl {
        /// What is wrong with it.
        cause: String,
    },
    /// [`Interception::Transparent`](crate::Interception::Transparent) was required, and cannot be had.
    #[error("transparent interception is not available ({cause}); `Interception::Auto` falls back to a proxy")]
    #[non_exhaustive]
    NoInterception {
        /// What the kernel or the executor lacks.
        cause: io::Error,
    },
    /// A socket inside the boundary could not be opened.
    #[error("listening on {address} inside the boundary failed: {cause}")]
    #[non_exhaustive]
    Listen {
        /// The address inside.
        address: SocketAddr,
        /// Why not.
        cause: io::Error,
    },
    /// The host's port for an exposed one could not be opened.
    #[error("exposing port {inside_port} at the host's {host_port} failed: {cause}; a host port of 0 picks a free one")]
    #[non_exhaustive]
    Expose {
        /// The port inside.
        inside_port: u16,
        /// The port on the host.
        host_port: u16,
        /// Why not.
        cause: io::Error,
    },
    /// The driver already serves a boundary.
    #[error("this OverlayNet already serves a boundary; make one for each Attempt")]
    InUse,
    /// The Attempt has ended by itself, so its network changes no more.
    #[error("the Attempt has ended, so its network policy cannot change")]
    Ended,
    /// The Bundle could not be written or read.
    #[error(transparent)]
    Bundle(#[from] bundle::Error),
}
