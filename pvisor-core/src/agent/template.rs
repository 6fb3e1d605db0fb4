//! Reads the `${NAME}` placeholders in a profile's variables and arguments.

/// A part of a template.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Piece<'a> {
    Text(&'a str),
    Variable(&'a str),
}

/// Splits a template. A `${` that no name and `}` follow is text.
pub(super) fn pieces(mut rest: &str) -> Vec<Piece<'_>> {
    let is_name = |name: &str| {
        name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let mut pieces = Vec::new();
    while let Some((before, after)) = rest.split_once("${") {
        pieces.push(Piece::Text(before));
        let named = after.split_once('}').filter(|(name, _)| is_name(name));
        pieces.push(named.map_or(Piece::Text("${"), |(name, _)| Piece::Variable(name)));
        rest = named.map_or(after, |(_, after)| after);
    }
    pieces.push(Piece::Text(rest));
    pieces.retain(|piece| *piece != Piece::Text(""));
    pieces
}
