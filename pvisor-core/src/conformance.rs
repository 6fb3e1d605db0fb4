//! Checks that a driver or an executor keeps its contract.
