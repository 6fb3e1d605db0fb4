//! Times as people and programs spell them.

use chrono::{DateTime, FixedOffset, Month, NaiveDate, NaiveTime, Utc, Weekday};

use crate::model::Timestamp;

pub(super) const UNKNOWN: &str = "is not a time in a known spelling (use 2026-01-31T12:00:00Z)";
const DAY_OR_MONTH: &str = "is ambiguous: the day or the month may come first (use 2026-01-31T12:00:00Z)";
const RANGE: &str = "is not a time between the years 1678 and 2261";

/// Reads a time. One with no offset is in UTC. The error completes a sentence about the text.
pub(super) fn parse(text: &str) -> Result<Timestamp, &'static str> {
    let text = text.trim();
    let time = match DateTime::parse_from_rfc3339(text) {
        Ok(time) => time.to_utc(),
        Err(_) if text.len() > 96 => return Err(UNKNOWN),
        Err(_) => match text.parse::<DateTime<FixedOffset>>() {
            Ok(time) => time.to_utc(),
            Err(_) => match text.parse::<chrono::NaiveDateTime>() {
                Ok(time) => time.and_utc(),
                Err(_) if text.parse::<f64>().is_ok() => calendar_digits(text).map_or_else(|| epoch(text), Ok)?,
                Err(_) => DateTime::parse_from_rfc2822(text).map(|time| time.to_utc()).or_else(|_| words(text))?,
            },
        },
    };
    let fits = time.timestamp_nanos_opt().is_some();
    Timestamp::from_unix(time.timestamp(), time.timestamp_subsec_nanos()).filter(|_| fits).ok_or(RANGE)
}

/// `20260131` and `20260131120000`, which as Unix times would lie in 1970 and 2612.
fn calendar_digits(text: &str) -> Option<DateTime<Utc>> {
    let plausible = matches!(text.len(), 8 | 14) && (text.starts_with("19") || text.starts_with("20"));
    plausible.then(|| words(&format!("{} {}", &text[..8], &text[8..])).ok())?
}

/// Unix seconds, or by their size milli-, micro- or nanoseconds. Decimal arithmetic keeps every digit.
fn epoch(text: &str) -> Result<DateTime<Utc>, &'static str> {
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let fraction = &fraction[..fraction.len().min(18)];
    let digits: i128 = [whole, fraction].concat().parse().map_err(|_| UNKNOWN)?;
    let exponent = i32::from(exponent.parse::<i8>().map_err(|_| RANGE)?) - fraction.len() as i32;
    let scaled = |power: i32| match u32::try_from(exponent + power) {
        Ok(up) => digits.checked_mul(10i128.checked_pow(up)?),
        Err(_) => Some(10i128.checked_pow((exponent + power).unsigned_abs()).map_or(0, |down| digits / down)),
    };
    let unit = match scaled(0).ok_or(RANGE)?.unsigned_abs().checked_ilog10().unwrap_or(0) {
        0..=10 => 9,
        11..=13 => 6,
        14..=16 => 3,
        _ => 0,
    };
    let nanos = scaled(unit).and_then(|nanos| i64::try_from(nanos).ok());
    match nanos.ok_or(RANGE)? {
        ..=0 => Err("stands for a time that was not set"),
        nanos => Ok(DateTime::from_timestamp_nanos(nanos)),
    }
}

/// The other spellings, taken apart into a date, a clock time and an offset.
fn words(text: &str) -> Result<DateTime<Utc>, &'static str> {
    let (text, zone_name) = text.split_once(['[', '(']).unwrap_or((text, "UTC"));
    let spaced = spread(text);
    let (mut numbers, mut month, mut clock, mut offset, mut afternoon) = (Vec::new(), None, None, None, None);
    let mut dotted = false;
    for word in spaced.split([' ', ',']).filter(|word| !word.is_empty()) {
        let compact_clock = matches!(word.find('.').unwrap_or(word.len()), 4 | 6) && numbers.len() == 3;
        match word {
            "z" | "utc" | "gmt" | "ut" => offset = offset.or(Some(0)),
            "am" | "pm" | "a.m." | "p.m." => afternoon = Some(word.starts_with('p')),
            "at" | "of" => {}
            _ if word.starts_with(['+', '-']) => offset = Some(zone(word).ok_or(UNKNOWN)?),
            _ if word.parse::<Weekday>().is_ok() => {}
            _ if clock.is_none() && (word.contains(':') || compact_clock) => clock = Some(word),
            _ if word.len() == 8 && word.bytes().all(|byte| byte.is_ascii_digit()) => {
                numbers.extend([&word[..4], &word[4..6], &word[6..]])
            }
            // An abbreviation such as CET only repeats a numeric offset; alone it is ambiguous.
            _ if offset.is_some() && word.bytes().all(|byte| byte.is_ascii_alphabetic()) => {}
            _ => {
                dotted |= word.contains('.');
                for part in word.split(['-', '/', '.']).filter(|part| !part.is_empty()) {
                    match part.parse::<Month>() {
                        Ok(name) => month = Some(name.number_from_month()),
                        Err(_) => numbers.push(
                            ["st", "nd", "rd", "th"].iter().find_map(|end| part.strip_suffix(end)).unwrap_or(part),
                        ),
                    }
                }
            }
        }
    }
    let date = date(&numbers, month, dotted)?;
    let clock = clock.map_or(Some(NaiveTime::MIN), |clock| time_of_day(clock, afternoon)).ok_or(UNKNOWN)?;
    let is_utc = matches!(zone_name.trim_end_matches([']', ')']), "UTC" | "GMT" | "Etc/UTC");
    let zone = offset.or(is_utc.then_some(0)).and_then(FixedOffset::east_opt).ok_or(UNKNOWN)?;
    Ok(date.and_time(clock).and_local_timezone(zone).single().ok_or(RANGE)?.to_utc())
}

