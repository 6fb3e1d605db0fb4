//! Checks that a [`Source`] keeps the promises that a Dataset relies on.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::time::Duration;

use super::{Source, SourceItem};
use crate::dataset::background;

/// The promise that was broken, and what happened.
type Violation = String;

/// Checks a [`Source`] that starts empty. It needs the feature `dataset`.
///
/// `set(name, bytes)` must store an item under a name such as `a.json`, replacing what was there,
/// or remove it when `bytes` is `None`. Like the Source's methods, it may block.
///
/// ```
/// use pchronicle_core::{conformance, source::FileSource};
///
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// let folder = tempfile::tempdir()?;
/// let root = folder.path().to_owned();
/// conformance::source(FileSource::new(&root), move |name, bytes| match bytes {
///     Some(bytes) => std::fs::write(root.join(name), bytes),
///     None => std::fs::remove_file(root.join(name)),
/// })
/// .await;
/// # Ok(()) }
/// ```
///
/// # Panics
/// With the promise that the Source broke, and what happened.
pub async fn source(
    source: impl Source + 'static,
    set: impl FnMut(&str, Option<&[u8]>) -> io::Result<()> + Send + 'static,
) {
    let suite = move || Ok(Suite { source, set, expected: BTreeMap::new() }.run());
    if let Err(violation) = background::run(suite).await.map_err(broke("the suite can start")).flatten() {
        panic!("the Source breaks the promise that {violation}");
    }
}

fn broke<E: std::fmt::Display>(promise: &'static str) -> impl Fn(E) -> Violation {
    move |found| format!("{promise}: {found}")
}

fn require(holds: bool, promise: &'static str, found: impl std::fmt::Debug) -> Result<(), Violation> {
    holds.then_some(()).ok_or_else(|| format!("{promise}: {found:?}"))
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
        let first = self.add("a.json", b"[1]")?;
        let path = first.path.clone();
        self.add("empty.json", b"")?;
        self.add("large.jsonl", &large)?;
        self.add("na\u{ef}ve name.json", b"\xff\0 is not UTF-8")?;

        for bytes in [&b"[2]"[..], b"[2]\n[3]\n", b"[]"] {
            let earlier = self.settled(&path)?.unwrap_or_else(|| first.clone());
            self.set("a.json", Some(bytes))?;
            self.expected.insert(path.clone(), bytes.to_vec());
            let after = self.settled(&path)?.and_then(|item| item.version);
            require(after.is_none() || after != earlier.version, "a version changes whenever the bytes do", &after)?;
            let now = self.source.version(&earlier).map_err(broke("a listed item has a version, or none"))?;
            require(now.is_none() || now != earlier.version, "`version` is the present one, not the listed one", &now)?;
            self.check_all()?;
        }

        self.set("a.json", None)?;
        self.expected.remove(&path);
        self.check_all()?;
        let gone = read(&self.source, &first).map(|bytes| bytes.len()).map_err(|error| error.kind());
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

    fn add(&mut self, name: &str, bytes: &[u8]) -> Result<SourceItem, Violation> {
        self.set(name, Some(bytes))?;
        let mut new = self.list()?;
        new.retain(|item| !self.expected.contains_key(&item.path));
        require(new.len() == 1, "a new item is listed once, and the others keep their paths", &new)?;
        self.expected.insert(new[0].path.clone(), bytes.to_vec());
        self.check_all()?;
        Ok(new.remove(0))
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
    let bytes = read(source, item).map_err(broke("a listed item can be read"))?;
    require(bytes == expected, "an item reads back byte for byte", item)?;
    require(item.bytes.is_none_or(|size| size == bytes.len() as u64), "a listed size is true", item)?;
    let version = source.version(item).map_err(broke("a listed item has a version, or none"))?;
    let agrees = item.version.is_none() || item.version == version;
    require(agrees, "`version` agrees with `list` while the bytes stay the same", (item, version))
}

fn read(source: &impl Source, item: &SourceItem) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.open(item)?.read_to_end(&mut bytes)?;
    Ok(bytes)
}
