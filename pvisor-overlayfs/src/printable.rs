//! Making an agent's names and text safe to show.

use std::{os::unix::ffi::OsStrExt, path::Path};

/// Whether a character can move the cursor, or reorder or hide the text around it.
pub(crate) fn is_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{e0000}'..='\u{e007f}')
}

fn escape(bytes: &[u8], verbatim: impl Fn(char) -> bool) -> String {
    let mut shown = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                _ if verbatim(character) => shown.push(character),
                '\\' | '\n' | '\r' | '\t' => shown.extend(character.escape_default()),
                _ if character.is_ascii() => shown += &format!("\\x{:02x}", character as u32),
                _ => shown.extend(character.escape_unicode()),
            }
        }
        shown.extend(chunk.invalid().iter().map(|byte| format!("\\x{byte:02x}")));
    }
    shown
}

/// A path with escapes. Backslashes are doubled, so no two paths look the same.
pub(crate) fn path(path: &Path) -> String {
    escape(path.as_os_str().as_bytes(), |character| character != '\\' && !is_unsafe(character))
}

/// One line of a file or a message. Tabs and backslashes stay as they are.
pub(crate) fn line(bytes: &[u8]) -> String {
    escape(bytes, |character| character == '\t' || !is_unsafe(character))
}

pub(crate) fn text(text: &str) -> String {
    line(text.as_bytes())
}

/// A path for JSON and for Effects: itself if it is UTF-8, and else with escapes.
pub(crate) fn unicode(name: &Path) -> String {
    name.to_str().map_or_else(|| path(name), str::to_owned)
}
