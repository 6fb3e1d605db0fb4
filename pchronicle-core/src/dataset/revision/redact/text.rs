//! Replacing matches in one text.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, MatchKind};
use regex::Regex;

use super::secrets::{self, Found};
use super::{disguises, entropy, files, vendors};
use crate::dataset::error::{Error, Result};
use crate::json::Json;

/// How many times text is decoded that was put into a JSON string, which was put into another.
const NESTING: usize = 8;
/// How many encodings are undone, one within another.
const ENCODINGS: usize = 3;

/// The placeholders of one Revision.
#[derive(Default)]
pub(crate) struct Placeholders {
    /// Each value's kind and placeholder. A plain hash in place of a number could be undone by guessing.
    by_value: HashMap<String, (String, String)>,
    issued: HashSet<String>,
    last_numbers: HashMap<String, u64>,
    pub(crate) key: Option<[u8; 32]>,
    /// They are for a report: they tell the kind alone, and what is personal stays.
    pub(super) is_mask: bool,
    /// How many places were replaced, by kind.
    pub(crate) counts: BTreeMap<String, u64>,
    /// The text at hand repeats another, and is left out of `counts`.
    pub(super) is_repeating: bool,
    /// How many places were replaced, counted or not.
    pub(super) given: u64,
}

impl Placeholders {
    fn of(&mut self, kind: &str, value: &str) -> &str {
        let (kind, placeholder) = self.by_value.entry(value.to_owned()).or_insert_with(|| {
            let number = self.last_numbers.entry(kind.to_owned()).or_default();
            *number += 1;
            let placeholder = match &self.key {
                _ if self.is_mask => format!("[{kind}]"),
                Some(key) => format!("[{kind}-{:.12}]", blake3::keyed_hash(key, value.as_bytes()).to_hex().as_str()),
                None => format!("[{kind}-{number}]"),
            };
            self.issued.insert(placeholder.clone());
            (kind.to_owned(), placeholder)
        });
        self.given += 1;
        *self.counts.entry(kind.clone()).or_default() += u64::from(!self.is_repeating);
        placeholder
    }

    /// Whether a match lies within a placeholder, as the digits of one do.
    fn covers(&self, text: &str, at: &Range<usize>) -> bool {
        const REACH: usize = 128;
        let (bytes, from) = (text.as_bytes(), at.start.saturating_sub(REACH));
        let open = memchr::memrchr(b'[', &bytes[from..=at.start]).map(|open| from + open);
        let close =
            memchr::memchr(b']', &bytes[at.end - 1..bytes.len().min(at.end + REACH)]).map(|close| at.end + close);
        open.zip(close).is_some_and(|(open, close)| self.issued.contains(&text[open..close]))
    }
}

/// What to look for.
#[derive(Default)]
pub(crate) struct Rules {
    patterns: Vec<(String, Regex)>,
    /// Whether the built-in rules apply.
    pub(crate) has_secrets: bool,
    /// Values that were found in some place, with the kind of each.
    known: Option<(AhoCorasick, Vec<String>)>,
}

impl Rules {
    pub(crate) fn add(&mut self, name: &str, pattern: &str) -> Result<()> {
        let pattern = Regex::new(pattern).map_err(|error| Error::invalid("pattern", error))?;
        self.patterns.push((name.to_owned(), pattern));
        Ok(())
    }

    /// From now on, also looks for the values that were replaced with `seen`.
    pub(crate) fn learn(&mut self, seen: &Placeholders) -> Result<()> {
        let known = seen.by_value.iter().filter(|(value, (kind, _))| match kind.as_str() {
            "user" | "name" => !secrets::is_common_account(value),
            kind => secrets::is_telling(kind, value),
        });
        let (values, kinds): (Vec<_>, Vec<_>) = known.map(|(value, (kind, _))| (value, kind.clone())).unzip();
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(values);
        self.known = Some((finder.map_err(Error::internal)?, kinds)).filter(|(_, kinds)| !kinds.is_empty());
        Ok(())
    }

