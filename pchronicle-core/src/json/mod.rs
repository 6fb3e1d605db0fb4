//! JSON as trajectory files hold it.
//!
//! A [`Node`] is a borrowed view of a parsed record, which answers any question without failing.
//! [`Json`] and [`Fields`] own free-form data as text, so numbers keep their spelling.
//!
//! The parser is our own because a round trip needs what `serde_json` gives up: number spellings
//! (its `arbitrary_precision` would change every host's build), records with `NaN` or half a
//! surrogate pair, and resuming in mid-record when more input arrives.

mod node;
mod owned;
mod parse;
mod string;

pub(crate) use node::path_step;
pub use node::{Kind, Node, Tree};
pub use owned::{Fields, Json};
pub use parse::SyntaxError;
pub(crate) use parse::{Parser, Progress};
