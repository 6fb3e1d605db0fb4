//! Turns agent trajectories into Datasets that answer SQL.

pub mod format;
pub mod json;
pub mod model;
pub mod projection;
