//! The upper layer of a kernel overlay.

use std::path::{Path, PathBuf};

use rustix::{
    fs::{self, FileType, Mode},
    io::Errno,
};

use super::{
    layer::{Modes, Source, Touched},
    unchanged::Unchanged,
};
use crate::{
    Result,
    error::During,
    node::{self, Node},
    path::{Key, RelPath},
    tree::Tree,
};

/// The kernel's scratch folder for an upper layer.
pub(super) fn work(upper: &Path) -> PathBuf {
    upper.with_extension("work")
}

pub(super) fn build(upper: &Path, source: &Source<'_>) -> Result<()> {
    let (mut layer, mut modes, top) = (Tree::open(upper)?, Modes::default(), RelPath::default());
    // The overlay's root shows the mode of the upper layer's.
    let recorded = source.state.base(&Key::new(source.root, top.clone())).node().and_then(Node::mode);
    let mode = recorded.or(Tree::observe(source.host)?.stat(&top)?.map(|meta| meta.mode));
    modes.0.insert(top, mode.unwrap_or(0o755));
    let mut covered: Option<&RelPath> = None;
    for (path, node) in source.changes() {
        if covered.is_some_and(|covered| path.after(covered).is_some()) {
            continue;
        }
        source.create_parents(&mut layer, path, &mut modes)?;
        match node {
            Some(_) if path.is_root() => {}
            Some(node) => source.create(&mut layer, path, node)?,
            None => fs::mknodat(layer.parent(path)?, path.name(), FileType::CharacterDevice, Mode::empty(), 0)
                .during("marking as deleted", || layer.at(path))?,
        }
        if let Some(Node::Folder { mode }) = node {
            modes.0.insert(path.clone(), *mode);
        }
        covered = (!node::is_folder(node)).then_some(path);
    }
    modes.set(&mut layer)
}

/// Reads the upper layer. What a deletion or a replacement hides is spelt out, path by path.
pub(super) fn touched(upper: &mut Tree, host: &mut Tree, unchanged: &Unchanged) -> Result<Touched> {
    let top = RelPath::default();
    let mut touched = Touched::from([(top.clone(), upper.stat(&top)?)]);
    let (mut hiding, mut folders) = (Vec::new(), vec![top]);
    while let Some(folder) = folders.pop() {
        for path in upper.list(&folder)?.into_iter().map(|name| folder.join(name)).filter(|path| !unchanged.holds(path))
        {
            let Some(meta) = upper.stat(&path)? else { continue };
            if !meta.is_folder() || is_opaque(upper, &path)? {
                hiding.push(path.clone());
            }
            folders.extend(meta.is_folder().then(|| path.clone()));
            touched.insert(path, Some(meta).filter(|meta| !meta.is_whiteout));
        }
    }
    for path in hiding {
        let walked = host.walk(&path, |_, hidden, _| {
            touched.entry(hidden).or_insert(None);
            Ok(())
        });
        // What the host's user cannot list, the Attempt could not delete.
        walked.or_else(|cause| if cause.is_permission_denied() { Ok(()) } else { Err(cause) })?;
    }
    Ok(touched)
}

/// Whether a folder hides the host's, as it does once it was deleted and made again.
fn is_opaque(upper: &mut Tree, path: &RelPath) -> Result<bool> {
    let mut value = [0; 256];
    match upper.read_folder(path)?.map(|folder| fs::fgetxattr(folder, "user.overlay.opaque", &mut value)) {
        None | Some(Err(Errno::NODATA | Errno::NOTSUP | Errno::ACCESS)) => Ok(false),
        Some(read) => read.map(|_| value[0] == b'y').during("reading the attributes of", || upper.at(path)),
    }
}
