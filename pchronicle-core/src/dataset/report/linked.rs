//! Writing a report's page, and the trajectory pages that it links to.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use bundle::Digest;

use super::page::page_name;
use super::trajectory::{PageOptions, Pages};
use crate::dataset::error::{Error, Result};
use crate::dataset::progress::{Job, Meter, Phase};
use crate::dataset::tables::Tables;

/// The runs whose pages a report expects in one folder.
pub(super) struct Linked {
    pub(super) tables: Tables,
    pub(super) options: PageOptions,
    /// Relative to the report.
    pub(super) folder: String,
    pub(super) runs: BTreeSet<String>,
}

/// The linked pages go first, so that the report never leads to a page that is missing.
pub(super) fn write_html(file: PathBuf, html: String, linked: Vec<Linked>) -> Job<()> {
    Job::new(move |meter| {
        pages(file.parent().unwrap_or(&file), &linked, meter)?;
        // Such as /dev/stdout, which must not be replaced.
        if file.symlink_metadata().is_ok_and(|found| !found.is_file()) {
            return fs::write(&file, html).map_err(|error| Error::storage(file.display(), error));
        }
        write(&file, &html)
    })
}

pub(super) fn write_pages(beside: PathBuf, linked: Vec<Linked>) -> Job<()> {
    Job::new(move |meter| pages(&beside, &linked, meter))
}

fn pages(beside: &Path, linked: &[Linked], meter: &Meter) -> Result<()> {
    meter.start(Phase::Writing, linked.iter().map(|it| it.runs.len() as u64).sum());
    let mut written = HashMap::new();
    for Linked { tables, options, folder, runs } in linked.iter().filter(|it| !it.runs.is_empty()) {
        let (pages, folder) = (Pages::new(tables, options, meter)?, beside.join(folder));
        for run_key in runs {
            let (file, html) = (folder.join(page_name(run_key)), pages.html(run_key, meter)?);
            let digest = Digest::of(html.as_bytes());
            if *written.entry(file.clone()).or_insert(digest) != digest {
                let reason = format!("the sides show run {run_key} differently, so each needs a folder of its own");
                return Err(Error::invalid("pages", reason));
            }
            write(&file, &html)?;
            meter.advance(1)?;
        }
    }
    Ok(())
}

/// Writes a private file, which takes its name only when it is whole. A link of that name is replaced, not followed.
fn write(file: &Path, text: &str) -> Result<()> {
    let write = || -> io::Result<()> {
        let file = std::path::absolute(file)?;
        let folder = file.parent().unwrap_or(&file);
        fs::create_dir_all(folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(text.as_bytes())?;
        Ok(draft.persist(file).map(drop)?)
    };
    write().map_err(|error| Error::storage(file.display(), error))
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_page_replaces_a_link_and_leaves_its_target() {
        let folder = tempfile::tempdir().unwrap();
        let (page, target) = (folder.path().join("page.html"), folder.path().join("target"));
        fs::write(&target, "kept").unwrap();
        std::os::unix::fs::symlink(&target, &page).unwrap();
        write(&page, "new").unwrap();
        assert_eq!([page, target].map(|file| fs::read_to_string(file).unwrap()), ["new", "kept"]);
    }

    #[test]
    fn a_page_makes_its_folder() {
        let folder = tempfile::tempdir().unwrap();
        let page = folder.path().join("reports/today/page.html");
        write(&page, "new").unwrap();
        assert_eq!(fs::read_to_string(page).unwrap(), "new");
    }
}
