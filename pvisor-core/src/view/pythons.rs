//! Finds the Pythons that a project's virtual environment may link to.
//!
//! An agent can write a `.venv`, so it does not get to name a folder. The folders in which version managers keep their
//! Pythons are shown whatever it says.

use std::path::{Path, PathBuf};

use super::{
    View,
    host::{User, read},
};
use crate::executor::Access;

/// Where uv, mise, Poetry, PDM and Hatch install Pythons, below `XDG_DATA_HOME`.
const IN_DATA: &[&str] = &["uv/python", "mise/installs/python", "pypoetry/python", "pdm/python", "hatch/pythons"];

/// The variable that moves a manager's folder, its usual place in the home, and where the Pythons are in it.
const MOVABLE: &[(&str, &str, &str)] = &[
    ("ASDF_DATA_DIR", ".asdf", "installs/python"),
    ("MISE_DATA_DIR", ".local/share/mise", "installs/python"),
    ("PYENV_ROOT", ".pyenv", "versions"),
    ("RYE_HOME", ".rye", "py"),
    ("UV_PYTHON_INSTALL_DIR", ".local/share/uv/python", ""),
];

impl View {
    pub(super) fn add_pythons(&mut self, user: User<'_>) {
        let data = user.folder("XDG_DATA_HOME", ".local/share");
        let in_data = data.iter().flat_map(|data| IN_DATA.iter().map(|store| data.join(store)));
        let moved = MOVABLE.iter().filter_map(|(name, usual, store)| Some(user.folder(name, usual)?.join(store)));
        in_data.chain(moved).for_each(|store| _ = self.add_unless_shown(&store));
        self.add_conda_python(user);
    }

    fn add_unless_shown(&mut self, path: &Path) -> Option<PathBuf> {
        let real = self.links.follow_outside(path, &self.roots)?;
        let wanted = self.access(&real).is_none() && !self.home.starts_with(&real);
        wanted.then(|| self.add(real.clone(), Access::Toolchain)).map(|()| real)
    }

    /// A conda environment holds the user's packages and variables too, and there can be dozens. So only the one from
    /// which the workspace's environment was made is looked at, if conda lists it, and only its bare Python is shown.
    fn add_conda_python(&mut self, user: User<'_>) -> Option<()> {
        let list = self.links.clone().follow_outside(&user.home()?.join(".conda/environments.txt"), &self.roots)?;
        let list = String::from_utf8(read(&list)?).ok()?;
        let workspace = self.roots.first()?;
        let bases = [".venv", "venv"].map(|name| super::toolchains::base_interpreter(&workspace.join(name)));
        for programs in bases.into_iter().flatten() {
            let Some(prefix) = list.lines().map(Path::new).find(|prefix| prefix.join("bin") == programs) else {
                continue;
            };
            let Ok(python) = prefix.join("bin/python").canonicalize() else { continue };
            for part in ["bin/python", "bin/python3", "ssl/cacert.pem"] {
                self.add_unless_shown(&prefix.join(part));
            }
            if let Some(libraries) = self.add_unless_shown(&prefix.join("lib")) {
                let packages = libraries.join(python.file_name()?).join("site-packages");
                packages.canonicalize().into_iter().for_each(|packages| self.add(packages, Access::KeyStore));
            }
        }
        Some(())
    }
}
