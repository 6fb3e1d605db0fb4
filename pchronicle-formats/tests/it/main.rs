//! The formats, tested through the public API.

mod actf;
mod adapters;
mod atif;
mod conformance;
mod harness;
mod input;
mod links;
mod logs;
mod openai;
mod properties;
mod samples;
mod storyline;
mod writing;
