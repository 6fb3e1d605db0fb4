//! The Linux executors. All of the crate's `unsafe` is here.

mod cgroup;
#[allow(unsafe_code)]
mod clone;
mod id_maps;
mod init;
mod keeper;
#[allow(unsafe_code)]
mod landlock;
mod landlocked;
#[path = "../init/mark.rs"]
mod mark;
#[allow(unsafe_code)]
mod memory;
mod meter;
mod mounts;
mod namespaces;
mod network;
mod pause;
mod privileges;
mod processes;
mod procfs;
#[path = "../init/protocol.rs"]
mod protocol;
#[allow(unsafe_code)]
mod renames;
mod root_files;
mod running;
mod script;
mod seccomp;
#[allow(unsafe_code)]
mod suspend;
mod terminal;

pub(crate) use cgroup::remove_abandoned as remove_abandoned_cgroups;
pub(crate) use landlock::abi as landlock_abi;
pub use landlocked::Landlocked;
pub use namespaces::Namespaces;
pub(crate) use running::remove_scratch;
pub(crate) use suspend::stop_host;
