//! Writes the shell scripts that add a profile's arguments to its program's command line.
//!
//! They are scripts, and not a change to the host's command, so that the arguments are there too when a shell line, a
//! test runner or the agent itself starts the program.

use std::{collections::BTreeSet, fmt::Write, os::unix::ffi::OsStrExt, path::Path};

use super::{
    profile::Profile,
    template::{Piece, pieces},
};

/// The name of the script that takes a program and its arguments.
pub(super) const LAUNCH: &str = "launch";

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

fn word(template: &str) -> String {
    let parts = pieces(template).into_iter().map(|piece| match piece {
        Piece::Text(text) => quoted(text),
        Piece::Variable(name) => format!("\"${name}\""),
    });
    Some(parts.collect::<String>()).filter(|word| !word.is_empty()).unwrap_or_else(|| quoted(""))
}

/// The script [`LAUNCH`].
pub(super) fn launch(profile: &Profile) -> Vec<u8> {
    let groups = &profile.args;
    let mut script = String::from("#!/bin/sh\npvisor_program=$1\nshift\n");
    for (option, value) in &profile.forced_options {
        let (option, value) = (quoted(option), word(value));
        let _ = writeln!(
            script,
            r#"pvisor_last=
for pvisor_word; do
    case $pvisor_last in
        --) ;;
        {option}) pvisor_word={value} pvisor_last=;;
        *) pvisor_last=$pvisor_word; case $pvisor_word in {option}=*) pvisor_word={option}={value};; esac;;
    esac
    shift
    set -- "$@" "$pvisor_word"
done"#
        );
    }
    // All groups are judged by the caller's own arguments, before any is added.
    for (index, group) in groups.iter().enumerate() {
        let _ = writeln!(script, "pvisor_add{index}=yes");
        let names = group.add.iter().flat_map(|template| pieces(template)).filter_map(|piece| match piece {
            Piece::Variable(name) => Some(name),
            Piece::Text(_) => None,
        });
        for name in names.collect::<BTreeSet<_>>() {
            let _ = writeln!(script, "[ \"${{{name}+set}}\" ] || pvisor_add{index}=");
        }
        if !group.unless.is_empty() {
            let options: Vec<_> = group.unless.iter().map(|option| format!("{0}|{0}=*", quoted(option))).collect();
            let options = options.join("|");
            let _ = writeln!(
                script,
                "for pvisor_word; do case $pvisor_word in --) break;; {options}) pvisor_add{index}=;; esac; done"
            );
        }
    }
    for (index, group) in groups.iter().enumerate().rev() {
        let words: Vec<_> = group.add.iter().map(|template| word(template)).collect();
        let _ = writeln!(script, "[ -z \"$pvisor_add{index}\" ] || set -- {} \"$@\"", words.join(" "));
    }
    (script + "exec \"$pvisor_program\" \"$@\"\n").into_bytes()
}

/// The script that stands first on the `PATH` under the program's name, in a folder beside [`LAUNCH`].
pub(super) fn stand_in(program: &Path) -> Vec<u8> {
    let parts: Vec<&[u8]> = program.as_os_str().as_bytes().split(|byte| *byte == b'\'').collect();
    let head = format!("#!/bin/sh\nexec \"${{0%/*}}/../{LAUNCH}\" '");
    [head.as_bytes(), &parts.join(&br"'\''"[..]), b"' \"$@\"\n"].concat()
}
