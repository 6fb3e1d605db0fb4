//! Keeps the named keys of a settings file, and drops all others.

use std::{io, path::Path};

// Unlike JSON's own, these tables keep their order, by which opencode ranks its permissions.
use serde_yaml_ng::{Mapping, Value};

fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

/// The file with only these keys, in the format that its name says.
pub(super) fn keep(path: &Path, contents: &[u8], keys: &[String]) -> io::Result<String> {
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(contents);
    if is_damaged {
        return Err(invalid("it is not UTF-8"));
    }
    let paths: Vec<Vec<&str>> = keys.iter().map(|key| key.split('.').collect()).collect();
    let paths: Vec<&[&str]> = paths.iter().map(Vec::as_slice).collect();
    let kept = |settings: Value| match settings {
        Value::Null => Ok(Mapping::new()),
        Value::Mapping(settings) => Ok(select(settings, &paths)),
        _ => Err(invalid("it holds no table of settings")),
    };
    match path.to_string_lossy().rsplit('.').next() {
        Some("json" | "jsonc") => {
            let settings: Option<Value> =
                jsonc_parser::parse_to_serde_value(&text, &Default::default()).map_err(invalid)?;
            serde_json::to_string_pretty(&kept(settings.unwrap_or_default())?).map_err(invalid)
        }
        Some("toml") => {
            // The parser's whole message quotes the line, which may hold a key.
            let line = |at: usize| text.as_bytes().iter().take(at).filter(|byte| **byte == b'\n').count() + 1;
            let settings = toml::from_str(&text).map_err(|cause: toml::de::Error| {
                invalid(format!("{} at line {}", cause.message(), line(cause.span().map_or(0, |span| span.start))))
            })?;
            toml::to_string(&kept(settings)?).map_err(invalid)
        }
        Some("yml" | "yaml") => {
            serde_yaml_ng::to_string(&kept(serde_yaml_ng::from_str(&text).map_err(invalid)?)?).map_err(invalid)
        }
        Some("env") => {
            let is_kept = |line: &&str| {
                let name = line.split('=').next().unwrap_or_default().split_whitespace().collect::<Vec<_>>();
                matches!(name[..], [name] | ["export", name] if keys.iter().any(|key| key == name))
            };
            Ok(text.lines().filter(is_kept).flat_map(|line| [line, "\n"]).collect())
        }
        _ => Err(invalid("its name does not end in .json, .jsonc, .toml, .yml, .yaml or .env")),
    }
}

fn select(settings: Mapping, paths: &[&[&str]]) -> Mapping {
    let kept = settings.into_iter().filter_map(|(key, value)| {
        let matching =
            paths.iter().filter_map(|path| path.split_first()).filter(|(first, _)| **first == "*" || key == **first);
        let within: Vec<&[&str]> = matching.map(|(_, rest)| rest).collect();
        match value {
            whole if within.iter().any(|rest| rest.is_empty()) => Some((key, whole)),
            Value::Mapping(table) => {
                Some(select(table, &within)).filter(|it| !it.is_empty()).map(|it| (key, it.into()))
            }
            _ => None,
        }
    });
    kept.collect()
}
