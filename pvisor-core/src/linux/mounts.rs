//! Building the boundary's file tree.
//!
//! The new root is a tmpfs stacked on the old one, and is the init's directory while it is filled.
//! An absolute path thus still names the host's file, and a relative one its place inside.
//! All private folders and layers are parts of it, so its size is the one cap on what they take of the memory.

mod calls;
mod public;

use std::{
    collections::HashSet,
    io,
    path::{Path, PathBuf},
};

use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_RECURSIVE, MOUNT_ATTR_NODEV, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};

use super::{
    clone::NO_NAMESPACES,
    id_maps, root_files,
    script::{Call, Results, Script, call},
};
use crate::{
    Error, Result,
    driver::Backing,
    executor::{Access, Plan},
};

const WRITABLE: u64 = MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV;
const READ_ONLY: u64 = WRITABLE | MOUNT_ATTR_RDONLY;

/// Folders that are private, besides the home.
const PRIVATE: &[&str] = &["/tmp", "/var/tmp", "/dev/shm"];
const DEVICES: &[&str] = &["null", "zero", "full", "random", "urandom", "tty"];

/// Working files of the set-up lie in the folder that /proc covers last of all.
const BACKSTAGE: &str = "proc";

/// The library that keeps signals from failing a rename. AddressSanitizer refuses to start after a preloaded library,
/// unless that has its name.
const PRELOADED: &str = "pvisor-renames-before-libasan.so";
const PRELOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload"));

/// The parts of /proc that belong to the machine, and that the user id 0 can change or read without any capability.
const PROC_READ_ONLY: &[&str] =
    &["sys", "sysrq-trigger", "irq", "bus", "fs", "acpi", "scsi", "driver", "dynamic_debug"];
const PROC_BLANK: &[&str] = &["timer_list", "sched_debug", "kpageflags", "kpagecount", "kpagecgroup", "vmallocinfo"];

const MASKED_PROC: &str = "a container masks parts of its /proc, and the kernel then refuses a new one; unmask them \
    (with Docker, `--security-opt systempaths=unconfined`), or opt into the weaker `Landlocked` executor";

