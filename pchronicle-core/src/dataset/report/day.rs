//! Days and time zones.

use std::fmt;
use std::str::FromStr;

use arrow::array::timezone::Tz;
use bundle::Timestamp;
use chrono::{DateTime, Days, NaiveDate, Utc};

use crate::dataset::error::{Error, Result};

/// A day of the calendar, written as `2026-01-31`.
///
/// ```
/// use pchronicle_core::report::Day;
///
/// let day = Day::at("2026-02-28T20:00:00Z".parse()?, "Asia/Tokyo")?;
/// assert_eq!(day, "2026-03-01".parse::<Day>()?);
/// assert_eq!(day.minus_days(1).to_string(), "2026-02-28");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Day(pub(super) NaiveDate);

impl Day {
    /// The day on which an instant falls in a zone, such as `UTC`, `Asia/Tokyo` or `+09:00`.
    pub fn at(time: Timestamp, time_zone: &str) -> Result<Self> {
        Ok(Self(in_zone(time, &zone(time_zone)?).date_naive()))
    }

    /// The present day in a zone, by the system's clock.
    pub fn today(time_zone: &str) -> Result<Self> {
        Self::at(Timestamp::now(), time_zone)
    }

    /// The day that many days earlier. It stops at the start of the calendar.
    #[must_use]
    pub fn minus_days(self, days: u32) -> Self {
        Self(self.0.checked_sub_days(Days::new(days.into())).unwrap_or(NaiveDate::MIN))
    }
}

impl FromStr for Day {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.parse().map(Self).map_err(|_| Error::invalid("day", format!("{text:?} is not a date such as 2026-01-31")))
    }
}

impl fmt::Display for Day {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.to_string())
    }
}

impl fmt::Debug for Day {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub(super) fn zone(name: &str) -> Result<Tz> {
    name.parse().map_err(|_| Error::invalid("time zone", format!("{name:?} is not like Asia/Tokyo or +09:00")))
}

/// An instant on a zone's calendar.
pub(super) fn in_zone(time: Timestamp, zone: &Tz) -> DateTime<Tz> {
    // At the very ends of time, adding the zone's offset would panic.
    const MARGIN: i64 = 2 * 86_400;
    let (first, last) = (DateTime::<Utc>::MIN_UTC.timestamp(), DateTime::<Utc>::MAX_UTC.timestamp());
    let (seconds, nanos) = time.unix();
    let seconds = seconds.clamp(first + MARGIN, last - MARGIN);
    DateTime::from_timestamp(seconds, nanos).unwrap_or_default().with_timezone(zone)
}
