//! Checks that a [`Source`] keeps the promises that a Dataset relies on.
//!
//! ```
//! use pchronicle_core::Files;
//! use pchronicle_core::source::conformance;
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let folder = tempfile::tempdir()?;
//! let root = folder.path().to_owned();
//! conformance::check(Files::new(&root), move |name, bytes| match bytes {
//!     Some(bytes) => std::fs::write(root.join(name), bytes),
//!     None => std::fs::remove_file(root.join(name)),
//! })
//! .await?;
//! # Ok(()) }
//! ```

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::time::Duration;

use super::{Source, SourceItem};
use crate::dataset::background;

/// A promise that a Source broke.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[error("{promise}: {found}")]
pub struct Violation {
    /// What a Source must do.
    pub promise: &'static str,
    /// What happened.
    pub found: String,
}

/// Runs the suite on a Source that starts empty.
///
/// `set(name, bytes)` must store an item under a name such as `a.json`, replacing what was there,
/// or remove it when `bytes` is `None`. Like the Source's methods, it may block.
pub async fn check(
    source: impl Source + 'static,
    set: impl FnMut(&str, Option<&[u8]>) -> io::Result<()> + Send + 'static,
) -> Result<(), Violation> {
    let suite = move || Ok(Suite { source, set, expected: BTreeMap::new() }.run());
    background::run(suite).await.map_err(broke("the suite can start"))?
}

fn broke<E: ToString>(promise: &'static str) -> impl Fn(E) -> Violation {
    move |found| Violation { promise, found: found.to_string() }
}

fn require(holds: bool, promise: &'static str, found: impl std::fmt::Debug) -> Result<(), Violation> {
    holds.then_some(()).ok_or_else(|| Violation { promise, found: format!("{found:?}") })
}

struct Suite<S, F> {
    source: S,
    set: F,
    /// The bytes that each path should give.
    expected: BTreeMap<String, Vec<u8>>,
}

impl<S: Source, F: FnMut(&str, Option<&[u8]>) -> io::Result<()>> Suite<S, F> {
    fn run(mut self) -> Result<(), Violation> {
        self.check_all()?;
        let large: Vec<u8> = (0..6 << 20).map(|at| (at % 251) as u8).collect();
        let path = self.add("a.json", b"[1]")?;
        self.add("empty.json", b"")?;
        self.add("large.jsonl", &large)?;
        self.add("na\u{ef}ve name.json", b"\xff\0 is not UTF-8")?;

        for bytes in [&b"[2]"[..], b"[2]\n[3]\n", b"[]"] {
            let before = self.settled(&path)?.and_then(|item| item.version);
            self.set("a.json", Some(bytes))?;
            self.expected.insert(path.clone(), bytes.to_vec());
            let after = self.settled(&path)?.and_then(|item| item.version);
            require(after.is_none() || after != before, "a version changes whenever the bytes do", &after)?;
            self.check_all()?;
        }

        self.set("a.json", None)?;
        self.expected.remove(&path);
        self.check_all()?;
        let gone = read(&self.source, &path).map(|bytes| bytes.len()).map_err(|error| error.kind());
        require(gone == Err(io::ErrorKind::NotFound), "opening a removed item gives NotFound", gone)
    }

    fn set(&mut self, name: &str, bytes: Option<&[u8]>) -> Result<(), Violation> {
        (self.set)(name, bytes).map_err(broke("`set` works"))
    }

    fn list(&self) -> Result<Vec<SourceItem>, Violation> {
        let mut items = self.source.list().map_err(broke("listing works"))?;
        items.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(items)
    }

    /// The item, once a Source that withholds the versions of fresh items has had time to give one.
    fn settled(&self, path: &str) -> Result<Option<SourceItem>, Violation> {
        std::thread::sleep(Duration::from_millis(30));
        Ok(self.list()?.into_iter().find(|item| item.path == path))
    }

    fn add(&mut self, name: &str, bytes: &[u8]) -> Result<String, Violation> {
        self.set(name, Some(bytes))?;
        let mut new = self.list()?;
        new.retain(|item| !self.expected.contains_key(&item.path));
        require(new.len() == 1, "a new item is listed once, and the others keep their paths", &new)?;
        self.expected.insert(new[0].path.clone(), bytes.to_vec());
        self.check_all()?;
        Ok(new.remove(0).path)
    }

    fn check_all(&self) -> Result<(), Violation> {
        let items = self.list()?;
        let paths = items.iter().map(|item| &item.path);
        require(paths.eq(self.expected.keys()), "each item is listed once, under a lasting path", &items)?;
        let Self { source, expected, .. } = self;
        // Each item is read by two threads at once, as it may be in an ingest.
        let checks =
            background::each(items.iter().chain(&items), |item| Ok(check_item(source, item, &expected[&item.path])));
        checks.map_err(broke("items can be read at once"))?.into_iter().collect()
    }
}

fn check_item(source: &impl Source, item: &SourceItem, expected: &[u8]) -> Result<(), Violation> {
    let absolute = item.path.starts_with('/') || item.path.contains(':');
    require(absolute, "a path is absolute, or has a scheme", item)?;
    let bytes = read(source, &item.path).map_err(broke("a listed item can be read"))?;
    require(bytes == expected, "an item reads back byte for byte", item)?;
    require(item.bytes.is_none_or(|size| size == bytes.len() as u64), "a listed size is true", item)?;
    let version = source.version(&item.path).map_err(broke("a listed item has a version, or none"))?;
    let agrees = item.version.is_none() || item.version == version;
    require(agrees, "`version` agrees with `list` while the bytes stay the same", (item, version))
}

fn read(source: &impl Source, path: &str) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.open(path)?.read_to_end(&mut bytes)?;
    Ok(bytes)
}
