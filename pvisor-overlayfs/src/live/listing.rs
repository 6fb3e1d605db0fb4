//! Which names a root had when the Attempt began.
//!
//! A file's change time tells whether the host has touched it. Only a listing tells that the host has
//! deleted it, or has put another folder in the place of its own.

use std::{
    collections::{HashMap, VecDeque},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread::JoinHandle,
    time::Duration,
};

use bundle::internal::lock;
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use crate::{
    Result,
    error::During,
    node::Nanos,
    path::RelPath,
    record::{self, VERSION},
    tree::Tree,
};

/// A folder as it was.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Seen {
    pub(crate) inode: u64,
    pub(crate) mode: u32,
}

/// What is known of a root's state at the start.
pub(crate) trait Witness {
    /// Whether there was anything at `path`, if that is known.
    fn had(&self, path: &RelPath) -> Option<bool>;
    /// The folder that was at `path`, if one is known.
    fn folder(&self, path: &RelPath) -> Option<Seen>;
    /// When that start was, if it can be later than the stage's baseline, as for a fork.
    fn began(&self) -> Option<Nanos>;
}

/// The folders that a background scan has reached before the host changed them. Names are kept as
/// hashes, eight bytes each.
#[derive(Debug, Default)]
pub(crate) struct Listing(Mutex<Listed>);

#[derive(Debug, Default, Serialize, Deserialize)]
struct Listed {
    version: u64,
    began: Option<Nanos>,
    folders: HashMap<u64, (Seen, Box<[u64]>)>,
}

/// The start of the name of a root's listing in the stage.
pub(super) const FILE: &str = "live-listing-";

pub(super) fn file(stage: &Path, root: usize) -> PathBuf {
    stage.join(format!("{FILE}{root}"))
}

fn hash(bytes: &[u8]) -> u64 {
    let digest = blake3::hash(bytes);
    u64::from_le_bytes(std::array::from_fn(|at| digest.as_bytes()[at]))
}

impl Listing {
    /// What a host that died had saved. Where that is missing or torn, nothing is known.
    pub(super) fn load(stage: &Path, root: usize) -> Self {
        let file = file(stage, root);
        let listed = std::fs::read(&file).ok().and_then(|bytes| record::parse(&bytes, &file).ok());
        Self(Mutex::new(listed.unwrap_or_default()))
    }

    fn save(&self, file: &Path) {
        let bytes = serde_json::to_vec(&*lock(&self.0));
        if let Err(cause) = bytes.map_err(Into::into).and_then(|bytes| std::fs::write(file, bytes)) {
            tracing::warn!(%cause, "if the host dies, more of its own changes will count as conflicts");
        }
    }
}

impl Witness for Listing {
    fn had(&self, path: &RelPath) -> Option<bool> {
        let listed = lock(&self.0);
        let (_, names) = listed.folders.get(&hash(path.parent()?.bytes()))?;
        Some(names.binary_search(&hash(path.name().as_bytes())).is_ok())
    }

    fn folder(&self, path: &RelPath) -> Option<Seen> {
        lock(&self.0).folders.get(&hash(path.bytes())).map(|(seen, _)| *seen)
    }

    fn began(&self) -> Option<Nanos> {
        lock(&self.0).began
    }
}

/// A scan under way.
struct Scan {
    tree: Tree,
    listing: Arc<Listing>,
    began: Nanos,
    queue: VecDeque<RelPath>,
    file: PathBuf,
}

impl Scan {
    /// Lists folders until `more`, which is asked at each name, says no. A folder that is cut short stays queued.
    fn run(&mut self, mut more: impl FnMut() -> bool) {
        while let Some(folder) = self.queue.pop_front() {
            // A folder that cannot be listed is one of which nothing is known.
            if !self.list(&folder, &mut more).unwrap_or(true) {
                return self.queue.push_front(folder);
            }
        }
        self.listing.save(&self.file);
    }

    fn list(&mut self, folder: &RelPath, more: &mut impl FnMut() -> bool) -> Result<bool> {
        let (mut names, mut below, mut whole) = (Vec::new(), Vec::new(), more());
        self.tree.scan(folder, |name: &OsStr, kind| {
            names.push(hash(name.as_bytes()));
            if matches!(kind, FileType::Directory | FileType::Unknown) {
                below.push(folder.join(name));
            }
            whole = more();
            whole
        })?;
        if !whole {
            return Ok(false);
        }
        self.queue.extend(below);
        if let Some(meta) = self.tree.stat(folder)?.filter(|meta| meta.is_folder() && meta.stamp.predates(self.began)) {
            names.sort_unstable();
            let listed = (Seen { inode: meta.stamp.inode, mode: meta.mode }, names.into());
            lock(&self.listing.0).folders.insert(hash(folder.bytes()), listed);
        }
        Ok(true)
    }
}

/// The thread that fills a [`Listing`]. Dropping it stops the thread, and waits for that.
#[derive(Debug)]
pub(crate) struct Scanner {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Scanner {
    /// The finished listing is saved as `file`.
    pub(crate) fn start(root: PathBuf, began: Nanos, listing: Arc<Listing>, file: PathBuf) -> Result<Self> {
        /// So many names are listed on the spot, which spares a small root the thread and the race.
        const AT_ONCE: usize = 128;
        /// The rest waits so long, in order not to compete with the start of the boundary, or with a short Run.
        const HEAD_START: Duration = Duration::from_millis(50);
        *lock(&listing.0) = Listed { version: VERSION, began: Some(began), folders: HashMap::new() };
        let mut scan = Scan { tree: Tree::observe(&root)?, listing, began, file, queue: [RelPath::default()].into() };
        let mut budget = 0..AT_ONCE;
        scan.run(|| budget.next().is_some());
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = Arc::clone(&stop);
        let thread = (!scan.queue.is_empty()).then(|| {
            std::thread::Builder::new().name("pvisor-listing".to_owned()).spawn(move || {
                std::thread::park_timeout(HEAD_START);
                scan.run(|| !stopped.load(Ordering::Relaxed));
            })
        });
        Ok(Self { stop, thread: thread.transpose().during("starting to list", || root)? })
    }
}

impl Drop for Scanner {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}