    /// The text with its matches replaced. `name` is that of the JSON member which holds it.
    pub(super) fn replace<'t>(&self, name: Option<&str>, text: &'t str, names: &mut Placeholders) -> Cow<'t, str> {
        if !self.has_secrets && self.patterns.is_empty() && self.known.is_none() {
            return text.into();
        }
        self.replace_nested(name, text, names, NESTING)
    }

    fn replace_nested<'t>(
        &self,
        name: Option<&str>,
        text: &'t str,
        names: &mut Placeholders,
        nesting: usize,
    ) -> Cow<'t, str> {
        static STRING: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r#""(?:[^"\\\n]|\\.)*""#).expect("the pattern is valid"));
        // JSON in the text may hide a match behind escapes, so its strings are searched decoded. The
        // text is then searched as it stands, since a match may also span several of them.
        let mut edits = Vec::new();
        if nesting > 0 && text.contains('\\') {
            for string in STRING.find_iter(text).filter(|string| string.as_str().contains('\\')) {
                if let Ok(decoded) = serde_json::from_str::<String>(string.as_str())
                    && let Cow::Owned(redacted) = self.replace_nested(None, &decoded, names, nesting - 1)
                {
                    edits.push((string.range(), Json::of(&redacted).to_string()));
                }
            }
        }
        let text = splice(text.into(), edits);
        let (mut edits, mut done) = (Vec::new(), 0);
        for Found { at, kind } in self.find(name, &text, !names.is_mask, ENCODINGS) {
            // Of matches that overlap, each takes what the ones before it left.
            if at.end > done && !names.covers(&text, &at) {
                let at = at.start.max(done)..at.end;
                done = at.end;
                edits.push((at.clone(), names.of(kind, &text[at]).to_owned()));
            }
        }
        splice(text, edits)
    }

    /// The matches from left to right, the longest first, and then the host's first.
    fn find(&self, name: Option<&str>, text: &str, wants_personal: bool, encodings: usize) -> Vec<Found<'_>> {
        let mut found = Vec::new();
        for (kind, pattern) in &self.patterns {
            let matches = pattern.find_iter(text).filter(|found| !found.is_empty());
            found.extend(matches.map(|found| Found { at: found.range(), kind }));
        }
        if self.has_secrets {
            secrets::find(text, &mut found);
            match name {
                Some(files::PRINTED) => files::find_printed(text, &mut found),
                _ => found.extend(
                    name.and_then(|it| secrets::member(it, text)).map(|kind| Found { at: 0..text.len(), kind }),
                ),
            }
            files::find(name, text, &mut found);
            vendors::find(text, &mut found);
            disguises::find_wrapped(text, &mut found);
        }
        if let Some((finder, kinds)) = &self.known {
            let matches = finder.find_iter(text);
            let matches = matches.map(|found| Found { at: found.range(), kind: &kinds[found.pattern().as_usize()] });
            found.extend(matches.filter(|it| !secrets::is_personal(it.kind) || secrets::is_naming(text, &it.at)));
        }
        found.retain(|found| wants_personal || !secrets::is_personal(found.kind));
        if self.has_secrets {
            self.find_opaque(name, text, wants_personal, encodings, &mut found);
        }
        found.sort_by_key(|found| (found.at.start, Reverse(found.at.end)));
        found
    }

    /// Adds what is encoded or only looks random, unless the other rules have found its end: `KEY=sk-…` is one word.
    fn find_opaque<'r>(
        &'r self,
        name: Option<&str>,
        text: &str,
        wants_personal: bool,
        encodings: usize,
        found: &mut Vec<Found<'r>>,
    ) {
        let (mut more, mut harmless) = (Vec::new(), HashSet::new());
        let mut plain: Vec<_> = found.iter().map(|found| found.at.clone()).collect();
        plain.sort_by_key(|at| at.start);
        let within = |at: &Range<usize>| {
            let first = plain.partition_point(|other| other.start < at.start);
            plain[first..].iter().take_while(|other| other.start < at.end).count()
        };
        for (at, decoded) in if encodings > 0 { disguises::decoded(text) } else { Vec::new() } {
            let inner = self.find(None, &decoded, wants_personal, encodings - 1);
            match inner.first().filter(|_| inner.len() > within(&at)) {
                Some(first) => more.push(Found { at, kind: first.kind }),
                // Sentences in base64 look random too.
                None if decoded.contains(' ') => _ = harmless.insert(at.start),
                None => {}
            }
        }
        entropy::find(name, text, &mut more);
        let ends: HashSet<_> = plain.iter().map(|at| at.end).collect();
        more.retain(|it| !(harmless.contains(&it.at.start) || (it.kind == "secret" && ends.contains(&it.at.end))));
        found.extend(more);
    }
}

