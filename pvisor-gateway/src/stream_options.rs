//! Remembers which models take the `stream_options` with which a Chat stream is asked for its usage.

use std::{collections::HashMap, sync::Mutex};

use crate::lock;

/// Clients choose the names, so they are not kept without end.
const MOST_MODELS: usize = 1024;

#[derive(Default)]
pub(crate) struct StreamOptions(Mutex<HashMap<String, bool>>);

impl StreamOptions {
    /// `None` until a call has shown it.
    pub(crate) fn are_taken_by(&self, model: &str) -> Option<bool> {
        lock(&self.0).get(model).copied()
    }

    pub(crate) fn note(&self, model: String, are_taken: bool) {
        let mut known = lock(&self.0);
        if known.len() < MOST_MODELS {
            known.insert(model, are_taken);
        }
    }
}
