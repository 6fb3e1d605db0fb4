//! One figure, as people and as programs read it.

use std::fmt;

use arrow::array::timezone::Tz;
use chrono::{DateTime, SecondsFormat};

use crate::dataset::markdown::visible;
use crate::json::Json;

#[derive(Clone, Debug)]
pub(super) struct Link {
    /// What a person reads, and what a program does.
    pub(super) text: String,
    pub(super) key: String,
    pub(super) address: Option<String>,
    /// A class of the style sheet.
    pub(super) tone: &'static str,
}

#[derive(Clone, Debug)]
pub(super) enum Cell {
    Missing,
    Text(String),
    Code(String),
    /// A word, and a class of the style sheet.
    Tag(&'static str, &'static str),
    Flag(bool),
    Count(u64),
    Number(f64),
    /// From 0 to 1.
    Share(f64),
    Dollars(f64),
    Millis(f64),
    Time(DateTime<Tz>),
    Links(Vec<Link>),
    /// For programs alone.
    Data(Json),
}

impl From<u64> for Cell {
    fn from(count: u64) -> Self {
        Self::Count(count)
    }
}

impl From<String> for Cell {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl<T: Into<Self>> From<Option<T>> for Cell {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Missing, Into::into)
    }
}

impl Cell {
    pub(super) fn is_missing(&self) -> bool {
        matches!(self, Self::Missing)
    }

    pub(super) fn number(&self) -> Option<f64> {
        match *self {
            Self::Count(count) => Some(count as f64),
            Self::Number(number) | Self::Share(number) | Self::Dollars(number) | Self::Millis(number) => Some(number),
            _ => None,
        }
    }

    /// The figure, not rounded.
    pub(super) fn json(&self) -> Json {
        match self {
            Self::Missing => Json::NULL,
            Self::Text(text) | Self::Code(text) => Json::of(text),
            Self::Data(json) => json.clone(),
            Self::Tag(word, _) => Json::of(word),
            Self::Flag(flag) => Json::of(flag),
            Self::Count(count) => Json::of(count),
            Self::Time(time) => Json::of(&time.to_rfc3339_opts(SecondsFormat::Secs, false)),
            Self::Links(links) => Json::of(&links.iter().map(|link| &link.key).collect::<Vec<_>>()),
            _ => Json::of(&self.number()),
        }
    }

    /// In few characters, for a headline or an axis.
    pub(super) fn brief(&self) -> String {
        let short = |number: f64| {
            let (unit, size) = [("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)]
                .into_iter()
                .find(|(_, size)| number >= *size * 0.9995 && (1e4..1e15).contains(&number))?;
            let digits = grouped(number / size, [99.95, 9.995].iter().filter(|limit| number / size < **limit).count());
            let is_whole = !digits.contains('.');
            Some(format!(
                "{}{unit}",
                if is_whole { &digits } else { digits.trim_end_matches('0').trim_end_matches('.') }
            ))
        };
        match *self {
            Self::Missing => Some("unknown".to_owned()),
            Self::Count(_) | Self::Number(_) => self.number().and_then(short),
            Self::Dollars(dollars) => short(dollars).map(|text| format!("${text}")),
            _ => None,
        }
        .unwrap_or_else(|| self.to_string())
    }
}

fn grouped(number: f64, decimals: usize) -> String {
    if !number.is_finite() || number.abs() >= 1e18 {
        return format!("{number:.2e}");
    }
    let mut text = format!("{number:.decimals$}");
    let (first, mut at) = (usize::from(text.starts_with('-')), text.find('.').unwrap_or(text.len()));
    while at > first + 3 {
        at -= 3;
        text.insert(at, ',');
    }
    text
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Missing => f.write_str("–"),
            Self::Text(ref text) | Self::Code(ref text) => f.write_str(&visible(text)),
            Self::Data(ref json) => json.fmt(f),
            Self::Tag(word, _) => f.write_str(word),
            Self::Flag(flag) => f.write_str(if flag { "yes" } else { "no" }),
            Self::Count(count) => f.write_str(&grouped(count as f64, 0)),
            Self::Number(number) => f.write_str(&grouped(number, 0)),
            // Rounding must not turn "nearly" into "all" or "none".
            Self::Share(share) if share > 0.9995 && share < 1.0 => f.write_str("99.9%"),
            Self::Share(share) if share > 0.0 && share < 0.0005 => f.write_str("<0.1%"),
            Self::Share(share) => write!(f, "{:.1}%", share * 100.0),
            Self::Dollars(dollars) if dollars < 0.0 => write!(f, "-{}", Self::Dollars(-dollars)),
            Self::Dollars(dollars) if dollars > 0.0 && dollars < 0.00005 => f.write_str("<$0.0001"),
            Self::Dollars(dollars) if dollars > 0.0 && dollars < 1.0 => write!(f, "${dollars:.4}"),
            Self::Dollars(dollars) => write!(f, "${}", grouped(dollars.abs(), 2)),
            Self::Millis(millis) if millis > 0.0 && millis < 1.0 => f.write_str("<1 ms"),
            Self::Millis(millis) if millis < 999.5 => write!(f, "{millis:.0} ms"),
            Self::Millis(millis) if millis < 120e3 => write!(f, "{:.1} s", millis / 1e3),
            Self::Millis(millis) if millis < 7200e3 => write!(f, "{:.1} min", millis / 60e3),
            Self::Millis(millis) => write!(f, "{} h", grouped(millis / 3600e3, 1)),
            Self::Time(ref time) => write!(f, "{}", time.naive_local().format("%Y-%m-%d %H:%M")),
            Self::Links(ref links) => f.write_str(&links.iter().map(|link| &*link.text).collect::<Vec<_>>().join(", ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_never_makes_a_small_figure_zero_or_a_large_share_whole() {
        for (cell, shown, brief) in [
            (Cell::Count(999), "999", "999"),
            (Cell::Count(20_000), "20,000", "20K"),
            (Cell::Count(999_999), "999,999", "1M"),
            (Cell::Count(100_400_000), "100,400,000", "100M"),
            (Cell::Number(-123_456.0), "-123,456", "-123,456"),
            (Cell::Dollars(12_345.678), "$12,345.68", "$12.3K"),
            (Cell::Dollars(1e-7), "<$0.0001", "<$0.0001"),
            (Cell::Share(0.99999), "99.9%", "99.9%"),
            (Cell::Share(1e-5), "<0.1%", "<0.1%"),
            (Cell::Millis(150e3), "2.5 min", "2.5 min"),
            (Cell::Missing, "–", "unknown"),
        ] {
            assert_eq!((cell.to_string().as_str(), cell.brief().as_str()), (shown, brief));
        }
    }
}
