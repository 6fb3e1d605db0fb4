//! The example programs, driven as a user would, and the rules that span the crates.

mod agents;
mod approvals;
mod browser;
mod evaluation;
mod ingest;
mod main_job;
mod pages;
mod programs;
mod recount;
mod replay;
mod reports;
mod rules;
mod stored;
mod terminal;
mod turns;