/// `edits` are in order, and do not overlap.
fn splice(text: Cow<'_, str>, edits: Vec<(Range<usize>, String)>) -> Cow<'_, str> {
    if edits.is_empty() {
        return text;
    }
    let (mut out, mut done) = (String::with_capacity(text.len()), 0);
    for (at, with) in edits {
        out.extend([&text[done..at.start], &with]);
        done = at.end;
    }
    (out + &text[done..]).into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn rules(patterns: &[(&str, &str)]) -> Rules {
        let mut rules = Rules { has_secrets: true, ..Rules::default() };
        patterns.iter().for_each(|(name, pattern)| rules.add(name, pattern).unwrap());
        rules
    }

    fn redacted(rules: &Rules, text: &str) -> String {
        rules.replace(None, text, &mut Placeholders::default()).into()
    }

    fn private_key() -> String {
        let body = format!("{}\n", "MIIEvQ1BADAN9gkq".repeat(4)).repeat(3);
        format!("-----BEGIN {0}-----\n{body}Zm9v==\n-----END {0}-----", "RSA PRIVATE KEY")
    }

    #[test]
    fn a_value_has_one_placeholder_however_deeply_it_is_quoted() {
        let key = private_key();
        let once = Json::of(&key).to_string();
        let text = format!("{key} then {{\n  \"a\": {once}\n}} then {}", Json::of(&format!("[{once}]")));
        let expected = "[private-key-1] then {\n  \"a\": \"[private-key-1]\"\n} then \"[\\\"[private-key-1]\\\"]\"";
        assert_eq!(redacted(&rules(&[]), &text), expected);
    }

    #[test]
    fn a_private_key_goes_with_line_numbers_in_a_diff_or_cut_short() {
        let (key, rules) = (private_key(), rules(&[]));
        let lines = |prefix: &str| key.lines().map(|line| format!("{prefix}{line}\n")).collect::<Vec<_>>();
        let numbered = lines("    12→");
        for text in [numbered.concat(), lines("-").concat(), numbered[..3].concat(), numbered[2..].concat()] {
            assert!(!redacted(&rules, &text).contains("MIIE"), "{text}");
        }
    }

    #[test]
    fn overlapping_matches_leave_nothing_and_placeholders_are_not_matched_again() {
        let rules = rules(&[("number", r"\d+"), ("ticket", "org and T")]);
        assert_eq!(redacted(&rules, r#"a1@example.org and T, "x\n7""#), r#"[email-1][ticket-1], "x\n[number-1]""#);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(11), ..Default::default() })]

        #[test]
        fn json_stays_json_and_loses_the_secret(before in r#"[a-c"\\\[\]é:=@/ \n]{0,12}"#, after in r#"[ "\\\]é\n]{0,6}"#) {
            let secret = format!("ghp_{}", "a1B2".repeat(9));
            let text = Json::of(&[Json::of(&format!("{before} {secret}{after}")).to_string()]).to_string();
            let redacted = redacted(&rules(&[]), &text);
            prop_assert!(!redacted.contains("a1B2") && Json::parse(&redacted).is_ok(), "{redacted}");
        }
    }
}
