//! The contracts between a Run and its drivers.
//!
//! | Trait | Given to a Run with | It |
//! |---|---|---|
//! | [`FsDriver`] | [`Run::filesystem`](crate::Run::filesystem) | stages folders of the host |
//! | [`NetDriver`] | [`Run::network`](crate::Run::network) | opens routes out |
//! | [`ModelDriver`] | [`Run::model`](crate::Run::model) | serves model calls |
//! | [`ServiceDriver`] | [`Run::service`](crate::Run::service), any number | serves anything else |
//!
//! A driver says what it needs as data, and the executor carries that out. A driver needs no Run to
//! be tested or measured: give it a [`Context`] over any [`Recorder`](bundle::Recorder), and
//! [`HostLoopback`] for a network. [`conformance`](crate::conformance) has a check for each trait.
//!
//! The last three traits attach in the same way. This driver greets whoever connects:
//!
//! ```
//! use std::sync::Arc;
//!
//! use pvisor_core::driver::{Attached, BoxError, Context, InnerNetwork, Service, ServiceDriver, async_trait};
//! use pvisor_core::{Outcome, Run};
//! use tokio::{io::AsyncWriteExt, sync::Mutex, task::JoinSet};
//!
//! struct Greeter;
//! struct Serving(Mutex<JoinSet<()>>);
//!
//! #[async_trait]
//! impl ServiceDriver for Greeter {
//!     fn name(&self) -> String {
//!         "greeter".to_owned()
//!     }
//!
//!     async fn attach(&self, _: Context, network: Arc<dyn InnerNetwork>) -> Result<Attached, BoxError> {
//!         let listener = network.listen("127.0.0.1:0".parse()?).await?;
//!         let (port, mut tasks) = (listener.local_addr()?.port(), JoinSet::new());
//!         tasks.spawn(async move {
//!             while let Ok((mut client, _)) = listener.accept().await {
//!                 let _ = client.write_all(b"hello").await;
//!             }
//!         });
//!         Ok(Attached::new(Serving(Mutex::new(tasks))).env("GREETER", port.to_string()))
//!     }
//! }
//!
//! #[async_trait]
//! impl Service for Serving {
//!     async fn stop(&self) -> Result<(), BoxError> {
//!         self.0.lock().await.shutdown().await;
//!         Ok(())
//!     }
//! }
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! let attempt = Run::builder(folder.path().join("bundle")).service(Greeter).start().await?;
//! let output = attempt.command("bash").args(["-c", "cat < /dev/tcp/127.0.0.1/$GREETER"]).output().await?;
//! assert_eq!(output.stdout, b"hello");
//! attempt.finish(Outcome::Succeeded).await?;
//! # Ok(()) }
//! ```

mod abilities;
mod activity;
mod attribution;
mod background;
mod context;
mod filesystem;
mod inner_network;
mod pointers;
mod service;
mod turns;

#[doc(no_inline)]
pub use bundle::{BoxError, async_trait};

pub use crate::{
    git_config::{GitPaths, git_paths, git_setting},
    view::Mask,
};
pub use abilities::{Abilities, Ability};
pub use activity::{Effects, Origin};
pub(crate) use activity::{Inbox, Presence};
pub use attribution::{Attribution, Attributions, Turn, TurnCall};
pub use background::ProcessActivity;
pub use context::Context;
#[doc(hidden)]
pub use filesystem::AtCheckpoint;
pub use filesystem::{Backing, CheckpointId, EnclosingRepository, FsDriver, StageRequest, StagedRoot, Staging, Survey};
pub use inner_network::{Handshake, HostLoopback, InnerNetwork, Intercepted, Interceptor};
pub use service::{Attached, ModelDriver, NetDriver, Service, ServiceDriver};
pub(crate) use turns::Checkpointer;
pub use turns::Turns;
