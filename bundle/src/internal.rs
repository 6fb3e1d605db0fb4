//! What the crates of this workspace share with each other. It is not API: any release may change it,
//! which is why those crates ask for each other's exact version.

pub mod folder;
pub mod quotation;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks data that no panic can leave half changed, so that a poisoned lock is still good.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
