//! Mounts the system's folders so that root's private files in them stay closed.

use std::path::Path;

use super::{BACKSTAGE, Builder, Node, READ_ONLY, inside};
use crate::{executor::Access, linux::root_files};

impl Builder<'_, '_> {
    /// Shows a system folder, or a toolchain in one, so that only its public files can be read.
    pub(super) fn show_public(&mut self, path: &Path, access: Access, index: usize) {
        if !self.has_stranger {
            self.built.filters.push((path.to_owned(), None));
            return self.place(path, Node::Host(access), index, false);
        }
        self.script.step(format!("mounting {}", path.display()), None);
        if access == Access::System {
            let needs_preload = self.has_overlay && path == Path::new("/etc");
            let beneath = if needs_preload { self.preload() } else { Path::new("proc/empty") };
            root_files::become_stranger(self.script);
            self.script.lenient = true;
            let filter = self.overlay(&[path, beneath], None, path);
            self.script.lenient = false;
            root_files::become_root(self.script);
            self.bind(path, path, READ_ONLY, Some(filter));
            return self.built.filters.push((path.to_owned(), Some(filter)));
        }
        let [upper, work, spare] = ["upper", "work", "spare"].map(|name| format!("{BACKSTAGE}/{name}{index}"));
        let [upper, work, spare] = [&upper, &work, &spare].map(Path::new);
        [upper, work, spare].into_iter().for_each(|folder| self.folder(folder));
        self.script.lenient = true;
        // Its place inside shows it as the folder above does. The kernel may refuse to stack so many overlays.
        let filter = self.overlay(&[inside(path)], Some((upper, work)), path);
        let start = self.script.len();
        let plain = self.overlay(&[path], Some((upper, spare)), path);
        self.script.all_instead_of(filter, start);
        self.script.lenient = false;
        self.built.filters.push((path.to_owned(), Some(filter)));
        self.built.overlays.extend([filter, plain].map(|overlay| (path.to_owned(), access, overlay)));
    }
}
