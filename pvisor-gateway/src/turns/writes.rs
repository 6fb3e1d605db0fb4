//! Reads from a tool call's arguments which files it says it writes.
//!
//! This matters only while something else may be writing too. A path that is missed leaves its change with the turn,
//! so only the forms that leave no doubt are read.

use std::path::PathBuf;

use bundle::{internal::quotation, transcript::ToolCall};
use serde_json::Value;

const EDITING_TOOLS: [&str; 3] = ["edit", "write", "replace"];
const PATH_ARGUMENTS: [&str; 4] = ["file_path", "filePath", "path", "notebook_path"];
const COMMAND_ARGUMENTS: [&str; 2] = ["command", "cmd"];
const PATCH_HEADERS: [&str; 4] = ["*** Add File: ", "*** Update File: ", "*** Delete File: ", "*** Move to: "];

pub(super) fn written_by(call: ToolCall<'_>) -> Vec<PathBuf> {
    let (name, arguments) = (call.name.to_lowercase(), call.parse_arguments::<Value>().unwrap_or_default());
    let mut paths = Vec::new();
    if EDITING_TOOLS.iter().any(|word| name.contains(word)) && arguments["command"] != "view" {
        paths.extend(PATH_ARGUMENTS.iter().filter_map(|key| arguments[key].as_str()).map(PathBuf::from));
    } else if name.contains("patch") || call.arguments.contains("apply_patch") {
        for text in quotation::candidates(call.arguments) {
            // Codex gives its patch as a string within JavaScript.
            let lines = text.lines().flat_map(|line| line.split("\\n"));
            let headers = lines.filter_map(|line| PATCH_HEADERS.iter().find_map(|header| line.strip_prefix(header)));
            paths.extend(headers.map(|path| PathBuf::from(path.trim())));
        }
    } else {
        paths.extend(COMMAND_ARGUMENTS.iter().filter_map(|key| arguments[key].as_str()).flat_map(redirected));
    }
    paths
}

/// The plain words after `>` and `>>`, outside of quotes, up to anything that changes how the rest is read.
fn redirected(command: &str) -> Vec<PathBuf> {
    let command = if command.contains("<<") { command.lines().next().unwrap_or_default() } else { command };
    let (mut paths, mut quote, mut characters) = (Vec::new(), None, command.char_indices());
    while let Some((at, character)) = characters.next() {
        match (quote, character) {
            (Some(open), _) if open == character => quote = None,
            (None | Some('"'), '\\') => _ = characters.next(),
            (None, '\'' | '"') => quote = Some(character),
            (None, '#') => break,
            (None, 'c') if command[at..].starts_with("cd ") => break,
            (None, '>') => {
                let word = command[at + 1..].trim_start().split([' ', '\n', ';', '&', '|', ')', '>']).next();
                let is_plain = |word: &&str| word.chars().all(|c| c.is_alphanumeric() || "._-/+@".contains(c));
                paths.extend(word.filter(|word| !word.is_empty()).filter(is_plain).map(PathBuf::from));
            }
            _ => {}
        }
    }
    paths
}

#[cfg(test)]
mod tests {
    use bundle::transcript::{Message, Part, Role};
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_call_that_says_it_writes_a_file_names_it() {
        let patch = "*** Begin Patch\n*** Update File: a.py\n*** Move to: b.py\n@@\n+*** Add File: no\n*** End Patch";
        let cases: [(&str, String, &[&str]); 10] = [
            ("Edit", json!({"file_path": "/w/a"}).to_string(), &["/w/a"]),
            ("Read", json!({"file_path": "/w/a"}).to_string(), &[]),
            ("str_replace_editor", json!({"command": "view", "path": "a"}).to_string(), &[]),
            ("apply_patch", patch.into(), &["a.py", "b.py"]),
            ("exec", format!("await tools.apply_patch({})", json!(patch)), &["a.py", "b.py"]),
            ("Bash", json!({"command": "cat log; echo 1 >a 2>&1 && echo é >> b/c"}).to_string(), &["a", "b/c"]),
            ("Bash", json!({"command": "grep '> log' \"x \\\" > log\" > $out # > log"}).to_string(), &[]),
            ("Bash", json!({"command": "cat > a <<END\n> log\nEND"}).to_string(), &["a"]),
            ("Bash", json!({"command": "cd sub; echo > log"}).to_string(), &[]),
            ("Bash", "not json >".into(), &[]),
        ];
        for (name, arguments, expected) in cases {
            let message = Message::new(Role::Assistant, vec![Part::tool_call("id", name, &arguments)]);
            let expected: Vec<_> = expected.iter().map(PathBuf::from).collect();
            assert_eq!(written_by(message.tool_calls().next().unwrap()), expected, "{arguments}");
        }
    }
}
