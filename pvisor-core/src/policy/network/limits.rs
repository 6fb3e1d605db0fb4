//! How much may cross the boundary.

use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};

/// Limits on all of an Attempt's connections together. Bytes count in both directions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct NetworkLimits {
    /// The bandwidth.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_per_second: Option<NonZeroU64>,
    /// The bytes after which every connection is closed or refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_bytes: Option<u64>,
    /// How many connections may be open at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub open_connections: Option<u64>,
}

impl NetworkLimits {
    pub(super) fn is_unset(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn is_within(&self, wider: &Self) -> bool {
        let all = |limits: &Self| {
            [limits.bytes_per_second.map(NonZeroU64::get), limits.total_bytes, limits.open_connections]
                .map(|limit| limit.unwrap_or(u64::MAX))
        };
        all(self).into_iter().zip(all(wider)).all(|(own, theirs)| own <= theirs)
    }
}
