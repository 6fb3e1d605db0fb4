//! Keeping a Dataset small, fast and whole.

mod compact;
mod erase;
mod garbage;
mod repair;
mod salvage;
mod succession;
mod verify;

pub use compact::Compaction;
pub(crate) use erase::Graveyard;
pub use erase::{Erasure, Tombstone};
pub use garbage::{GarbageCollection, SnapshotRetention};
pub use repair::Repair;
pub use salvage::Lost;
