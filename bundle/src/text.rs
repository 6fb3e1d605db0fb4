//! Makes other people's text safe to show in a terminal or on a page.
//!
//! A control character can move the cursor or rewrite what was printed, a bidirectional one can reorder
//! it, and a tag character cannot be seen. Each is spelt out as an escape, as are bytes that are not UTF-8.
//!
//! ```
//! use bundle::text;
//!
//! assert_eq!(text::line("rm -rf \x1b[2K\u{202e}\n"), r"rm -rf \x1b[2K\u{202e}\n");
//! assert_eq!(text::json("\"\u{202e}\""), r#""\u202e""#);
//! ```

use std::{fmt::Write, path::Path};

/// Whether a character can move the cursor, or reorder or hide the text around it.
///
/// Joiners and variation selectors are not among them, since emoji and many scripts need them.
pub fn is_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{206f}')
        || matches!(character, '\u{fff9}'..='\u{fffb}' | '\u{e0000}'..='\u{e007f}')
}

/// The text on one line. Tabs and backslashes stay as they are, so escaping twice changes nothing.
pub fn line(text: impl AsRef<[u8]>) -> String {
    escape(text.as_ref(), |character| character == '\t' || !is_unsafe(character))
}

/// As [`line()`], but line feeds stay.
pub fn lines(text: impl AsRef<[u8]>) -> String {
    escape(text.as_ref(), |character| matches!(character, '\t' | '\n') || !is_unsafe(character))
}

/// A path on one line. Backslashes are doubled, so no name can pass for another's escapes.
pub fn path(path: impl AsRef<Path>) -> String {
    escape(path.as_ref().as_os_str().as_encoded_bytes(), |character| character != '\\' && !is_unsafe(character))
}

/// JSON text with JSON's own escapes, which parses to the same value. It may be any piece of a document.
pub fn json(json: &str) -> String {
    let mut shown = String::with_capacity(json.len());
    for character in json.chars() {
        if matches!(character, '\t' | '\n') || !is_unsafe(character) {
            shown.push(character);
            continue;
        }
        for unit in character.encode_utf16(&mut [0; 2]) {
            let _ = write!(shown, "\\u{unit:04x}");
        }
    }
    shown
}

fn escape(bytes: &[u8], verbatim: impl Fn(char) -> bool) -> String {
    let mut shown = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                _ if verbatim(character) => shown.push(character),
                _ if character.is_ascii() => shown.extend((character as u8).escape_ascii().map(char::from)),
                _ => shown.extend(character.escape_unicode()),
            }
        }
        shown.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_steers_a_terminal_is_spelt_out() {
        let odd = "a\x1b[2J\x7f\u{9b}\r\n\t\u{61c}\u{200f}\u{202e}\u{2067}\u{e0041}";
        let rest = r"\u{61c}\u{200f}\u{202e}\u{2067}\u{e0041}";
        assert_eq!(line(odd), format!("a\\x1b[2J\\x7f\\u{{9b}}\\r\\n\t{rest}"));
        assert_eq!(lines(odd), format!("a\\x1b[2J\\x7f\\u{{9b}}\\r\n\t{rest}"));
        assert_eq!(line(line(odd)), line(odd));
        assert_eq!(line(b"\xff\xc3"), r"\xff\xc3");
        assert_eq!(path("a\\n\n\t'\""), r#"a\\n\n\t'""#);
    }

    #[test]
    fn ordinary_text_of_any_script_stays() {
        let text = "naïve 日本語 שלום می\u{200c}خواهم 👩\u{200d}💻 ❤\u{fe0f} C:\\dir \"it's\"";
        assert_eq!(line(text), text);
    }

    #[test]
    fn escaped_json_has_the_same_value() {
        let value = serde_json::json!({ "\u{202e}": ["\\\u{9b}\x7f\x1b\n\u{e0041}é"] });
        let shown = json(&format!("{value:#}"));
        assert!(!shown.contains(|character| character != '\n' && is_unsafe(character)), "{shown:?}");
        assert_eq!(serde_json::from_str::<serde_json::Value>(&shown).unwrap(), value);
    }
}
