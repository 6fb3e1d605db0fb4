//! Access to a folder tree that never follows a link, at any depth.

mod entry;

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use cap_fs_ext::DirExt;
use cap_std::{ambient_authority, fs::Dir};
use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags},
    io::Errno,
};

pub(crate) use entry::{finish_file, free_bytes, meta, remove_all, subfolder};

use self::entry::{chmod, handle};
use crate::{
    Result, contents,
    error::{During, found},
    node::{Meta, Node},
    path::{Bytes, RelPath},
};

/// A root, and the folder in it that was used last, which makes a pass in path order cheap.
#[derive(Debug)]
pub(crate) struct Tree {
    path: PathBuf,
    cursor: (RelPath, Arc<Dir>),
    /// The folders above the cursor, from the root down, each with the length of its path. Only some stay open.
    trail: Vec<(usize, Option<Arc<Dir>>)>,
    /// The user whose own files are opened even if their modes forbid it.
    prying: Option<u32>,
    /// Folders that were opened up, with the modes that they get back.
    pried: Vec<(RelPath, Arc<Dir>, u32)>,
}

impl Tree {
    /// A tree in which the user's own unreadable files are made readable for as long as it takes.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let mut tree = Self::observe(path)?;
        let user = rustix::process::geteuid();
        tree.prying = (!user.is_root()).then(|| user.as_raw());
        tree.pry(&RelPath::default(), &Arc::clone(&tree.cursor.1))?;
        Ok(tree)
    }

    /// A tree that reading leaves exactly as it is.
    pub(crate) fn observe(path: &Path) -> Result<Self> {
        let root = Arc::new(Dir::open_ambient_dir(path, ambient_authority()).during("opening", || path)?);
        let cursor = (RelPath::default(), root);
        Ok(Self { path: path.to_owned(), cursor, trail: Vec::new(), prying: None, pried: Vec::new() })
    }

    /// The full path, for messages.
    pub(crate) fn at(&self, path: &RelPath) -> PathBuf {
        if path.is_root() { self.path.clone() } else { self.path.join(path.as_path()) }
    }

    fn pry(&mut self, path: &RelPath, dir: &Arc<Dir>) -> Result<()> {
        let Some(user) = self.prying else { return Ok(()) };
        let meta = meta(dir).during("examining", || self.at(path))?;
        if meta.owner.0 == user && meta.mode & 0o500 != 0o500 {
            chmod(dir, meta.mode | 0o500).during("opening up", || self.at(path))?;
            self.pried.push((path.clone(), Arc::clone(dir), meta.mode));
        }
        Ok(())
    }

    /// The folder at `path`, or `None` if a name on the way is missing, a link or a file.
    pub(crate) fn folder(&mut self, path: &RelPath) -> Result<Option<Arc<Dir>>> {
        while path.after(&self.cursor.0).is_none() {
            self.go_up();
        }
        let rest = path.after(&self.cursor.0).unwrap_or_default();
        for name in Path::new(rest) {
            let next = self.cursor.0.join(name);
            let dir = match self.cursor.1.open_dir_nofollow(name) {
                Err(cause) if is_not_there(&cause) => return Ok(None),
                other => Arc::new(other.during("opening", || self.at(&next))?),
            };
            self.pry(&next, &dir)?;
            self.go_down(next, dir);
        }
        Ok(Some(Arc::clone(&self.cursor.1)))
    }

    /// The deepest folder on the way to `path` that is there, which may be `path` itself.
    pub(crate) fn deepest_folder(&mut self, path: &RelPath) -> Result<RelPath> {
        self.folder(path).map(|_| self.cursor.0.clone())
    }

    /// The nearest folders stay open, and ever fewer of the rest, so a step up is cheap at any depth.
    fn go_down(&mut self, path: RelPath, dir: Arc<Dir>) {
        const NEAR: usize = 16;
        let (above, dir) = std::mem::replace(&mut self.cursor, (path, dir));
        self.trail.push((above.bytes().len(), Some(dir)));
        let depth = self.trail.len() - 1;
        for stride in [1, NEAR, NEAR * NEAR] {
            if let Some(far) = depth.checked_sub(NEAR * stride).filter(|far| far % (NEAR * stride) != 0) {
                self.trail[far].1 = None;
            }
        }
    }

    /// Moves the cursor to the nearest folder above it that is open.
    fn go_up(&mut self) {
        while let Some((length, dir)) = self.trail.pop() {
            if let Some(dir) = dir {
                self.cursor.0.truncate(length);
                self.cursor.1 = dir;
                return;
            }
        }
    }

    fn holder(&mut self, path: &RelPath) -> Result<Option<Arc<Dir>>> {
        self.folder(&path.parent().unwrap_or_default())
    }

    /// The folder that holds `path`, which must be there.
    pub(crate) fn parent(&mut self, path: &RelPath) -> Result<Arc<Dir>> {
        self.holder(path)?.ok_or(Errno::NOENT).during("opening the folder of", || self.at(path))
    }

    pub(crate) fn stat(&mut self, path: &RelPath) -> Result<Option<Meta>> {
        let Some(dir) = self.holder(path)? else { return Ok(None) };
        let stat = found(fs::statat(&dir, path.name(), AtFlags::SYMLINK_NOFOLLOW));
        let mut meta = stat.during("examining", || self.at(path))?.map(Meta::from);
        if let (Some(meta), Some((.., mode))) = (&mut meta, self.pried.iter().find(|(pried, ..)| pried == path)) {
            meta.mode = *mode;
        }
        Ok(meta)
    }

    /// The folder at `path`, opened for reading.
    pub(crate) fn read_folder(&mut self, path: &RelPath) -> Result<Option<File>> {
        let Some(dir) = self.folder(path)? else { return Ok(None) };
        let opened = fs::openat(&dir, ".", OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        Ok(found(opened).during("opening", || self.at(path))?.map(File::from))
    }

    /// Calls `visit` with each name in a folder, until it returns `false`.
    pub(crate) fn scan(&mut self, path: &RelPath, mut visit: impl FnMut(&OsStr, FileType) -> bool) -> Result<()> {
        let Some(folder) = self.read_folder(path)? else { return Ok(()) };
        let mut buffer = [std::mem::MaybeUninit::uninit(); 16 << 10];
        let mut entries = fs::RawDir::new(folder, &mut buffer);
        while let Some(entry) = entries.next() {
            let Some(entry) = found(entry).during("listing", || self.at(path))? else { break };
            let name = entry.file_name().to_bytes();
            if !matches!(name, b"." | b"..") && !visit(OsStr::from_bytes(name), entry.file_type()) {
                break;
            }
        }
        Ok(())
    }

    /// The names in a folder, sorted. Anything else has none.
    pub(crate) fn list(&mut self, path: &RelPath) -> Result<Vec<OsString>> {
        let mut names = Vec::new();
        self.scan(path, |name, _| {
            names.push(name.to_owned());
            true
        })?;
        names.sort_unstable();
        Ok(names)
    }

    /// Visits all that lies below `top`, parents first.
    pub(crate) fn walk(
        &mut self,
        top: &RelPath,
        mut visit: impl FnMut(&mut Self, RelPath, Meta) -> Result<()>,
    ) -> Result<()> {
        let mut folders = vec![top.clone()];
        while let Some(folder) = folders.pop() {
            for name in self.list(&folder)? {
                let path = folder.join(name);
                let Some(meta) = self.stat(&path)? else { continue };
                if meta.is_folder() {
                    folders.push(path.clone());
                }
                visit(self, path, meta)?;
            }
        }
        Ok(())
    }

    /// Opens a regular file, or gives `None` if something else is there by now.
    pub(crate) fn open_file(&mut self, path: &RelPath) -> Result<Option<File>> {
        let Some(dir) = self.holder(path)? else { return Ok(None) };
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let open = || fs::openat(&dir, path.name(), flags, Mode::empty()).map(File::from).map_err(io::Error::from);
        let opened = match open() {
            Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied && self.prying.is_some() => {
                handle(&dir, path.name()).and_then(|handle| {
                    let mode = meta(&handle)?.mode;
                    chmod(&handle, mode | 0o400).map_err(|_| cause)?;
                    let opened = open();
                    chmod(&handle, mode).and(opened)
                })
            }
            other => other,
        };
        match opened.and_then(|file| Ok(meta(&file)?.is_file().then_some(file))) {
            Err(cause) if is_not_there(&cause) || cause.raw_os_error() == Some(Errno::NXIO.raw_os_error()) => Ok(None),
            other => other.during("opening", || self.at(path)),
        }
    }

    /// The contents of a regular file of at most `limit` bytes.
    pub(crate) fn read(&mut self, path: &RelPath, limit: u64) -> Result<Option<Vec<u8>>> {
        let Some(file) = self.open_file(path)? else { return Ok(None) };
        contents::read_up_to(&file, limit).during("reading", || self.at(path))
    }

    /// What is at `path`, of which `meta` was just taken. A file is read for its digest.
    pub(crate) fn node(&mut self, path: &RelPath, meta: &Meta) -> Result<Option<Node>> {
        let mode = meta.mode;
        Ok(match meta.kind {
            FileType::RegularFile => {
                let blob = self.open_file(path)?.as_ref().map(contents::hash_file).transpose();
                blob.during("reading", || self.at(path))?.map(|blob| Node::file(blob, meta))
            }
            FileType::Symlink => match fs::readlinkat(self.parent(path)?, path.name(), Vec::new()) {
                Err(Errno::NOENT | Errno::INVAL) => None,
                other => Some(Node::Link { target: Bytes(other.during("reading", || self.at(path))?.into_bytes()) }),
            },
            FileType::Directory => Some(Node::Folder { mode }),
            FileType::Fifo => Some(Node::Fifo { mode }),
            FileType::Socket => Some(Node::Socket { mode }),
            _ => Some(Node::Device),
        })
    }

    /// As [`Self::node`], to be compared with `stored` nodes. Version 1 named even a sparse file by all its bytes.
    pub(crate) fn node_like<'a>(
        &mut self,
        path: &RelPath,
        meta: &Meta,
        stored: impl IntoIterator<Item = &'a Node>,
    ) -> Result<Option<Node>> {
        let node = self.node(path, meta)?;
        if !node.as_ref().is_some_and(Node::is_sparse) {
            return Ok(node);
        }
        let blobs: Vec<_> = stored.into_iter().filter_map(Node::blob).filter(|it| it.size == meta.stamp.size).collect();
        if blobs.is_empty() || blobs.iter().any(|blob| blob.sparse) {
            return Ok(node);
        }
        let blob = self.open_file(path)?.map(contents::hash).transpose().during("reading", || self.at(path))?;
        Ok(blob.map(|blob| Node::file(blob, meta)))
    }

    /// What is at `path` now, to be compared with `stored`.
    pub(crate) fn look(&mut self, path: &RelPath, stored: Option<&Node>) -> Result<Option<Node>> {
        self.stat(path)?.map_or(Ok(None), |meta| self.node_like(path, &meta, stored))
    }

    /// Sets the mode of the folder at `path`, if one is there.
    pub(crate) fn set_folder_mode(&mut self, path: &RelPath, mode: u32) -> Result<()> {
        let Some(dir) = self.folder(path)? else { return Ok(()) };
        self.pried.retain(|(pried, ..)| pried != path);
        self.go_up();
        let set = meta(&dir).and_then(|meta| if meta.mode == mode { Ok(()) } else { chmod(&dir, mode) });
        set.during("setting the mode of", || self.at(path))
    }

    /// Makes `node`, where nothing is. A file comes back empty and private, for the caller to fill and
    /// [`finish_file`]. A folder is left open to its owner.
    pub(crate) fn create(&mut self, path: &RelPath, node: &Node) -> Result<Option<File>> {
        let (dir, name) = (self.parent(path)?, path.name());
        let special = |kind, mode| {
            fs::mknodat(&dir, name, kind, Mode::empty(), 0)?;
            chmod(&handle(&dir, name)?, mode)
        };
        match node {
            Node::File { .. } => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = fs::openat(&dir, name, flags, Mode::from_raw_mode(0o600));
                return file.map(|file| Some(file.into())).during("creating", || self.at(path));
            }
            Node::Folder { mode } => {
                let mode = mode | 0o700;
                fs::mkdirat(&dir, name, Mode::from_raw_mode(mode)).map_err(io::Error::from).and_then(|()| {
                    let made = handle(&dir, name)?;
                    if meta(&made)?.mode == mode { Ok(()) } else { chmod(&made, mode) }
                })
            }
            Node::Link { target } => fs::symlinkat(target.as_path(), &dir, name).map_err(Into::into),
            Node::Fifo { mode } => special(FileType::Fifo, *mode),
            Node::Socket { mode } => special(FileType::Socket, *mode),
            Node::Device => Err(io::Error::new(io::ErrorKind::Unsupported, "it is a device")),
        }
        .map(|()| None)
        .during("creating", || self.at(path))
    }

    /// Makes `path` a further name of the file at `first`.
    pub(crate) fn link(&mut self, first: &RelPath, path: &RelPath) -> Result<()> {
        let (source, target) = (self.parent(first)?, self.parent(path)?);
        fs::linkat(source, first.name(), target, path.name(), AtFlags::empty()).during("linking", || self.at(path))
    }

    /// Removes whatever is at `path`, with all below it.
    pub(crate) fn remove(&mut self, path: &RelPath) -> Result<()> {
        let Some(dir) = self.holder(path)? else { return Ok(()) };
        remove_all(&dir, path.name()).during("removing", || self.at(path))
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        for (path, dir, mode) in &self.pried {
            if let Err(cause) = chmod(dir, *mode) {
                tracing::warn!(path = ?self.at(path), %cause, "a folder that was opened up did not get its mode back");
            }
        }
    }
}

fn is_not_there(cause: &io::Error) -> bool {
    matches!(Errno::from_io_error(cause), Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP))
}
