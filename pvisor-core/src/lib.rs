//! Runs an agent inside a Linux boundary and leaves a Run Bundle.
