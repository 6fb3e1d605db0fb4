//! Turns agent trajectories into Datasets that answer SQL.
