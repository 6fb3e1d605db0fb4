//! The host's git identity. The rest of its git settings can hold tokens, and stays outside.

use std::path::Path;

/// A settings file with only the `name` and `email` of the `[user]` section, if the home has them.
pub(super) fn settings(home: &Path) -> Option<String> {
    let mut kept = String::new();
    for file in [".config/git/config", ".gitconfig"] {
        let mut in_user = false;
        for line in std::fs::read_to_string(home.join(file)).unwrap_or_default().lines().map(str::trim) {
            let key = line.split('=').next().unwrap_or_default().trim().to_ascii_lowercase();
            if line.starts_with('[') {
                in_user = key.starts_with("[user]");
            } else if in_user && matches!(&*key, "name" | "email") && !line.ends_with('\\') {
                kept += &format!("\t{line}\n");
            }
        }
    }
    (!kept.is_empty()).then(|| format!("[user]\n{kept}"))
}
