//! Which names a root had when the Attempt began.
//!
//! A file's change time tells whether the host has touched it. Only a listing tells that the host has
//! deleted it, or has put another folder in the place of its own.

use std::{
    collections::{HashMap, VecDeque},
    ffi::OsStr,
    hash::{BuildHasher, RandomState},
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread::JoinHandle,
    time::Duration,
};

use bundle::internal::lock;
use rustix::fs::FileType;

use crate::{Result, error::During, node::Nanos, path::RelPath, tree::Tree};

/// A folder as it was.
#[derive(Clone, Copy, Debug)]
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
}

/// The folders that a background scan has reached before the host changed them. Names are kept as
/// hashes, eight bytes each.
#[derive(Debug, Default)]
pub(crate) struct Listing {
    hasher: RandomState,
    folders: Mutex<HashMap<u64, (Seen, Names)>>,
}

type Names = Box<[u64]>;

impl Witness for Listing {
    fn had(&self, path: &RelPath) -> Option<bool> {
        let folders = lock(&self.folders);
        let (_, names) = folders.get(&self.hasher.hash_one(path.parent()?))?;
        Some(names.binary_search(&self.hasher.hash_one(path.name())).is_ok())
    }

    fn folder(&self, path: &RelPath) -> Option<Seen> {
        let folders = lock(&self.folders);
        folders.get(&self.hasher.hash_one(path)).map(|(seen, _)| *seen)
    }
}

/// A scan under way.
struct Scan {
    tree: Tree,
    listing: Arc<Listing>,
    began: Nanos,
    queue: VecDeque<RelPath>,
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
    }

    fn list(&mut self, folder: &RelPath, more: &mut impl FnMut() -> bool) -> Result<bool> {
        let (mut names, mut below, mut whole) = (Vec::new(), Vec::new(), more());
        let hasher = &self.listing.hasher;
        self.tree.scan(folder, |name: &OsStr, kind| {
            names.push(hasher.hash_one(name));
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
            lock(&self.listing.folders).insert(hasher.hash_one(folder), listed);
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
    pub(crate) fn start(root: PathBuf, began: Nanos, listing: Arc<Listing>) -> Result<Self> {
        /// So many names are listed on the spot, which spares a small root the thread and the race.
        const AT_ONCE: usize = 128;
        /// The rest waits so long, in order not to compete with the start of the boundary, or with a short Run.
        const HEAD_START: Duration = Duration::from_millis(50);
        let mut scan = Scan { tree: Tree::observe(&root)?, listing, began, queue: [RelPath::default()].into() };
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
