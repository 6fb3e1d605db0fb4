//! Secrets that are encoded, or wrapped across lines.

use std::ops::Range;
use std::sync::LazyLock;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use regex::Regex;

use super::secrets::{self, Found, pattern};

/// Each stretch of base64, hexadecimal or percent-encoding that holds text, with that text.
pub(super) fn decoded(text: &str) -> Vec<(Range<usize>, String)> {
    // Tools wrap base64 and hexadecimal at 60 columns or more.
    static RUN: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"(?:[A-Za-z0-9+/]{60,}\r?\n[ \t]*)+[A-Za-z0-9+/]*=*|[A-Za-z0-9+/_-]{12,}=*"));
    static ESCAPED: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"(?:[A-Za-z0-9._~+-]*%[0-9A-Fa-f]{2})+[A-Za-z0-9._~+-]*"));
    let mut all = Vec::new();
    for run in RUN.find_iter(text) {
        let decode = |run: &str| {
            let run: String = run.split_whitespace().collect();
            hexadecimal(&run).or_else(|| base64(&run)).filter(|text| !text.is_empty())
        };
        // The last line may be the next word, and the first letter that of an escape such as `\n`.
        let (start, end) = (run.start(), run.end());
        let shorter = run.as_str().rfind('\n').map(|last| start..start + last);
        let later = text[..start].ends_with('\\').then_some(start + 1..end);
        let mut readings = [Some(start..end), shorter, later].into_iter().flatten();
        all.extend(readings.find_map(|at| decode(&text[at.clone()]).map(|decoded| (at, decoded))));
    }
    if text.contains('%') {
        let decode = |run: &str| percent_encoding::percent_decode_str(run).decode_utf8_lossy().into_owned();
        all.extend(ESCAPED.find_iter(text).map(|run| (run.range(), decode(run.as_str()))));
    }
    all
}

fn readable(bytes: Vec<u8>) -> Option<String> {
    // Output that was cut short may end within a character.
    let text = bytes.utf8_chunks().next().map(|chunk| chunk.valid()).filter(|text| text.len() + 3 >= bytes.len())?;
    (!text.contains(|c: char| c.is_control() && !c.is_whitespace())).then(|| text.to_owned())
}

fn base64(run: &str) -> Option<String> {
    const LENIENT: GeneralPurposeConfig = GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent);
    const ENGINE: GeneralPurpose = GeneralPurpose::new(&base64::alphabet::STANDARD, LENIENT);
    let run = run.trim_end_matches('=').replace('-', "+").replace('_', "/");
    readable(ENGINE.decode(&run[..run.len() - usize::from(run.len() % 4 == 1)]).ok()?)
}

fn hexadecimal(run: &str) -> Option<String> {
    let bytes = (0..run.len()).step_by(2).map(|at| u8::from_str_radix(run.get(at..at + 2)?, 16).ok());
    readable(bytes.collect::<Option<_>>()?)
}

/// Adds the keys and tokens that go on in the next line, as a terminal or an editor wraps them.
pub(super) fn find_wrapped(text: &str, found: &mut Vec<Found<'_>>) {
    /// The most lines of one key.
    const LINES: usize = 8;
    static BLOCK: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?-u)[\w.-]+(?: ?\\?\r?\n[ \t>]*[\w.+/-]+=*)+"));
    static PIECE: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?-u)[\w.+/-]+=*"));
    let prefixed = |text: &str| {
        let mut found = Vec::new();
        secrets::find_prefixed(text, &mut found);
        super::vendors::find(text, &mut found);
        found
    };
    let goes_on = |piece: &str| {
        let is_name = piece.contains('_') && !piece.contains(char::is_lowercase);
        let is_mixed = piece.contains(char::is_numeric) && piece.contains(char::is_alphabetic);
        (is_mixed || secrets::is_random(piece)) && !is_name && prefixed(piece).iter().all(|key| key.at.start > 0)
    };
    for block in BLOCK.find_iter(text).filter(|block| block.len() > 20) {
        let pieces: Vec<_> = PIECE.find_iter(block.as_str()).collect();
        let continues: Vec<_> = pieces.iter().skip(1).map(|piece| goes_on(piece.as_str())).collect();
        for (first, piece) in pieces.iter().enumerate() {
            let more = continues[first..].iter().take(LINES - 1).take_while(|goes_on| **goes_on).count();
            // A line in the middle of a long block starts no key.
            if more == 0 || (first > 0 && continues[first - 1] && !piece.as_str().contains(['_', '-'])) {
                continue;
            }
            let lines = &pieces[first..=first + more];
            let joined: String = lines.iter().map(|line| line.as_str()).collect();
            for key in
                prefixed(&joined).into_iter().filter(|key| key.at.contains(&piece.len()) && key.at.start < piece.len())
            {
                let mut left = key.at.end;
                let last = lines.iter().find(|line| {
                    left <= line.len() || {
                        left -= line.len();
                        false
                    }
                });
                let end = last.map_or(block.len(), |line| line.start() + left);
                found.push(Found { at: block.start() + piece.start() + key.at.start..block.start() + end, ..key });
            }
        }
    }
}
