//! Reads the commands out of the settings of agents, editors and hook managers.

use serde_json::Value;

use super::shell::{self, Runs};

/// The settings that have commands in them.
pub(super) const FILES: &[&str] = &[
    ".claude/settings.json",
    ".claude/settings.local.json",
    ".codex/config.toml",
    ".codex/hooks.json",
    ".cursor/hooks.json",
    ".cursor/mcp.json",
    ".gemini/settings.json",
    ".lefthook.yaml",
    ".lefthook.yml",
    ".mcp.json",
    ".pre-commit-config.yaml",
    ".vscode/mcp.json",
    TASKS,
    "lefthook-local.yml",
    "lefthook.yaml",
    "lefthook.yml",
    "opencode.json",
    "opencode.jsonc",
];

const TASKS: &str = ".vscode/tasks.json";

/// What one of the [`FILES`] has its tool run unasked. One that does not parse runs nothing.
pub(super) fn runs(name: &str, text: &str) -> Vec<Runs> {
    let text = text.trim_start_matches('\u{feff}');
    let settings: Option<Value> = match name.rsplit('.').next() {
        Some("toml") => toml::from_str(text).ok(),
        Some("yaml" | "yml") => serde_yaml_ng::from_str(text).ok(),
        _ => jsonc_parser::parse_to_serde_value(text, &Default::default()).ok().flatten(),
    };
    let (settings, mut found) = (settings.unwrap_or_default(), Vec::new());
    if name == TASKS {
        on_opening(&settings).into_iter().for_each(|task| collect(task, false, &mut found));
    } else {
        collect(&settings, name.ends_with("mcp.json"), &mut found);
    }
    found
}

/// The tasks that VS Code starts with the folder, and those on which they depend.
fn on_opening(settings: &Value) -> Vec<&Value> {
    let tasks = settings["tasks"].as_array().into_iter().flatten();
    let (mut started, mut rest): (Vec<_>, Vec<_>) = tasks.partition(|task| {
        task["runOptions"]["runOn"].as_str().is_some_and(|when| when.eq_ignore_ascii_case("folderOpen"))
    });
    let mut next = 0;
    while let Some(task) = started.get(next) {
        let needed = words(&task["dependsOn"]);
        started.extend(rest.extract_if(.., |other| needed.iter().any(|label| other["label"] == *label)));
        next += 1;
    }
    started
}

/// A string, or each of a list. VS Code also has strings as the `value` of an object.
fn words(value: &Value) -> Vec<String> {
    let all = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    all.iter().filter_map(|word| word.as_str().or(word["value"].as_str())).map(str::to_owned).collect()
}

fn collect(value: &Value, is_server: bool, found: &mut Vec<Runs>) {
    for key in ["command", "entry", "run", "notify", "apiKeyHelper"] {
        let (command, args) = (words(&value[key]), words(&value["args"]));
        if command.is_empty() {
            continue;
        }
        // A tool takes its command as a line for a shell, or as the first of the words.
        let quoted = args.iter().map(|word| format!(" '{}'", word.replace('\'', r"'\''")));
        let line: String = [command.join(" ").trim_end().to_owned()].into_iter().chain(quoted).collect();
        let all = [command, args].concat();
        let mut runs = if value[key].is_array() || is_server { Runs::of_words(&all) } else { Runs::default() };
        let mut more = Runs::of(&line);
        runs.files.append(&mut more.files);
        runs.folders.append(&mut more.folders);
        if is_server {
            // Servers have launchers of all kinds, and none is a linter.
            let named = all.iter().filter(|word| word.contains(['/', '.'])).filter_map(|word| shell::path(word));
            runs.files.extend(named.map(|path| (path, false)));
        } else if value["language"] == "script" || value["language"] == "unsupported_script" {
            // For pre-commit this is a path, even without a slash.
            runs.files.extend(line.split_whitespace().next().map(|path| (path.to_owned(), false)));
        }
        let directory = all.iter().skip_while(|word| *word != "--directory").nth(1).map(String::as_str);
        let folders = [value["cwd"].as_str(), value["options"]["cwd"].as_str(), value["root"].as_str(), directory];
        runs.folders.extend(folders.into_iter().flatten().filter_map(shell::path));
        found.push(runs);
    }
    match value {
        Value::Array(values) => values.iter().for_each(|value| collect(value, is_server, found)),
        Value::Object(values) => {
            values.iter().for_each(|(key, value)| collect(value, is_server || key.starts_with("mcp"), found));
        }
        _ => {}
    }
}