/// What goes at one path. Among those of one path, the last is on top.
#[derive(Clone, Copy, Debug)]
enum Node<'a> {
    Link(&'a Path),
    /// An empty folder in memory, with its mode.
    Private(u32),
    Host(Access),
    Staged(&'a Backing),
    File(&'a [u8]),
}

impl Node<'_> {
    fn rank(self) -> u8 {
        match self {
            Self::Link(_) => 0,
            Self::Private(_) => 1,
            Self::Host(access) if !access.guards() => 2 + access.rank(),
            Self::Staged(_) => 10,
            Self::Host(access) => 11 + access.rank(),
            Self::File(_) => 20,
        }
    }

    /// Whether it is a tmpfs, in which mount points have to be made.
    fn is_ours(self) -> bool {
        matches!(self, Self::Private(_) | Self::Host(Access::KeyStore | Access::Hidden))
    }
}

/// What the kernel made of the parts that it may refuse.
#[derive(Debug, Default)]
pub(super) struct Tree {
    /// Where commands can write.
    pub(super) writable: Vec<PathBuf>,
    /// Shown folders that got no overlay. Their sockets and FIFOs are the host's.
    pub(super) bound: Vec<(PathBuf, Access)>,
    /// Paths to guard that do not exist.
    pub(super) absent: Vec<(PathBuf, Access)>,
    /// Root's private files that no overlay closes.
    exposed: Vec<PathBuf>,
    /// Files to replace that do not exist, in a folder where none can be made.
    pub(super) unreplaced: Vec<PathBuf>,
}

struct Builder<'s, 'fd> {
    script: &'s mut Script<'fd>,
    made: HashSet<PathBuf>,
    /// Whether a staged root is an overlay, whose renames need help.
    has_overlay: bool,
    has_stranger: bool,
    built: Built,
}

/// The calls whose results say how the tree came out.
#[derive(Default)]
pub(super) struct Built {
    writable: Vec<PathBuf>,
    /// The folders that should show only public files, each with the mount that sees to it.
    filters: Vec<(PathBuf, Option<Call>)>,
    /// Every path that has a mount of its own.
    placed: HashSet<PathBuf>,
    overlays: Vec<(PathBuf, Access, Call)>,
    guards: Vec<(PathBuf, Access, Call)>,
    unreplaced: Vec<PathBuf>,
}

fn inside(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

/// Adds the calls that build the tree of `plan`.
pub(super) fn build(script: &mut Script<'_>, plan: &Plan) -> Built {
    // Where the plan has one of them as a link, the private folder goes at the link's end.
    let linked = |path: &Path| plan.links.iter().any(|link| link.path == path).then(|| path.canonicalize().ok())?;
    let shared: Vec<PathBuf> =
        PRIVATE.iter().map(|path| linked(Path::new(path)).unwrap_or_else(|| path.into())).collect();
    let mut nodes: Vec<(&Path, Node<'_>)> = shared.iter().map(|path| (&**path, Node::Private(0o1777))).collect();
    nodes.push((&plan.home, Node::Private(0o700)));
    nodes.extend(plan.private.iter().map(|path| (&**path, Node::Private(0o755))));
    nodes.extend(plan.links.iter().map(|link| (&*link.path, Node::Link(&link.target))));
    nodes.extend(plan.paths.iter().map(|(path, access)| (&**path, Node::Host(*access))));
    nodes.extend(plan.staged.iter().map(|root| (&*root.path, Node::Staged(&root.backing))));
    nodes.extend(plan.files.iter().map(|(path, contents)| (&**path, Node::File(contents))));
    // Nothing can be mounted in a folder that the stranger cannot enter, so an empty one takes its place.
    let closed: HashSet<&Path> =
        nodes.iter().filter_map(|(path, _)| root_files::private_folder_above(plan, path)).collect();
    nodes.extend(closed.into_iter().map(|folder| (folder, Node::Host(Access::Hidden))));
    nodes.sort_by_key(|(path, node)| (*path, node.rank()));

    let has_overlay = plan.staged.iter().any(|root| matches!(root.backing, Backing::Overlay { .. }));
    let has_stranger = !plan.public_only.is_empty() && id_maps::can_act_as(root_files::STRANGER);
    let mut builder = Builder { script, made: HashSet::new(), has_overlay, has_stranger, built: Built::default() };
    // The host's own mask could close the set-up's folders to the stranger.
    let umask = call!(builder.script, SYS_umask, 0o022);
    builder.begin();
    let mut above: Vec<(&Path, Node<'_>)> = Vec::new();
    let mut covers = Vec::new();
    for (index, &(path, node)) in nodes.iter().enumerate() {
        while above.last().is_some_and(|(folder, _)| !path.starts_with(folder)) {
            above.pop();
        }
        let parent = above.last().copied();
        let ours = parent.is_none_or(|(_, parent)| parent.is_ours());
        let stays_bare = nodes.get(index + 1).is_none_or(|(next, _)| !next.starts_with(path));
        let is_filtered = match node {
            Node::Host(Access::System) => plan.public_only.iter().any(|folder| folder == path),
            Node::Host(Access::Toolchain) => {
                let is_in = |(above, _): (&Path, _)| builder.built.filters.iter().any(|(folder, _)| folder == above);
                parent.is_some_and(is_in) && path.is_dir() && root_files::is_public(path)
            }
            _ => false,
        };
        let placed = match (node, parent.map(|(_, parent)| parent)) {
            _ if is_filtered => true,
            // What is above shows these already.
            (Node::Link(_), _) if !ours => false,
            (Node::Host(Access::System), Some(Node::Host(Access::System))) => false,
            (Node::Host(Access::Read), Some(Node::Host(Access::Read | Access::Toolchain))) => false,
            (Node::Private(_), Some(Node::Staged(_) | Node::Host(Access::Toolchain | Access::WriteThrough))) => false,
            (Node::Private(_), Some(Node::Host(Access::Read))) if !path.exists() => false,
            // Nothing of the host's is there to guard or to replace.
            (Node::Host(Access::ReadOnly | Access::KeyStore | Access::Hidden), _) if ours => false,
            (Node::File(_), _) if !ours && !path.exists() => {
                builder.built.unreplaced.push(path.to_owned());
                false
            }
            _ => true,
        };
        if !placed {
            continue;
        }
        if ours {
            builder.make_place(parent.map_or(Path::new("/"), |(folder, _)| folder), path, node);
        }
        match node {
            Node::File(contents) if ours => builder.write(inside(path), contents),
            Node::Host(access) if is_filtered => builder.show_public(path, access, index),
            _ => builder.place(path, node, index, stays_bare),
        }
        builder.built.placed.insert(path.to_owned());
        if let (Node::Host(access), Some((top, Node::Staged(_) | Node::Host(Access::WriteThrough)))) = (node, parent)
            && !access.only_shows()
        {
            builder.pin_ancestors(top, path, index);
        }
        if node.is_ours() && !stays_bare && !matches!(node, Node::Private(_)) {
            covers.push(path);
        }
        if !matches!(node, Node::Link(_)) {
            above.push((path, node));
        }
    }
    for cover in covers {
        let closed = builder.restrict(AT_FDCWD.into(), inside(cover), 0, READ_ONLY);
        // The covered path may be absent.
        builder.script.optional(closed);
    }
    call!(builder.script, SYS_umask, umask);
    builder.built
}

/// Adds the calls that complete the tree and make it the root.
pub(super) fn enter(script: &mut Script<'_>, tree: &Tree) {
    let (made, built) = Default::default();
    let mut builder = Builder { script, made, has_overlay: false, has_stranger: false, built };
    tree.exposed.iter().for_each(|path| builder.cover(path, Access::Hidden, true));
    builder.finish();
}

impl Built {
    pub(super) fn into_tree(self, results: &Results) -> Result<Tree> {
        let mut tree = Tree { writable: self.writable, unreplaced: self.unreplaced, ..Tree::default() };
        // One path can have had several tries.
        for tries in self.overlays.chunk_by(|one, other| (&one.0, one.1) == (&other.0, other.1)) {
            let (path, access, _) = tries[0].clone();
            match (tries.iter().any(|(.., overlay)| results.succeeded(*overlay)), access) {
                (true, Access::Toolchain) => tree.writable.push(path),
                (true, _) | (false, Access::System) => {}
                (false, _) => tree.bound.push((path, access)),
            }
        }
        let mut unfiltered: Vec<&Path> = Vec::new();
        for (folder, mount) in &self.filters {
            if !mount.is_some_and(|it| results.succeeded(it))
                || unfiltered.iter().any(|above| folder.starts_with(above))
            {
                tree.exposed.extend(root_files::find(folder, |path| self.placed.contains(path)));
                unfiltered.push(folder);
            }
        }
        for (path, access, opened) in self.guards {
            match results.error(opened) {
                Some(cause) if cause.kind() == io::ErrorKind::NotFound => tree.absent.push((path, access)),
                Some(cause) => return Err(Error::PolicyPath { path, cause }),
                None => {}
            }
        }
        Ok(tree)
    }
}

impl Builder<'_, '_> {
    fn begin(&mut self) {
        self.script.step("mounting the boundary's root", Some(NO_NAMESPACES));
        call!(self.script, SYS_mount, 0, "/", 0, libc::MS_REC | libc::MS_PRIVATE, 0);
        let root = self.tmpfs("755");
        call!(self.script, SYS_move_mount, root, "", AT_FDCWD, "/", libc::MOVE_MOUNT_F_EMPTY_PATH);
        call!(self.script, SYS_fchdir, root);
        self.close(root);

        self.script.step("setting up /dev", None);
        for folder in ["dev", "dev/pts", "run", "sys", BACKSTAGE, "proc/empty"] {
            self.folder(Path::new(folder));
        }
        self.file(Path::new("proc/blank"), 0o444);
        self.file(Path::new("proc/sealed"), 0);
        for device in DEVICES.iter().map(|name| Path::new("/dev").join(name)).filter(|device| device.exists()) {
            self.file(inside(&device), 0o666);
            // Read-only stops a chmod of the host's device, and not writing to it.
            self.bind(&device, &device, MOUNT_ATTR_NOSUID | MOUNT_ATTR_RDONLY, None);
        }
        let links =
            [("fd", "/proc/self/fd"), ("stdin", "fd/0"), ("stdout", "fd/1"), ("stderr", "fd/2"), ("ptmx", "pts/ptmx")];
        for (name, target) in links {
            call!(self.script, SYS_symlinkat, target, AT_FDCWD, &*format!("dev/{name}"));
        }
        let flags = libc::MS_NOSUID | libc::MS_NOEXEC;
        call!(self.script, SYS_mount, "devpts", "dev/pts", "devpts", flags, "ptmxmode=0666,mode=0620");
        self.built.writable.extend(["/dev", "/proc"].map(PathBuf::from));
    }

    fn finish(&mut self) {
        let hardened = libc::MS_NOSUID | libc::MS_NODEV | libc::MS_NOEXEC;
        let is_root = rustix::process::geteuid().is_root();
        let exists = |name: &&&str| Path::new("/proc").join(name).exists();
        // Taken before /proc covers the blank file.
        let blank = PROC_BLANK.iter().filter(|_| is_root).chain(&["keys"]).filter(exists);
        let blanks: Vec<(&str, Call)> =
            blank.map(|name| (*name, self.clone_tree(Path::new("proc/blank"), READ_ONLY))).collect();

        self.script.step("mounting /proc", Some(MASKED_PROC));
        call!(self.script, SYS_mount, "proc", BACKSTAGE, "proc", hardened, 0);
        self.script.step("closing the machine's parts of /proc", None);
        for (name, blank) in blanks {
            self.attach(blank, &Path::new(BACKSTAGE).join(name));
        }
        for name in PROC_READ_ONLY.iter().filter(|name| is_root || **name == "sys").filter(exists) {
            let path = Path::new(BACKSTAGE).join(name);
            self.bind(&path, &path, READ_ONLY, None);
        }
        // Programs count processors there, and cope without it where a container forbids the mount.
        let sys = call!(self.script, SYS_mount, "sysfs", "sys", "sysfs", hardened | libc::MS_RDONLY, 0);
        self.script.optional(sys);

        self.script.step("entering the boundary's root", None);
        self.restrict(AT_FDCWD.into(), Path::new("."), 0, READ_ONLY);
        call!(self.script, SYS_pivot_root, ".", ".");
        call!(self.script, SYS_umount2, ".", libc::MNT_DETACH);
    }

    /// Makes the mount point `path` in the tmpfs at `within`.
    fn make_place(&mut self, within: &Path, path: &Path, node: Node<'_>) {
        self.script.step(format!("making a place for {}", path.display()), None);
        let mut folders: Vec<&Path> =
            path.ancestors().skip(1).take_while(|folder| folder.starts_with(within) && *folder != within).collect();
        folders.reverse();
        folders.into_iter().for_each(|folder| self.folder(inside(folder)));
        match node {
            _ if path == within => {}
            Node::Link(_) | Node::File(_) => {}
            Node::Host(_) if !path.is_dir() => self.file(inside(path), 0o644),
            _ => self.folder(inside(path)),
        }
    }

    fn place(&mut self, path: &Path, node: Node<'_>, index: usize, stays_bare: bool) {
        self.script.step(format!("mounting {}", path.display()), None);
        let backstage = |name: &str| PathBuf::from(format!("{BACKSTAGE}/{name}{index}"));
        match node {
            Node::Link(target) => {
                // The boundary may have its own folder where the host has a link.
                let link = call!(self.script, SYS_symlinkat, target, AT_FDCWD, inside(path));
                self.script.optional(link);
            }
            Node::Private(mode) => {
                let source = backstage("private");
                self.folder(&source);
                call!(self.script, SYS_fchmodat, AT_FDCWD, &*source, mode);
                self.bind(&source, path, WRITABLE, None);
                self.built.writable.push(path.to_owned());
            }
            Node::File(contents) => {
                let source = backstage("file");
                self.write(&source, contents);
                self.bind(&source, path, READ_ONLY, None);
            }
            Node::Staged(Backing::Folder(folder)) => {
                self.bind(folder, path, WRITABLE, None);
                self.built.writable.push(path.to_owned());
            }
            Node::Staged(Backing::Overlay { lower, upper, work }) => {
                self.script.overlay_step(path);
                self.overlay(&lower.iter().map(PathBuf::as_path).collect::<Vec<_>>(), Some((upper, work)), path);
                self.built.writable.push(path.to_owned());
            }
            Node::Host(Access::WriteThrough) => {
                self.bind(path, path, MOUNT_ATTR_NOSUID, None);
                self.built.writable.push(path.to_owned());
            }
            // An overlay has inodes of its own, so the host's sockets and FIFOs in it lead nowhere.
            // And a mount on one of its files stays when the host replaces that file, as it does in /etc.
            Node::Host(access @ (Access::System | Access::Read | Access::Toolchain))
                if path.is_dir() && (access != Access::System || path == Path::new("/etc")) =>
            {
                let (upper, work) = (backstage("upper"), backstage("work"));
                let beneath =
                    if self.has_overlay && access == Access::System { self.preload() } else { Path::new("proc/empty") };
                self.script.lenient = true;
                let overlay = if access != Access::Toolchain {
                    self.overlay(&[path, beneath], None, path)
                } else {
                    self.folder(&upper);
                    self.folder(&work);
                    self.overlay(&[path], Some((&upper, &work)), path)
                };
                self.script.lenient = false;
                self.bind(path, path, READ_ONLY, Some(overlay));
                self.built.overlays.push((path.to_owned(), access, overlay));
            }
            Node::Host(Access::System | Access::Read | Access::Toolchain) => self.bind(path, path, READ_ONLY, None),
            Node::Host(Access::ReadOnly) => {
                self.script.step(format!("making {} read-only", path.display()), Some("it must not be a link"));
                let target = self.open_target(path);
                self.script.optional(target);
                self.built.guards.push((path.to_owned(), Access::ReadOnly, target));
                let flags = libc::OPEN_TREE_CLONE | (AT_EMPTY_PATH | AT_RECURSIVE).cast_unsigned();
                let tree = call!(self.script, SYS_open_tree, target, "", flags);
                self.restrict(tree.into(), Path::new(""), AT_EMPTY_PATH | AT_RECURSIVE, READ_ONLY);
                self.attach_at(tree, target);
                self.close(tree);
                self.close(target);
            }
            Node::Host(access @ (Access::KeyStore | Access::Hidden)) => self.cover(path, access, stays_bare),
        }
    }

    /// Makes a layer for beneath /etc, which has programs load our library unless the host preloads its own.
    fn preload(&mut self) -> &'static Path {
        let layer = Path::new("proc/etc");
        self.folder(layer);
        self.write(&layer.join(PRELOADED), PRELOAD);
        self.write(&layer.join("ld.so.preload"), format!("/etc/{PRELOADED}\n").as_bytes());
        layer
    }

    /// Hides a file or a folder. Only the staged view knows which it is, and whether it exists.
    fn cover(&mut self, path: &Path, access: Access, stays_bare: bool) {
        let (file, mode) = if access == Access::KeyStore { ("proc/blank", "555") } else { ("proc/sealed", "111") };
        let target = self.open_target(path);
        self.script.optional(target);
        self.built.guards.push((path.to_owned(), access, target));
        let (first, second) = if path.is_dir() { (None, Some(file)) } else { (Some(file), None) };
        let mut tried = None;
        for source in [first, second] {
            let start = self.script.len();
            let tree = match source {
                Some(file) => self.clone_tree(Path::new(file), READ_ONLY),
                None if stays_bare && access == Access::KeyStore => self.clone_tree(Path::new("proc/empty"), READ_ONLY),
                None => self.tmpfs(mode),
            };
            if source.is_none() && stays_bare {
                self.restrict(tree.into(), Path::new(""), AT_EMPTY_PATH, READ_ONLY);
            }
            let attached = self.attach_at(tree, target);
            self.close(tree);
            match tried {
                None => tried = Some(self.script.optional(attached)),
                Some(tried) => self.script.all_instead_of(tried, start),
            }
        }
        self.close(target);
    }

    /// Keeps the folders between a writable mount and a guarded path from being renamed, which would carry
    /// the guard away. The kernel renames no mount point, even one that is mounted on only in a copy of the
    /// tree. So each gets a mount backstage, where it is in nobody's way.
    fn pin_ancestors(&mut self, top: &Path, path: &Path, index: usize) {
        let Some(folder) = path.strip_prefix(top).ok().and_then(Path::parent) else { return };
        if folder.as_os_str().is_empty() {
            return;
        }
        let copy = PathBuf::from(format!("{BACKSTAGE}/pin{index}"));
        self.folder(&copy);
        self.bind(inside(top), &copy, READ_ONLY, None);
        for ancestor in folder.ancestors().filter(|ancestor| !ancestor.as_os_str().is_empty()) {
            let target = self.open_target(&copy.join(ancestor));
            // It is missing only if the guarded path is too, and that is dealt with.
            self.script.optional(target);
            let pin = self.clone_tree(Path::new("proc/empty"), READ_ONLY);
            self.attach_at(pin, target);
            self.close(pin);
            self.close(target);
        }
    }
}
