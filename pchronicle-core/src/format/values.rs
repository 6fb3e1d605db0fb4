//! Typed values from a record, with a diagnostic for each that is spelt oddly.

use super::{Output, time};
use crate::json::{Kind, Node};
use crate::model::Timestamp;

impl Output<'_> {
    /// Reads a time in any usual spelling. One that cannot be read, or is ambiguous, is reported.
    pub fn time(&mut self, node: Node<'_>) -> Option<Timestamp> {
        if node.is_blank() {
            return None;
        }
        match node.scalar().ok_or(time::UNKNOWN).and_then(time::parse) {
            Ok(time) => {
                if (1..100_000_000).contains(&time.unix().0) && node.as_f64().is_some() {
                    self.warn(node, format_args!("read {node} as Unix seconds, which gives {time}"));
                }
                Some(time)
            }
            Err(cause) => self.unreadable(node, cause),
        }
    }

    /// Reads a whole number that is not negative. Anything else that is not blank is reported.
    #[inline]
    pub fn count(&mut self, node: Node<'_>) -> Option<u64> {
        let count = node.as_i64().and_then(|count| u64::try_from(count).ok());
        self.coerced(node, Kind::Number, count, "is not a plain whole number of at least 0")
    }

    /// Reads a number. Anything else that is not blank is reported.
    #[inline]
    pub fn number(&mut self, node: Node<'_>) -> Option<f64> {
        self.coerced(node, Kind::Number, node.as_f64(), "is not a plain number")
    }

    /// Reads a boolean. Anything else that is not blank is reported.
    #[inline]
    pub fn flag(&mut self, node: Node<'_>) -> Option<bool> {
        self.coerced(node, Kind::Bool, node.as_bool(), "is neither true nor false")
    }

    /// Reads a name or an id; blank means absent. A value that is not a string gives its JSON text.
    #[inline]
    pub fn text(&mut self, node: Node<'_>) -> Option<String> {
        match node.as_str() {
            Some(text) => (!text.is_empty()).then(|| text.to_owned()),
            None if node.is_blank() => None,
            None => self.coerced(node, Kind::String, Some(node.to_json().to_string()), ""),
        }
    }

    #[inline]
    fn coerced<T>(&mut self, node: Node<'_>, kind: Kind, value: Option<T>, otherwise: &str) -> Option<T> {
        match value {
            Some(_) if node.kind() != kind => {
                let kind = match kind {
                    Kind::Bool => "boolean",
                    Kind::Number => "number",
                    _ => "string",
                };
                self.info(node, format_args!("read {node} as a {kind}"));
                value
            }
            None if !node.is_blank() => self.unreadable(node, otherwise),
            _ => value,
        }
    }

    #[cold]
    fn unreadable<T>(&mut self, node: Node<'_>, cause: &str) -> Option<T> {
        self.warn(node, format_args!("{node} {cause}; read as unknown"));
        None
    }
}
