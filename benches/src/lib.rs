//! Each driver alone, and beside its peers.
