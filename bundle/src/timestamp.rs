//! Instants, in a type of our own so that no date library is part of the API.

use std::{
    fmt,
    ops::{Add, Sub},
    str::FromStr,
    time::{Duration, SystemTime},
};

use chrono::{DateTime, SecondsFormat, TimeDelta, Utc};
use serde::{Deserialize, Deserializer, Serialize};

use crate::Error;

/// An instant in UTC, to the nanosecond. As text it is RFC 3339.
///
/// As in Unix time, a leap second is the first second of the next minute.
///
/// Every date library converts from and to [`SystemTime`], and so does this. Arithmetic and conversions
/// stop at the ends of the range, which lie some 260,000 years away.
///
/// ```
/// use std::time::Duration;
///
/// let start: bundle::Timestamp = "2026-01-31T16:00:00+01:00".parse()?;
/// let end = start + Duration::from_millis(1500);
/// assert_eq!(end.to_string(), "2026-01-31T15:00:01.500Z");
/// assert_eq!(end.duration_since(start), Some(Duration::from_millis(1500)));
/// # Ok::<(), bundle::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(transparent)]
pub struct Timestamp(DateTime<Utc>);

impl Timestamp {
    /// The start of 1970.
    pub const UNIX_EPOCH: Self = Self(DateTime::UNIX_EPOCH);

    /// The system clock's time, cut to the microsecond, which is what journals and tables keep.
    pub fn now() -> Self {
        let now = Self::from(SystemTime::now());
        Self::from_unix_micros(now.unix_micros()).unwrap_or(now)
    }

    /// The instant `seconds` and `nanos` after the epoch, if that is in range.
    pub fn from_unix(seconds: i64, nanos: u32) -> Option<Self> {
        const SECOND: u32 = 1_000_000_000;
        DateTime::from_timestamp(seconds.checked_add((nanos / SECOND).into())?, nanos % SECOND).map(Self)
    }

    fn without_leap(time: DateTime<Utc>) -> Self {
        Self::from_unix(time.timestamp(), time.timestamp_subsec_nanos()).unwrap_or(Self(DateTime::<Utc>::MAX_UTC))
    }

    /// The instant that a table's time column holds, if that is in range.
    pub fn from_unix_micros(micros: i64) -> Option<Self> {
        DateTime::from_timestamp_micros(micros).map(Self)
    }

    /// Whole seconds since the epoch, rounded down, and the nanoseconds past them.
    pub fn unix(self) -> (i64, u32) {
        (self.0.timestamp(), self.0.timestamp_subsec_nanos())
    }

    /// Microseconds since the epoch, rounded down.
    pub fn unix_micros(self) -> i64 {
        self.0.timestamp_micros()
    }

    /// The time that has passed since `earlier`, or `None` if that is later.
    pub fn duration_since(self, earlier: Self) -> Option<Duration> {
        (self.0 - earlier.0).to_std().ok()
    }

    /// The text in a journal line, which always has six decimals.
    pub(crate) fn to_journal_text(self) -> String {
        self.0.to_rfc3339_opts(SecondsFormat::Micros, true)
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        let sum = TimeDelta::from_std(span).ok().and_then(|span| self.0.checked_add_signed(span));
        Self(sum.unwrap_or(DateTime::<Utc>::MAX_UTC))
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;

    fn sub(self, span: Duration) -> Self {
        let difference = TimeDelta::from_std(span).ok().and_then(|span| self.0.checked_sub_signed(span));
        Self(difference.unwrap_or(DateTime::<Utc>::MIN_UTC))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        match time.duration_since(SystemTime::UNIX_EPOCH) {
            Ok(after) => Self::UNIX_EPOCH + after,
            Err(before) => Self::UNIX_EPOCH - before.duration(),
        }
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        time.0.into()
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.to_rfc3339_opts(SecondsFormat::AutoSi, true))
    }
}

impl fmt::Debug for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Timestamp {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let expected = "a time with its offset, such as 2026-01-31T15:04:05Z";
        text.parse().map(Self::without_leap).map_err(|_| Error::Unparsable { expected, text: text.to_owned() })
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        DateTime::deserialize(deserializer).map(Self::without_leap)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arithmetic_stops_at_the_ends_of_the_range_and_they_can_be_stored() {
        for end in [Timestamp::now() + Duration::MAX, Timestamp::now() - Duration::MAX] {
            assert!(end + Duration::MAX >= end && end - Duration::MAX <= end);
            assert_eq!(serde_json::from_str::<Timestamp>(&serde_json::to_string(&end).unwrap()).unwrap(), end);
            assert_eq!(end.to_string().parse::<Timestamp>().unwrap(), end);
        }
        assert_eq!(Timestamp::from_unix(i64::MAX, 0), None);
    }

    #[test]
    fn a_time_before_the_epoch_survives_system_time() {
        let time: Timestamp = "1969-12-31T23:59:58.250Z".parse().unwrap();
        assert_eq!(time.unix(), (-2, 250_000_000));
        assert_eq!(Timestamp::from(SystemTime::from(time)), time);
        assert_eq!(time.duration_since(Timestamp::UNIX_EPOCH), None);
    }

    #[test]
    fn a_leap_second_is_the_next_minutes_first() {
        let (leap, next) = ("2016-12-31T23:59:60.500Z", "2017-01-01T00:00:00.500Z");
        assert_eq!(leap.parse::<Timestamp>().unwrap().to_string(), next);
        assert_eq!(serde_json::from_value::<Timestamp>(leap.into()).unwrap().to_string(), next);
    }

    #[test]
    fn a_time_without_an_offset_is_refused() {
        assert!("2026-01-31T15:04:05".parse::<Timestamp>().unwrap_err().to_string().contains("with its offset"));
    }
}