/// Lower-cases, and puts spaces around the clock time.
fn spread(text: &str) -> String {
    let (mut out, mut in_clock, mut last) = (String::new(), false, ' ');
    let mut chars = text.chars().map(|char| char.to_ascii_lowercase()).peekable();
    while let Some(char) = chars.next() {
        let between_digits = last.is_ascii_digit() && chars.peek().is_some_and(char::is_ascii_digit);
        match char {
            't' | '_' if between_digits => {
                in_clock = true;
                out.push(' ');
            }
            ',' if between_digits && in_clock => out.push('.'),
            '+' | '-' | 'z' | 'a' | 'p' if in_clock && (last.is_ascii_digit() || !char.is_alphabetic()) => {
                out.extend([' ', char])
            }
            _ if char.is_whitespace() => out.push(' '),
            _ => out.push(char),
        }
        in_clock |= char == ':';
        last = char;
    }
    out
}

fn date(parts: &[&str], month: Option<u32>, dotted: bool) -> Result<NaiveDate, &'static str> {
    let numbers: Vec<u32> = parts.iter().map(|part| part.parse()).collect::<Result<_, _>>().map_err(|_| UNKNOWN)?;
    let (year, month, day) = match (numbers.as_slice(), month) {
        (&[year @ 1000..=9999, day] | &[day, year @ 1000..=9999], Some(month)) => (year, month, day),
        (&[year @ 1000..=9999, month, day], None) => (year, month, day),
        (&[day, month, year @ 1000..=9999], None) if dotted || day > 12 || day == month => (year, month, day),
        (&[month, day @ 13..=31, year @ 1000..=9999], None) => (year, month, day),
        (&[_, _, _], None) => return Err(DAY_OR_MONTH),
        _ => return Err(UNKNOWN),
    };
    NaiveDate::from_ymd_opt(year as i32, month, day).ok_or(UNKNOWN)
}

fn time_of_day(clock: &str, afternoon: Option<bool>) -> Option<NaiveTime> {
    let (clock, spellings) = match afternoon {
        Some(afternoon) => {
            (format!("{clock} {}", if afternoon { "pm" } else { "am" }), &["%I:%M:%S%.f %p", "%I:%M %p"][..])
        }
        None => (clock.to_owned(), &["%H:%M:%S%.f", "%H:%M", "%H%M%S%.f", "%H%M"][..]),
    };
    spellings.iter().find_map(|spelling| NaiveTime::parse_from_str(&clock, spelling).ok())
}

/// `+02`, `+2`, `+0200` or `+02:00`, in seconds.
fn zone(word: &str) -> Option<i32> {
    let digits = &word[1..];
    let (hours, minutes) = match digits.split_once(':') {
        Some(parts) => parts,
        None if digits.len() > 2 => digits.split_at_checked(digits.len() - 2)?,
        None => (digits, "0"),
    };
    let seconds = i32::from(hours.parse::<u8>().ok()?) * 3600 + i32::from(minutes.parse::<u8>().ok()?) * 60;
    Some(if word.starts_with('-') { -seconds } else { seconds })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usual_spellings_give_one_instant() {
        let expected = Timestamp::from_unix(1_769_871_845, 0).unwrap();
        for text in [
            "2026-01-31T15:04:05Z",
            "2026-01-31t15:04:05z",
            "2026-01-31 15:04:05+00:00",
            "2026-01-31T15:04:05",
            " 2026-01-31 15:04:05 ",
            "2026-01-31 15:04:05 UTC",
            "2026-01-31T17:04:05+0200",
            "2026-01-31T10:04:05-05",
            "2026-01-31 15:04:05,000",
            "2026-01-31 16:04:05 +0100 CET",
            "2026-01-31T16:04:05+01:00[Europe/Paris]",
            "20260131T150405Z",
            "20260131150405",
            "2026/01/31 15:04:05",
            "31.01.2026 15:04:05",
            "31/01/2026 15:04:05",
            "1/31/2026 3:04:05 PM",
            "1/31/2026, 3:04:05\u{202f}PM",
            "Sat, 31 Jan 2026 15:04:05 GMT",
            "Sat Jan 31 15:04:05 2026",
            "Sat Jan 31 15:04:05 UTC 2026",
            "January 31st, 2026 at 3:04:05pm",
            "Sat Jan 31 2026 16:04:05 GMT+0100 (Central European Time)",
            "31-Jan-2026 15:04:05",
            "1769871845",
            "1769871845.000",
            "1.769871845e9",
            "1769871845000",
            "1769871845000000",
            "1769871845000000000",
        ] {
            assert_eq!(parse(text), Ok(expected), "{text}");
        }
    }

    #[test]
    fn decimal_seconds_keep_every_nanosecond() {
        assert_eq!(parse("1769871845.123456789").unwrap().unix().1, 123_456_789);
    }

    #[test]
    fn doubtful_spellings_are_refused_with_their_cause() {
        assert_eq!(parse("01/02/2026 10:00"), Err(DAY_OR_MONTH));
        assert_eq!(parse("0001-01-01T00:00:00Z"), Err(RANGE));
        for text in ["2026-01-31 15:04:05 (IST)", "2026-01-31T15:04:05[Asia/Kolkata]", "0", "-1"] {
            assert!(parse(text).is_err(), "{text}");
        }
        for text in ["2026-01-31 15:04:05 IST", "2026-02-30", "yesterday", "15:04", "NaN", "inf", "true", "é-é"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
