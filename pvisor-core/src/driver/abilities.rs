//! What an executor declares that it can do.

use std::{collections::BTreeSet, fmt};

/// One thing that an executor can do.
///
/// Whatever a later release adds to a [`Plan`](crate::executor::Plan), a [`Launch`](crate::executor::Launch) or
/// [`Limits`](crate::policy::Limits) for an executor to carry out gets a variant here. An executor that was written
/// before it does not declare it, so a Run that needs it is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Ability {
    /// It can mount a [`Backing::Overlay`](super::Backing::Overlay).
    Overlay,
    /// A staged root appears at its real path. Otherwise commands work in the backing folder.
    RealPaths,
    /// The boundary has a network of its own, with no route out. Otherwise it shares the host's.
    PrivateNetwork,
    /// The boundary brings its own system folders, as from an image, so its plan leaves out the host's.
    OwnSystem,
    /// It shows paths of the host: `Read` and `Toolchain` in [`Access`](crate::executor::Access).
    ShowPaths,
    /// It lets commands change paths of the host: `WriteThrough` in [`Access`](crate::executor::Access).
    WriteThrough,
    /// It guards paths within what it shows: `ReadOnly`, `KeyStore` and `Hidden` in [`Access`](crate::executor::Access).
    GuardPaths,
    /// It holds [`Limits::memory`](crate::policy::Limits::memory).
    MemoryLimit,
    /// It holds [`Limits::processes`](crate::policy::Limits::processes).
    ProcessLimit,
    /// It holds [`Limits::cpu_time`](crate::policy::Limits::cpu_time).
    CpuTimeLimit,
    /// It holds [`Limits::cpus`](crate::policy::Limits::cpus).
    CpuShare,
}

impl fmt::Display for Ability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Overlay => "a kernel overlay",
            Self::RealPaths => "the workspace's real path and a private /tmp",
            Self::PrivateNetwork => "a private network",
            Self::OwnSystem => "system folders of its own",
            Self::ShowPaths => "paths of the host shown",
            Self::WriteThrough => "paths of the host written through",
            Self::GuardPaths => "paths hidden or made read-only",
            Self::MemoryLimit => "a limit on memory",
            Self::ProcessLimit => "a limit on processes",
            Self::CpuTimeLimit => "a limit on processor time",
            Self::CpuShare => "a share of processors",
        })
    }
}

/// All that an executor declares. There is no constant for everything, since everything grows.
///
/// ```
/// use pvisor_core::driver::{Abilities, Ability};
///
/// let abilities = Abilities::new().with(Ability::OwnSystem).with(Ability::MemoryLimit);
/// assert!(abilities.has(Ability::MemoryLimit) && !abilities.has(Ability::Overlay));
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Abilities(BTreeSet<Ability>);

impl Abilities {
    /// None at all.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds one.
    pub fn with(mut self, ability: Ability) -> Self {
        self.0.insert(ability);
        self
    }

    /// Takes one away.
    pub fn without(mut self, ability: Ability) -> Self {
        self.0.remove(&ability);
        self
    }

    /// Whether it is among them.
    pub fn has(&self, ability: Ability) -> bool {
        self.0.contains(&ability)
    }

    /// Each of them.
    pub fn iter(&self) -> impl Iterator<Item = Ability> + '_ {
        self.0.iter().copied()
    }
}

impl FromIterator<Ability> for Abilities {
    fn from_iter<I: IntoIterator<Item = Ability>>(abilities: I) -> Self {
        Self(abilities.into_iter().collect())
    }
}
