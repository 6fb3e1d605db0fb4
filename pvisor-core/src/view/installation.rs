//! Finds where an agent's program is installed.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read},
    path::{Path, PathBuf},
};

use super::{Env, links::Links, toolchains};

/// A program that a Run must be able to start.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Program<'a> {
    pub(crate) path: &'a Path,
    /// Where it installs itself or its tools.
    pub(crate) folders_in_home: &'a [PathBuf],
}

/// The real paths to show: the program's packages or its Python environment, or else the one file, since the folder
/// that holds a lone binary may hold anything.
pub(super) fn find(program: Program<'_>, home: &Path, staged: &[PathBuf], links: &mut Links) -> Vec<PathBuf> {
    let Some(real) = links.follow_outside(program.path, staged) else { return Vec::new() };
    let own = program.folders_in_home.iter().filter_map(|folder| links.follow_outside(&home.join(folder), staged));
    let mut found: Vec<PathBuf> = own.filter(|folder| !home.starts_with(folder)).collect();
    found.push(packages_of(&real));
    for wrapped in wrapped(&real, program.path, home) {
        found.extend(links.follow_outside(&wrapped, staged).filter(|it| *it != real).map(|it| packages_of(&it)));
    }
    let is_environment = |prefix: &&Path| ["pyvenv.cfg", "conda-meta"].iter().any(|mark| prefix.join(mark).exists());
    for file in [interpreter(&real), Some(real)].into_iter().flatten() {
        if let Some(prefix) = file.ancestors().nth(2).filter(is_environment) {
            let env = Env::from([("PATH".into(), prefix.join("bin").into())]);
            found.extend(toolchains::find(&env, home, staged, links));
        }
    }
    found.sort();
    found
}

/// The outermost `node_modules` that holds a file, or else the file.
fn packages_of(file: &Path) -> PathBuf {
    file.ancestors().filter(|folder| folder.ends_with("node_modules")).last().unwrap_or(file).to_owned()
}

/// The paths in a short script that end in the program's own name, as in a wrapper that the user wrote.
fn wrapped(script: &Path, program: &Path, home: &Path) -> Vec<PathBuf> {
    const LONGEST: u64 = 4096;
    let is_short = script.metadata().is_ok_and(|found| found.len() <= LONGEST);
    let text = is_short.then(|| std::fs::read_to_string(script).ok()).flatten().unwrap_or_default();
    let paths = text.split([' ', '\t', '\n', '"', '\'', '=', ';']).map(Path::new).map(|path| {
        let within = ["~", "$HOME", "${HOME}"].iter().find_map(|start| path.strip_prefix(start).ok());
        within.map_or(path.to_owned(), |within| home.join(within))
    });
    paths.filter(|path| path.is_absolute() && path.file_stem() == program.file_stem() && path.is_file()).collect()
}

/// The program that a script's first line names.
fn interpreter(script: &Path) -> Option<PathBuf> {
    const LONGEST: u64 = 256;
    let line = BufReader::new(File::open(script).ok()?.take(LONGEST)).lines().next()?.ok()?;
    line.strip_prefix("#!")?.split_whitespace().next().map(PathBuf::from)
}
