//! What the pages share.

use std::borrow::Cow;

use askama::Template;

use super::cell::Cell;
use crate::dataset::markdown::visible;

/// The file name under which reports expect a run's page.
pub(super) fn page_name(run_key: &str) -> String {
    format!("{}.html", anchor(run_key))
}

/// A run's key, fit for a file's name or an element's id.
pub(super) fn anchor(run_key: &str) -> String {
    run_key.replace(|c: char| !c.is_ascii_alphanumeric(), "-")
}

/// The address of a run's page in `folder`.
pub(super) fn address(folder: &str, run_key: &str) -> String {
    let spell = |byte: u8| match byte.is_ascii_alphanumeric() || b"-._/".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    let slash = if folder.is_empty() || folder.ends_with('/') { "" } else { "/" };
    folder.bytes().map(spell).chain([slash.to_owned(), page_name(run_key)]).collect()
}

pub(super) fn render(page: &impl Template) -> String {
    page.render().expect("writing to a String cannot fail")
}

/// The start of a text, on one line.
pub(super) fn one_line(text: &str, characters: usize) -> String {
    let start = visible(&text[..text.floor_char_boundary(characters * 16)]);
    let line = start.split_whitespace().collect::<Vec<_>>().join(" ");
    match line.char_indices().nth(characters) {
        Some((end, _)) => format!("{}…", &line[..end]),
        None if text.len() > characters * 16 => line + "…",
        None => line,
    }
}

/// The text, or about `bytes` of its two ends with a line that says how much is missing.
pub(super) fn ends(text: &str, bytes: usize) -> Cow<'_, str> {
    if text.len() <= bytes + 64 {
        return text.into();
    }
    let (head, tail) = (text.floor_char_boundary(bytes / 2), text.ceil_char_boundary(text.len() - bytes / 2));
    let missing = Cell::Count((tail - head) as u64);
    format!("{}\n[… {missing} bytes are left out here …]\n{}", &text[..head], &text[tail..]).into()
}

/// A count with its noun, such as `1 run` or `1,200 runs`.
pub(super) fn counted(count: u64, noun: &str) -> String {
    match (count, noun.strip_suffix('y').filter(|stem| !stem.ends_with('a'))) {
        (1, _) => format!("1 {noun}"),
        (_, Some(stem)) => format!("{} {stem}ies", Cell::Count(count)),
        _ => format!("{} {noun}s", Cell::Count(count)),
    }
}

/// A headline figure.
pub(super) struct Tile {
    pub(super) name: String,
    pub(super) value: Cell,
    pub(super) note: String,
}

impl Tile {
    pub(super) fn new(name: impl Into<String>, value: impl Into<Cell>, note: impl Into<String>) -> Self {
        Self { name: name.into(), value: value.into(), note: note.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_cannot_change_what_a_link_is() {
        assert_eq!(address("my runs/#1)", "ab:0"), "my%20runs/%231%29/ab-0.html");
        assert_eq!(address("", "../ab:0"), "---ab-0.html");
    }

    #[test]
    fn long_text_is_cut_between_characters_and_says_so() {
        assert_eq!(one_line("é\n  é é", 3), "é é…");
        assert_eq!(ends(&"é".repeat(600), 6), "é\n[… 1,196 bytes are left out here …]\né");
    }
}
