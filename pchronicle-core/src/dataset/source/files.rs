//! Files and folders on this machine.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::{Source, SourceItem};
use crate::dataset::background::lock;
use crate::dataset::log;
use crate::dataset::open::MARKER;
use crate::dataset::store::LOG;

/// A file, or the trajectory files anywhere under a folder.
///
/// In a folder it takes the files named `*.json`, `*.jsonl` or `*.ndjson`, with or without `.gz`
/// or `.zst`, and passes over `.git`, Datasets, Bundles and links to folders.
/// [`Ingest::path`](crate::Ingest::path) reads the same files, and Bundles too. This type is for
/// a Source of your own to wrap.
#[derive(Debug)]
pub struct FileSource {
    root: PathBuf,
    /// The real names of the listed files whose names are not UTF-8.
    unspeakable: Mutex<HashMap<String, PathBuf>>,
}

/// What is under a path.
#[derive(Default)]
pub(crate) struct Walk {
    /// The path, as its items' paths spell it.
    pub(crate) root: String,
    pub(crate) items: Vec<SourceItem>,
    pub(crate) bundles: Vec<PathBuf>,
    pub(crate) ignored: Vec<String>,
    /// For each item that was reached through a link, where the link is.
    pub(crate) links: HashMap<String, String>,
}

/// Whether a file in a folder or a bucket is worth reading, by its name.
pub(super) fn is_candidate(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let name = name.strip_suffix(".gz").or(name.strip_suffix(".zst")).unwrap_or(&name);
    [".json", ".jsonl", ".ndjson"].iter().any(|extension| name.ends_with(extension))
}

impl FileSource {
    /// The file or folder at `path`. A file that is named outright is read whatever its name.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { root: path.into(), unspeakable: Mutex::default() }
    }

    pub(crate) fn walk(&self) -> io::Result<Walk> {
        let root = self.root.canonicalize()?;
        let metadata = root.metadata()?;
        let mut walk = Walk { root: spell(&root), ..Walk::default() };
        if metadata.is_file() {
            walk.items.push(self.item(&root, Some(&metadata)));
            return Ok(walk);
        }
        if !metadata.is_dir() {
            return Err(io::Error::other("it is neither a regular file nor a folder"));
        }
        if is_dataset(&root) {
            return Err(io::Error::other("it is a Dataset, and not a folder of trajectories"));
        }
        let mut folders = Vec::new();
        self.visit(&root, &mut walk, &mut folders)?;
        while let Some(folder) = folders.pop() {
            match self.visit(&folder, &mut walk, &mut folders) {
                // Opening the folder as an item fails in the same way, which sets it aside by name.
                Err(error) if error.kind() != io::ErrorKind::NotFound => walk.items.push(self.item(&folder, None)),
                _ => {}
            }
        }
        walk.items.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        walk.items.dedup_by(|a, b| a.path == b.path);
        walk.ignored.sort_unstable();
        Ok(walk)
    }

    fn visit(&self, folder: &Path, walk: &mut Walk, folders: &mut Vec<PathBuf>) -> io::Result<()> {
        let entries = fs::read_dir(folder)?.map(|entry| entry.map(|entry| (entry.file_name(), entry)));
        let entries = entries.collect::<io::Result<Vec<_>>>()?;
        let has = |wanted: &str| entries.iter().any(|(name, _)| name == wanted);
        if has("events.jsonl") && is_bundle(folder) {
            walk.bundles.push(folder.to_owned());
            return Ok(());
        }
        if has(MARKER) && is_dataset(folder) {
            return Ok(());
        }
        for (name, entry) in entries {
            let (path, kind) = (entry.path(), entry.file_type()?);
            if kind.is_dir() {
                folders.extend((name != ".git").then_some(path));
                continue;
            }
            if !is_candidate(&name.to_string_lossy()) {
                walk.ignored.push(spell(&path));
                continue;
            }
            // A file has one identity however it is reached, so that it counts once.
            let (path, metadata) = match kind.is_symlink() {
                true => {
                    let target = path.canonicalize().unwrap_or_else(|_| path.clone());
                    walk.links.insert(spell(&target), spell(&path));
                    (target, path.metadata())
                }
                false => (path, entry.metadata()),
            };
            match metadata {
                Ok(metadata) if !metadata.is_file() => walk.ignored.push(spell(&path)),
                metadata => walk.items.push(self.item(&path, metadata.as_ref().ok())),
            }
        }
        Ok(())
    }

    fn item(&self, path: &Path, metadata: Option<&Metadata>) -> SourceItem {
        let name = spell(path);
        if path.to_str().is_none() {
            lock(&self.unspeakable).insert(name.clone(), path.to_owned());
        }
        SourceItem { path: name, version: metadata.and_then(version), bytes: metadata.map(Metadata::len) }
    }

    pub(crate) fn real(&self, path: &str) -> PathBuf {
        lock(&self.unspeakable).get(path).cloned().unwrap_or_else(|| path.into())
    }
}

fn is_dataset(folder: &Path) -> bool {
    let is_commit = |entry: fs::DirEntry| {
        let path = format!("{LOG}/{}", entry.file_name().display());
        log::sequence_of(&path).is_some_and(|sequence| log::path(sequence) == path)
    };
    folder.join(MARKER).is_file() && fs::read_dir(folder.join(LOG)).is_ok_and(|log| log.flatten().any(is_commit))
}

/// A Bundle that is damaged or unsealed is still one, and its journal is no trajectory file.
fn is_bundle(folder: &Path) -> bool {
    let mut start = Vec::new();
    let journal = folder.join("events.jsonl");
    let read =
        journal.is_file() && File::open(journal).and_then(|file| file.take(4096).read_to_end(&mut start)).is_ok();
    (read && memchr::memmem::find(&start, b"\"attempt.created\"").is_some())
        || (folder.join("manifest.json").is_file() && folder.join("blobs").is_dir())
}

/// The path as text, with each byte that is not UTF-8 as `\xNN`.
pub(crate) fn spell(path: &Path) -> String {
    let mut text = String::new();
    for chunk in path.as_os_str().as_encoded_bytes().utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

fn version(metadata: &Metadata) -> Option<String> {
    let modified = metadata.modified().ok()?.duration_since(UNIX_EPOCH).unwrap_or_default();
    #[cfg(unix)]
    let (inode, changed) = {
        use std::os::unix::fs::MetadataExt;
        // Unlike the time of modification, this one cannot be set back.
        (metadata.ino(), Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32))
    };
    #[cfg(not(unix))]
    let (inode, changed) = (0, modified);
    // A file can change again within the same tick of its file system's clock, unseen.
    let tick = Duration::from_millis(if changed.subsec_nanos() == 0 { 2000 } else { 12 });
    let now = SystemTime::now().duration_since(UNIX_EPOCH).ok()?;
    let settled = now.abs_diff(changed) > tick;
    settled.then(|| format!("{:x}-{inode:x}-{:x}-{:x}", metadata.len(), modified.as_nanos(), changed.as_nanos()))
}

impl Source for FileSource {
    fn name(&self) -> String {
        spell(&self.root)
    }

    fn list(&self) -> io::Result<Vec<SourceItem>> {
        Ok(self.walk()?.items)
    }

    fn open(&self, item: &SourceItem) -> io::Result<Box<dyn Read + Send + '_>> {
        Ok(Box::new(File::open(self.real(&item.path))?))
    }

    fn version(&self, item: &SourceItem) -> io::Result<Option<String>> {
        Ok(version(&self.real(&item.path).metadata()?))
    }
}
