//! Checks for a format adapter.
