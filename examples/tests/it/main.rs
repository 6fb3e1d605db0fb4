//! The example programs, driven as a user would, and the rules that span the crates.

mod agents;
mod approvals;
mod browser;
mod main_job;
mod programs;
mod replay;
mod rules;
