//! The system calls that make and attach mounts.

use std::path::Path;

use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_RECURSIVE};

use super::{Builder, WRITABLE, inside};
use crate::linux::script::{Arg, Call, call};

impl Builder<'_, '_> {
    pub(super) fn folder(&mut self, path: &Path) {
        if self.made.insert(path.to_owned()) {
            call!(self.script, SYS_mkdirat, AT_FDCWD, path, 0o755);
        }
    }

    pub(super) fn file(&mut self, path: &Path, mode: u32) {
        if self.made.insert(path.to_owned()) {
            call!(self.script, SYS_mknodat, AT_FDCWD, path, libc::S_IFREG | mode, 0);
        }
    }

    pub(super) fn write(&mut self, path: &Path, contents: &[u8]) {
        let mode = crate::executor::Plan::mode_of(contents);
        let file = call!(self.script, SYS_openat, AT_FDCWD, path, libc::O_WRONLY | libc::O_CREAT, mode);
        call!(self.script, SYS_write, file, contents, contents.len());
        self.close(file);
    }

    pub(super) fn close(&mut self, fd: Call) {
        call!(self.script, SYS_close, fd);
    }

    /// A new tmpfs that is not attached yet.
    pub(super) fn tmpfs(&mut self, mode: &str) -> Call {
        const SET_STRING: u32 = 1;
        const CREATE: u32 = 6;
        let context = call!(self.script, SYS_fsopen, "tmpfs", 0);
        call!(self.script, SYS_fsconfig, context, SET_STRING, "mode", mode, 0);
        call!(self.script, SYS_fsconfig, context, CREATE, 0, 0, 0);
        let mount = call!(self.script, SYS_fsmount, context, 0, WRITABLE);
        self.close(context);
        mount
    }

    pub(super) fn restrict(&mut self, from: Arg, path: &Path, flags: i32, attributes: u64) -> Call {
        call!(self.script, SYS_mount_setattr, from, path, flags, &[attributes, 0, 0, 0][..], 32)
    }

    /// A copy of the mounts at `source` that is not attached yet.
    pub(super) fn clone_tree(&mut self, source: &Path, attributes: u64) -> Call {
        let tree =
            call!(self.script, SYS_open_tree, AT_FDCWD, source, libc::OPEN_TREE_CLONE | AT_RECURSIVE.cast_unsigned());
        self.restrict(tree.into(), Path::new(""), AT_EMPTY_PATH | AT_RECURSIVE, attributes);
        tree
    }

    /// Opens a place inside. An earlier Attempt may have left a link on the way, so none is followed.
    pub(super) fn open_target(&mut self, path: &Path) -> Call {
        let how = [libc::O_PATH as u64, 0, libc::RESOLVE_NO_SYMLINKS | libc::RESOLVE_BENEATH];
        call!(self.script, SYS_openat2, AT_FDCWD, inside(path), &how[..], 24)
    }

    pub(super) fn attach_at(&mut self, tree: Call, target: Call) -> Call {
        let flags = libc::MOVE_MOUNT_F_EMPTY_PATH | libc::MOVE_MOUNT_T_EMPTY_PATH;
        call!(self.script, SYS_move_mount, tree, "", target, "", flags)
    }

    pub(super) fn attach(&mut self, tree: Call, path: &Path) {
        let target = self.open_target(path);
        self.attach_at(tree, target);
        self.close(target);
        self.close(tree);
    }

    pub(super) fn bind(&mut self, source: &Path, path: &Path, attributes: u64, unless: Option<Call>) {
        let start = self.script.len();
        let tree = self.clone_tree(source, attributes);
        self.attach(tree, path);
        if let Some(better) = unless {
            self.script.all_instead_of(better, start);
        }
    }

    /// Layers are named by descriptor, because the option string cannot carry every path.
    pub(super) fn overlay(&mut self, lower: &[&Path], upper: Option<(&Path, &Path)>, path: &Path) -> Call {
        const FIRST_FD: usize = 32;
        let mut next = FIRST_FD;
        let mut name = |layer: &Path| {
            let opened = call!(self.script, SYS_openat, AT_FDCWD, layer, libc::O_PATH | libc::O_DIRECTORY);
            call!(self.script, SYS_dup3, opened, next, 0);
            call!(self.script, SYS_close, opened);
            next += 1;
            format!("/proc/self/fd/{}", next - 1)
        };
        let mut options =
            format!("userxattr,lowerdir={}", lower.iter().map(|layer| name(layer)).collect::<Vec<_>>().join(":"));
        if let Some((upper, work)) = upper {
            // Without `volatile`, unmounting syncs the whole filesystem. The driver syncs what it keeps.
            options += &format!(",upperdir={},workdir={},volatile", name(upper), name(work));
        }
        let flags = libc::MS_NOSUID | libc::MS_NODEV | if upper.is_some() { 0 } else { libc::MS_RDONLY };
        let mounted = call!(self.script, SYS_mount, "overlay", inside(path), "overlay", flags, &*options);
        call!(self.script, SYS_close_range, FIRST_FD, next, 0);
        mounted
    }
}
