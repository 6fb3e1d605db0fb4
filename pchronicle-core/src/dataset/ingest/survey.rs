//! Sorts what was listed into items to read, databases of logs, and side files, by asking the formats.

use std::collections::HashMap;

use crate::dataset::source::{FileSource, Source, SourceItem, StoredLogs, Walk, spell};
use crate::format::{FileRole, ListedFile, Registry};

/// An item to read, with the role that its place gives it. One that was named outright has none.
pub(super) struct Listed<'a> {
    pub(super) source: &'a dyn Source,
    pub(super) item: SourceItem,
    pub(super) role: Option<FileRole>,
}

#[derive(Default)]
pub(super) struct Survey<'a> {
    pub(super) listed: Vec<Listed<'a>>,
    pub(super) stores: Vec<StoredLogs>,
    pub(super) side_files: Vec<String>,
    pub(super) ignored: Vec<String>,
}

impl<'a> Survey<'a> {
    pub(super) fn add_walk(&mut self, formats: &Registry, files: &'a FileSource, walk: Walk) {
        let Walk { root, items, ignored, links, .. } = walk;
        if let [item] = &items[..]
            && item.path == root
        {
            if !self.add_store(formats, files, &root) {
                // A shell's `*.jsonl` names empty sessions too.
                let role = roles(formats, &root, [&*root]).pop().filter(|role| *role == FileRole::Log);
                self.listed.push(Listed { source: files, item: item.clone(), role });
            }
            return;
        }
        let paths = items.iter().map(|item| &item.path).chain(&ignored);
        let mut roles = roles(formats, &root, paths.map(|path| found_at(&links, path)));
        let others = roles.split_off(items.len());
        self.add_items(files, items, roles);
        for (path, role) in ignored.into_iter().zip(others) {
            match role {
                FileRole::Store if self.add_store(formats, files, &path) => {}
                FileRole::Side | FileRole::Stray => self.side_files.push(path),
                _ => self.ignored.push(path),
            }
        }
    }

    pub(super) fn add_source(&mut self, formats: &Registry, source: &'a dyn Source, items: Vec<SourceItem>) {
        let roles = roles(formats, &source.name(), items.iter().map(|item| &*item.path));
        self.add_items(source, items, roles);
    }

    fn add_items(&mut self, source: &'a dyn Source, items: Vec<SourceItem>, roles: Vec<FileRole>) {
        for (item, role) in items.into_iter().zip(roles) {
            match role {
                FileRole::Side => self.side_files.push(item.path),
                role => self.listed.push(Listed { source, item, role: Some(role) }),
            }
        }
    }

    /// Says whether a format took the file for its database.
    fn add_store(&mut self, formats: &Registry, files: &FileSource, path: &str) -> bool {
        let real = files.real(path);
        let real = real.canonicalize().unwrap_or(real);
        let store = formats.formats().find_map(|format| format.open_store(&real).transpose());
        store.map(|store| self.stores.push(StoredLogs::new(spell(&real), store))).is_some()
    }
}

/// Settings are often links into a folder of dotfiles, and only the link's place says what they are.
fn found_at<'p>(links: &'p HashMap<String, String>, path: &'p str) -> &'p str {
    links.get(path).map_or(path, String::as_str)
}

fn roles<'p>(formats: &Registry, root: &str, paths: impl IntoIterator<Item = &'p str>) -> Vec<FileRole> {
    let mut files: Vec<_> = paths.into_iter().map(ListedFile::new).collect();
    formats.formats().for_each(|format| format.survey(root, &mut files));
    files.iter().map(ListedFile::role).collect()
}
