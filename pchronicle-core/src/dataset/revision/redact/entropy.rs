//! Secrets with no name and no known prefix, which give themselves away by looking random.

use std::sync::LazyLock;

use regex::Regex;

use super::secrets::{Found, look_back, pattern};

/// Shorter text is too often random by chance. Longer text is media, or a provider's encrypted reasoning.
const LENGTHS: std::ops::RangeInclusive<usize> = 20..=256;

/// Adds the random words in `text`. `name` is that of the JSON member which holds it.
pub(super) fn find(name: Option<&str>, text: &str, found: &mut Vec<Found<'_>>) {
    static WORD: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?:\\[nrt])?([A-Za-z0-9+/_-]{20,}={0,2})"));
    // The ids of model APIs, and the digests of lock files.
    static PUBLIC: LazyLock<Regex> = LazyLock::new(|| {
        pattern(r"^(?:(?:srv|mcp)?toolu|tooluse|call|msg|req|resp|rs|fc|ctc|ses|prt|chatcmpl|gen|file|sha\d+)[_-]")
    });
    static AFTER_PUBLIC: LazyLock<Regex> = LazyLock::new(|| {
        pattern(&format!(
            r#"(?:{PUBLIC_NAME}\\*["']?[ \t]*[:=][ \t]*\\*["']?|h1:|;base64,|(?:ssh-[a-z0-9]+|nistp[0-9]+) )$"#
        ))
    });
    static NAMED_PUBLIC: LazyLock<Regex> = LazyLock::new(|| pattern(&format!("{PUBLIC_NAME}$")));
    const PUBLIC_NAME: &str = r"(?:(?:^|[^A-Za-z])(?:ids?|IDS?)|Ids?|(?i-u:uuid|hash|sha[0-9]*|digest|checksum|integrity|fingerprint|signature|etag|cursor|public_?key|(?:page|next|continuation)_?token))";
    if text.len() < *LENGTHS.start() || name.is_some_and(|name| !text.contains(' ') && NAMED_PUBLIC.is_match(name)) {
        return;
    }
    for word in WORD.captures_iter(text).filter_map(|groups| groups.get(1)) {
        if word.len() > *LENGTHS.end() || PUBLIC.is_match(word.as_str()) {
            continue;
        }
        // It may be one part of a path or a URL.
        let parts = word.as_str().split('/').scan(word.start(), |start, part| {
            Some(std::mem::replace(start, *start + part.len() + 1)).map(|start| start..start + part.len())
        });
        let is_path = word.as_str().split('/').filter(|part| is_plain(part)).count() > 1;
        let places: Vec<_> = if is_path { parts.collect() } else { vec![word.range()] };
        for at in places {
            let value = &text[at.clone()];
            // As in `acme_live_…`, a key may start with words.
            let mut tails = value.match_indices(['_', '-']).take(3).map(|(at, _)| &value[at + 1..]);
            if (is_random(value) || tails.any(is_random))
                && !PUBLIC.is_match(value)
                && !AFTER_PUBLIC.is_match(look_back(text, at.start))
            {
                found.push(Found { at, kind: "secret" });
            }
        }
    }
}

fn is_plain(part: &str) -> bool {
    part.len() > 2 && !part.contains(|c: char| c.is_ascii_uppercase())
}

/// Whether text has many different characters, and mixes capitals, small letters and digits as no name does.
/// Hexadecimal never counts: nothing tells such a key from a commit or a checksum.
pub(super) fn is_random(text: &str) -> bool {
    let bytes = text.as_bytes();
    let class =
        |byte: &u8| [u8::is_ascii_lowercase, u8::is_ascii_uppercase, u8::is_ascii_digit].iter().position(|is| is(byte));
    let count = |wanted| bytes.iter().filter(|byte| class(byte) == Some(wanted)).count();
    // A capital before a small letter is how any word starts. Of random pairs, 45% are changes of another kind.
    let pairs = bytes.windows(2).filter_map(|pair| class(&pair[0]).zip(class(&pair[1])));
    let changes = pairs.filter(|(one, next)| one != next && (*one, *next) != (1, 0)).count();
    let in_words =
        bytes.split(|byte| !byte.is_ascii_lowercase()).map(<[u8]>::len).filter(|run| *run > 2).sum::<usize>();
    let least_entropy = ((bytes.len() as f64).log2() - 0.9).min(4.4);
    LENGTHS.contains(&bytes.len())
        && count(0).min(count(1)) * 8 >= bytes.len()
        && changes * 5 >= bytes.len()
        && (in_words * 5 < bytes.len() * 2 || (count(2) > 2 && changes.min(count(1)) * 4 >= bytes.len()))
        && redact_secret::shannon_entropy(text) >= least_entropy
}

#[cfg(test)]
mod tests {
    use super::*;

    fn finds(text: &str) -> Vec<&str> {
        let mut found = Vec::new();
        find(None, text, &mut found);
        found.into_iter().map(|found| &text[found.at]).collect()
    }

    #[test]
    fn random_words_are_found_and_names_ids_and_digests_are_not() {
        let random = "q7Zr4Tx9Lm2Vb8NcK1wPe5Hd";
        for text in [format!("Try {random}."), format!("https://example.com/hooks/deploy/{random}/run")] {
            assert_eq!(finds(&text), [random]);
        }
        for text in [
            "AbstractSingletonProxyFactoryBean getElementsByTagNameNS2 convertUtf8ToUtf16WithBom".to_owned(),
            "src/components/UserProfile/AvatarV2 test_parse_ISO8601_UTC_offsets X509_STORE_CTX_get0_chain".into(),
            "e83c5163316f89bfbde7d9ab23ca2e25604af290 3F2A9C1E-77B0-4C1D-ABCD-0123456789AB".into(),
            format!(r#"toolu_01{random} sha512-{random}== "requestId": "{random}" ssh-ed25519 {random}"#),
            random.repeat(20),
        ] {
            assert_eq!(finds(&text), [""; 0]);
        }
    }
}
