//! The examples' flags and subcommands.

use std::collections::BTreeSet;

use super::Set;
use crate::programs::{example, stdout};

/// Adds a line for `command`, such as `review apply`, and for each flag and subcommand that its help offers.
fn offered(command: &str, lines: &mut BTreeSet<String>) {
    let mut words = command.split(' ');
    let help = stdout(example(words.next().unwrap()).args(words).arg("--help"));
    lines.insert(command.to_owned());
    let mut section = "";
    for line in help.lines().filter(|line| !line.is_empty()) {
        let entry = line.trim_start();
        let names = entry.split("  ").next().unwrap();
        match line.len() - entry.len() {
            0 => section = line,
            2 if section == "Commands:" && names != "help" => offered(&format!("{command} {names}"), lines),
            2..=6 if entry.starts_with('-') => {
                let flags = names.split([' ', ',', '[', '=', '.']).filter(|word| word.starts_with('-'));
                lines.extend(
                    flags.filter(|flag| !["-h", "--help"].contains(flag)).map(|flag| format!("{command} {flag}")),
                );
            }
            _ => {}
        }
    }
}

pub(super) fn write(site: &Set) {
    let mut lines = BTreeSet::new();
    for target in include_str!("../../../Cargo.toml").split("[[example]]").skip(1) {
        offered(target.split('"').nth(1).unwrap(), &mut lines);
    }
    site.write("set/flags.txt", lines.into_iter().map(|line| line + "\n").collect::<String>());
}

pub(super) async fn every_flag_is_still_offered(set: Set) {
    let (promised, mut lines) = (set.read("flags.txt"), BTreeSet::new());
    promised.lines().filter(|line| !line.contains(' ')).for_each(|program| offered(program, &mut lines));
    assert!(lines.contains("run --workspace") && lines.contains("review apply"), "the help was not understood");
    let gone: Vec<_> = promised.lines().filter(|line| !lines.contains(*line)).collect();
    assert!(gone.is_empty(), "no longer offered: {gone:?}");
}
