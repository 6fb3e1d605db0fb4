//! Strict shapes as tables. Writers use them too, to tell which free-form data may go in a typed place.

use pchronicle_core::format::{Output, Severity};
use pchronicle_core::json::{Kind, Node};

use crate::facts::is_integer;

pub(crate) enum Type {
    Any,
    Text,
    NonBlank,
    OneOf(&'static [&'static str]),
    Flag,
    Number,
    Integer,
    AtLeast(i64),
    Array(&'static Type),
    /// An object that may have further keys.
    Open(&'static [Field]),
    /// An object that may have no other key.
    Closed(&'static [Field]),
    /// A string, or else an array of these.
    TextOr(&'static Type),
    /// A test, and what it expects.
    Test(fn(Node<'_>) -> bool, &'static str),
}

pub(crate) const OBJECT: Type = Type::Open(&[]);

#[derive(PartialEq)]
enum Need {
    Optional,
    /// The key must be there, but may be null.
    Present,
    Required,
}

pub(crate) struct Field(&'static str, Type, Need);

pub(crate) const fn required(key: &'static str, of: Type) -> Field {
    Field(key, of, Need::Required)
}

pub(crate) const fn present(key: &'static str, of: Type) -> Field {
    Field(key, of, Need::Present)
}

pub(crate) const fn optional(key: &'static str, of: Type) -> Field {
    Field(key, of, Need::Optional)
}

enum Fault<'a> {
    Missing(&'static str),
    UnknownKey(&'a str),
    Expected(&'a Type),
}

impl Type {
    /// Reports each way in which a value is not of this type.
    pub(crate) fn check(&self, node: Node<'_>, out: &mut Output<'_>) {
        self.walk(node, &mut |node, fault| match fault {
            Fault::Missing(key) => out.missing(Severity::Error, node, key, format_args!("`{key}` is required")),
            Fault::UnknownKey(key) => out.error(node, format_args!("the key `{key}` is not allowed here")),
            Fault::Expected(of) => out.error(node, format_args!("expected {}, found {node}", of.describe())),
        });
    }

    pub(crate) fn fits(&self, node: Node<'_>) -> bool {
        let mut fits = true;
        self.walk(node, &mut |_, _| fits = false);
        fits
    }

    fn walk(&self, node: Node<'_>, fault: &mut dyn FnMut(Node<'_>, Fault<'_>)) {
        let fits = match (self, node.kind()) {
            (Self::Any, _)
            | (Self::Text | Self::TextOr(_), Kind::String)
            | (Self::Flag, Kind::Bool)
            | (Self::Number, Kind::Number) => true,
            (Self::NonBlank, _) => crate::facts::is_text(node),
            (Self::OneOf(words), _) => node.as_str().is_some_and(|word| words.contains(&word)),
            (Self::Integer, _) => is_integer(node),
            (Self::AtLeast(least), _) => is_integer(node) && node.as_i64() >= Some(*least),
            (Self::Test(test, _), _) => test(node),
            (Self::Array(of) | Self::TextOr(of), Kind::Array) => {
                return node.items().for_each(|item| of.walk(item, fault));
            }
            (Self::Open(fields) | Self::Closed(fields), Kind::Object) => {
                for Field(key, of, need) in *fields {
                    let value = node.get(key);
                    if !value.is_null() {
                        of.walk(value, fault);
                    } else if *need == Need::Required || (*need == Need::Present && !value.exists()) {
                        fault(node, Fault::Missing(key));
                    }
                }
                for (key, value) in node.entries().filter(|_| matches!(self, Self::Closed(_))) {
                    if fields.iter().all(|field| field.0 != key) {
                        fault(value, Fault::UnknownKey(key));
                    }
                }
                true
            }
            _ => false,
        };
        if !fits {
            fault(node, Fault::Expected(self));
        }
    }

    fn describe(&self) -> String {
        match self {
            Self::Any => "any value".into(),
            Self::Text => "a string".into(),
            Self::NonBlank => "a string that is not blank".into(),
            Self::OneOf(words) => format!("one of {}", words.join(", ")),
            Self::Flag => "true or false".into(),
            Self::Number => "a number".into(),
            Self::Integer => "an integer".into(),
            Self::AtLeast(least) => format!("an integer of at least {least}"),
            Self::Array(_) => "an array".into(),
            Self::Open(_) | Self::Closed(_) => "an object".into(),
            Self::TextOr(_) => "a string or an array of parts".into(),
            Self::Test(_, what) => (*what).into(),
        }
    }
}

/// An ISO 8601 date or time, whose offset may be missing.
pub(crate) const ISO_TIME: Type = Type::Test(is_iso_time, "an ISO 8601 time");

fn is_iso_time(node: Node<'_>) -> bool {
    let Some(text) = node.as_str().map(|text| text.replacen(' ', "T", 1).replacen(',', ".", 1).replace('Z', "+00:00"))
    else {
        return false;
    };
    let clocks = ["%Y-%m-%dT%H:%M:%S%.f", "%Y-%m-%dT%H:%M", "%Y%m%dT%H%M%S%.f"];
    text.parse::<chrono::NaiveDate>().is_ok()
        || clocks.iter().any(|clock| {
            chrono::NaiveDateTime::parse_from_str(&text, clock).is_ok()
                || chrono::DateTime::parse_from_str(&text, &format!("{clock}%#z")).is_ok()
        })
}

/// An RFC 3339 string or Unix seconds, which must fit signed 64-bit nanoseconds.
pub(crate) const RFC_TIME: Type =
    Type::Test(is_rfc_time, "an RFC 3339 time, or Unix seconds with at most nine decimals");

fn is_rfc_time(node: Node<'_>) -> bool {
    match node.as_str() {
        Some(text) => chrono::DateTime::parse_from_rfc3339(text).is_ok_and(|time| time.timestamp_nanos_opt().is_some()),
        None => {
            let spelling = node.scalar().unwrap_or_default();
            let (mantissa, exponent) = spelling.split_once(['e', 'E']).unwrap_or((spelling, "0"));
            let decimals = mantissa.split_once('.').map_or(0, |(_, tail)| tail.trim_end_matches('0').len() as i64);
            exponent.parse::<i32>().is_ok_and(|exponent| decimals - i64::from(exponent) <= 9)
                && node.as_f64().is_some_and(|seconds| seconds.abs() < i64::MAX as f64 / 1e9)
        }
    }
}
