//! Small host programs.
