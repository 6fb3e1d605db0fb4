//! Keeps some of the Bundle's disk free while an Attempt runs, so that its stage can be finished after it has filled the disk.

use bundle::internal::folder::RESERVE;
use cap_std::fs::Dir;
use rustix::fs::{self, FallocateFlags};

/// The space comes back when this is dropped, or when the Bundle of a host that died is recovered.
#[derive(Debug)]
pub(super) struct Reserve(Dir);

impl Reserve {
    /// `None` if the filesystem cannot set space aside. The Attempt then goes without.
    pub(super) fn take(bundle: &Dir) -> Option<Self> {
        const TMPFS: u64 = 0x0102_1994;
        let reserve = Self(bundle.try_clone().ok()?);
        let file = bundle.create(RESERVE).ok()?;
        // On a disk this only notes an extent. In memory every page is taken.
        let most = if fs::fstatfs(&file).ok()?.f_type as u64 == TMPFS { 1 << 20 } else { 32 << 20 };
        let bytes = (crate::tree::free_bytes(&file) / 8).min(most);
        fs::fallocate(&file, FallocateFlags::empty(), 0, bytes).ok().map(|()| reserve)
    }
}

impl Drop for Reserve {
    fn drop(&mut self) {
        let _ = self.0.remove_file(RESERVE);
    }
}
