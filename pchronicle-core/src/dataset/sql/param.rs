//! The values that a query's parameters take.

use bundle::{AttemptId, Digest, Relation, RunId, Timestamp};
use datafusion::common::ScalarValue;

use crate::dataset::id::{RevisionId, SnapshotId, SourceId};

/// A value for [`Query::bind`](crate::Query::bind).
///
/// Text, numbers, booleans, times and ids convert into one, and so do references to them and
/// `Option`s of them, where `None` is null. For any other type, pass DataFusion's [`ScalarValue`].
#[derive(Clone, Debug, PartialEq)]
pub struct Param(pub(super) ScalarValue);

macro_rules! convert {
    ($($kind:ty),* => |$value:ident| $scalar:expr) => {
        $(impl From<$kind> for Param {
            fn from($value: $kind) -> Self {
                Self($scalar)
            }
        })*
    };
}

convert!(ScalarValue => |value| value);
convert!(&str, String, bool, i64, f64 => |value| value.into());
convert!(i8, i16, i32, u8, u16, u32 => |value| i64::from(value).into());
convert!(f32 => |value| f64::from(value).into());
// The tables' integers are signed, and a comparison with an unsigned one would cast every row.
convert!(u64 => |value| i64::try_from(value).map_or(value.into(), ScalarValue::from));
convert!(usize => |value| Self::from(value as u64).0);
convert!(Timestamp => |time| ScalarValue::TimestampMicrosecond(Some(time.unix_micros()), Some("UTC".into())));
convert!(RunId, AttemptId, SourceId, SnapshotId, RevisionId, Digest, Relation => |id| id.to_string().into());

impl<T: Into<Self>> From<Option<T>> for Param {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self(ScalarValue::Null), Into::into)
    }
}

impl<T: Clone + Into<Self>> From<&T> for Param {
    fn from(value: &T) -> Self {
        value.clone().into()
    }
}
