//! JSON as trajectory files hold it.
//!
//! A [`Node`] is a borrowed view of a parsed record, which answers any question without failing.
//! [`Json`] and [`Fields`] own free-form data as text, so numbers keep their spelling.
//!
//! The parser is our own because a round trip needs what `serde_json` gives up: number spellings
//! (its `arbitrary_precision` would change every host's build), records with `NaN` or half a
//! surrogate pair, and resuming in mid-record when more input arrives.
//!
//! ```
//! use pchronicle_core::json::{Fields, Json};
//!
//! let record = Json::parse(r#"{"role": "user", "cost": 1.50, "tags": ["a"]}"#)?;
//! let tree = record.tree();
//! let mut extra = Fields::new();
//! let [role, text] = tree.root().split(["role", "text"], |key, other| extra.keep_node(key, other));
//! assert_eq!(role.as_str(), Some("user"));
//! assert!(text.get("anything").is_null());
//!
//! extra.set("seen", true);
//! assert_eq!(extra.to_json().as_json_text(), r#"{"cost":1.50,"tags":["a"],"seen":true}"#);
//! assert_eq!(extra.get("tags").unwrap_or_default().deserialize_as::<Vec<String>>()?, ["a"]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod fields;
mod node;
mod owned;
mod parse;
mod string;
mod tree;

pub use fields::Fields;
pub(crate) use node::path_step;
pub use node::{Kind, Node};
pub use owned::Json;
pub use parse::SyntaxError;
pub(crate) use parse::{Bounds, Parser, Progress};
pub use tree::Tree;
