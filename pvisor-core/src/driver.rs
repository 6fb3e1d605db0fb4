//! The contracts between a Run and its drivers.
//!
//! A driver says what it needs as data, and the executor carries that out. A driver needs no Run to
//! be tested or measured: give it a [`Context`] over any [`Recorder`](bundle::Recorder), and
//! [`HostLoopback`] for a network.

mod context;
mod filesystem;
mod inner_network;
mod service;

pub use bundle::{BoxError, async_trait};

pub use context::{Context, Effects, Origin};
pub(crate) use context::{Inbox, Presence};
pub use filesystem::{AtCheckpoint, Backing, CheckpointId, FsDriver, StageRequest, StagedRoot, Staging};
pub use inner_network::{Handshake, HostLoopback, InnerNetwork, Intercepted, Interceptor};
pub use service::{Attached, ModelDriver, NetDriver, Service};

/// What the executor can do for a driver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Abilities {
    /// It can mount a [`Backing::Overlay`].
    pub overlay: bool,
    /// A staged root appears at its real path. Otherwise commands work in the backing folder.
    pub real_paths: bool,
    /// The boundary has a network of its own, with no route out. Otherwise it shares the host's.
    pub private_network: bool,
}

impl Abilities {
    /// Everything. [`Default`] is nothing.
    pub const ALL: Self = Self { overlay: true, real_paths: true, private_network: true };
}
