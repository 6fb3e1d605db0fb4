//! Tells with one `stat` for each path that nothing in a layer has changed, which spares most checkpoints all other work.

use std::{
    ffi::CStr,
    io,
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
    rc::Rc,
};

use rustix::fs::{self, AtFlags, Mode, OFlags};

use crate::node::{Meta, Nanos};

fn open(parent: impl AsFd, name: &CStr) -> io::Result<Rc<OwnedFd>> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(Rc::new(fs::openat(parent, name, flags, Mode::empty())?))
}

/// Whether `top` and all below it last changed before `moment`.
pub(super) fn since(top: impl AsFd, moment: Nanos) -> io::Result<bool> {
    let (mut folders, mut buffer) = (vec![(open(&top, c".")?, c".".to_owned())], [MaybeUninit::uninit(); 16 << 10]);
    if !Meta::from(fs::fstat(top)?).stamp.predates(moment) {
        return Ok(false);
    }
    while let Some((parent, name)) = folders.pop() {
        let folder = open(&parent, &name)?;
        let mut entries = fs::RawDir::new(&folder, &mut buffer);
        while let Some(entry) = entries.next().transpose()? {
            let name = entry.file_name();
            if name == c"." || name == c".." {
                continue;
            }
            let meta = Meta::from(fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW)?);
            if !meta.stamp.predates(moment) {
                return Ok(false);
            }
            if meta.is_folder() {
                folders.push((Rc::clone(&folder), name.to_owned()));
            }
        }
    }
    Ok(true)
}
