//! The formats, tested through the public API.

mod actf;
mod adapters;
mod atif;
mod claude_code;
mod codex;
mod conformance;
mod counts;
mod gemini_cli;
mod harness;
mod input;
mod limits;
mod links;
mod logs;
mod openai;
mod opencode;
mod properties;
mod samples;
mod storyline;
mod unread;
mod writing;
