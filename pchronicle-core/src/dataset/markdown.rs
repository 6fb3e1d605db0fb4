//! Keeping other people's text from acting as markup, or hiding.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};

/// The text without a terminal's colours, and with escapes for the characters that could move, reorder
/// or hide what stands round them.
pub(crate) fn visible(text: &str) -> Cow<'_, str> {
    static UNSEEN: LazyLock<Regex> = LazyLock::new(|| {
        let hidden = r"[\p{Cc}\u{2028}-\u{202e}\u{2066}-\u{2069}\u{e0000}-\u{e007f}&&[^\n\t]]";
        Regex::new(&format!(r"\x1b\[[0-9;]*m|\r+\n|({hidden})")).expect("the pattern is valid")
    });
    UNSEEN.replace_all(text, |found: &Captures<'_>| match found.get(1) {
        Some(character) => character.as_str().escape_default().to_string(),
        None => if found[0].ends_with('\n') { "\n" } else { "" }.to_owned(),
    })
}

/// The text on one line, to stand in a paragraph, a list or a table's cell.
pub(crate) fn escape(text: &str) -> String {
    let text = visible(text).split_whitespace().collect::<Vec<_>>().join(" ");
    let mut out = String::with_capacity(text.len());
    let first = text.find(|c: char| !c.is_ascii_digit());
    for (at, character) in text.char_indices() {
        let (before, after) = (&text[..at], &text[at + character.len_utf8()..]);
        let is_special = match character {
            '\\' | '`' | '*' | '[' | ']' | '<' | '>' | '&' | '|' | '~' | '#' | '$' | '@' | '{' | '}' => true,
            '_' => !(before.ends_with(char::is_alphanumeric) && after.starts_with(char::is_alphanumeric)),
            '-' | '+' | '=' => at == 0,
            // These would start a list, or make a bare address a link.
            '.' | ')' if first == Some(at) && at > 0 && (after.is_empty() || after.starts_with(' ')) => true,
            '.' => before.ends_with("www"),
            ':' => after.starts_with("//"),
            _ => false,
        };
        out.extend(is_special.then_some('\\').into_iter().chain([character]));
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_is_escaped_and_plain_names_are_not() {
        for (text, expected) in [
            ("claude-sonnet-4.5 read_file (2)", "claude-sonnet-4.5 read_file (2)"),
            ("<img src=x> ![a](b) `c` a\\|b", r"\<img src=x\> !\[a\](b) \`c\` a\\\|b"),
            ("- one\n\n# two _three_", r"\- one \# two \_three\_"),
            ("1. https://a.test www.a.test", r"1\. https\://a.test www\.a.test"),
        ] {
            assert_eq!(escape(text), expected);
        }
    }

    #[test]
    fn colours_go_and_other_control_characters_show() {
        assert_eq!(visible("\x1b[31ma\x1b[0m\r\n\tb\x1b[2J\u{202e}\0"), "a\n\tb\\u{1b}[2J\\u{202e}\\u{0}");
    }
}
