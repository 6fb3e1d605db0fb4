//! Keeping other people's text from acting as markup, or hiding.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;

/// The text without a terminal's colours, and with escapes for the characters that could move, reorder
/// or hide what stands round them.
pub(crate) fn visible(text: &str) -> Cow<'_, str> {
    static COLOURS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\x1b\[[0-9;]*m|\r+(\n)").expect("the pattern is valid"));
    let plain = COLOURS.replace_all(text, "$1");
    if plain.contains(bundle::text::is_unsafe) { bundle::text::lines(&*plain).into() } else { plain }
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
        assert_eq!(visible("\x1b[31ma\x1b[0m\r\n\tb\x1b[2J\u{202e}\0"), "a\n\tb\\x1b[2J\\u{202e}\\x00");
    }
}
