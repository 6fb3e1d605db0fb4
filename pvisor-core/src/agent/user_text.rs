//! Takes credentials out of the text of the user's instructions, and finds the files that those import.

use crate::secrets;

const LEFT_OUT: &str = "kept-outside-the-Run";
/// Settings at the head of a subagent's or a skill's file that stay outside, as they do in the agent's own settings.
const UNSAFE_SETTINGS: [&str; 4] = ["mcpServers", "mcp_servers", "hooks", "env"];

/// The text without those settings, and with a placeholder for each value that is named or shaped like a credential.
pub(super) fn without_credentials(text: &str) -> String {
    let mut in_head = text.trim_start_matches('\u{feff}').starts_with("---");
    let (mut kept, mut is_dropping) = (String::new(), false);
    for (number, line) in text.split_inclusive('\n').enumerate() {
        in_head &= number == 0 || line.trim_end() != "---";
        if !in_head || !line.starts_with([' ', '\t', '-', '#', '\r', '\n']) {
            let key = line.split(':').next().unwrap_or_default().trim_matches(['"', '\'', ' ']);
            is_dropping = in_head && UNSAFE_SETTINGS.contains(&key);
        }
        if !is_dropping {
            let found = secrets::in_line(line).into_iter().take(100);
            kept += &found.fold(line.to_owned(), |line, secret| line.replace(secret, LEFT_OUT));
        }
    }
    kept
}

/// The paths of the text files that instructions import with `@path`.
pub(super) fn imports(text: &str) -> impl Iterator<Item = &str> {
    let paths = text.split_whitespace().filter_map(|word| word.strip_prefix('@'));
    let paths = paths.map(|path| path.trim_end_matches(['.', ',', ';', ':', ')']));
    paths.filter(|path| path.ends_with(".md") || path.ends_with(".txt"))
}
