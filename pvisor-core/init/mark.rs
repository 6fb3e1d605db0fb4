//! What the preloaded library and the seccomp filter agree on. Both compile this file.

/// As the unused sixth argument of `renameat2`, it lets the call through without a look by the host.
pub(crate) const UNASKED_RENAME: u32 = 0x7076_6973;
