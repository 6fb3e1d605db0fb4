//! Which connections may leave the boundary.

use serde::{Deserialize, Serialize};

/// Which connections may leave the boundary.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetworkPolicy {
    allow: Vec<String>,
}

impl NetworkPolicy {
    /// Nothing leaves.
    pub fn deny_all() -> Self {
        Self::default()
    }

    /// Whether nothing at all can leave.
    pub fn is_closed(&self) -> bool {
        self.allow.is_empty()
    }

    /// Whether all that this policy lets through, `wider` lets through too.
    pub fn is_within(&self, wider: &Self) -> bool {
        self.allow.iter().all(|rule| wider.allow.contains(rule))
    }
}
