//! Control groups, version 1 or 2, where the host may make one.

use std::{
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering},
};

use bundle::Digest;

/// One folder that this boundary made, and removes when it is dropped.
#[derive(Debug)]
pub(super) struct Group {
    path: PathBuf,
    pub(super) is_v2: bool,
}

/// Starts the name of every group of the Attempt with this scratch folder, so that a recovery finds them.
fn prefix(scratch: &Path) -> String {
    format!("pvisor-{:.16}-", Digest::of(scratch.as_os_str().as_bytes()))
}

/// The host's own groups: for each hierarchy its controllers (none for version 2) and its folder.
fn own_groups() -> Vec<(String, PathBuf)> {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let (memberships, mounts) = (read("/proc/self/cgroup"), read("/proc/self/mountinfo"));
    let locate = |controllers: &str, group: &str| {
        mounts.lines().find_map(|mount| {
            let (place, filesystem) = mount.split_once(" - ")?;
            let [kind, _, options] = filesystem.split(' ').collect::<Vec<_>>()[..] else { return None };
            let serves = match controllers.split(',').next()? {
                "" => kind == "cgroup2",
                controller => kind == "cgroup" && options.split(',').any(|option| option == controller),
            };
            let mut place = place.split(' ').skip(3).filter(|_| serves);
            let (root, mounted_at) = (place.next()?, place.next()?);
            Some(Path::new(mounted_at).join(Path::new(group).strip_prefix(root).ok()?))
        })
    };
    let groups = memberships.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        Some((controllers.to_owned(), locate(controllers, group)?))
    });
    groups.collect()
}

/// The groups of one boundary.
#[derive(Debug)]
pub(super) struct Groups {
    name: String,
    parents: Vec<(String, PathBuf)>,
    /// Whether the one parent is a folder that was handed to us.
    is_delegated: bool,
    made: Vec<Group>,
}

impl Groups {
    pub(super) fn new(scratch: &Path, delegated: Option<&Path>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let name = format!("{}{}", prefix(scratch), NEXT.fetch_add(1, Ordering::Relaxed));
        let parents = delegated.map_or_else(own_groups, |folder| vec![(String::new(), folder.to_owned())]);
        Self { name, parents, is_delegated: delegated.is_some(), made: Vec::new() }
    }

    /// Puts `pid` under a controller, once `configure` has set it up, and returns the group's index.
    pub(super) fn join(
        &mut self,
        controller: &str,
        pid: u32,
        configure: impl Fn(&Group) -> io::Result<()>,
    ) -> io::Result<usize> {
        let v1 = self.parents.iter().find(|(controllers, _)| controllers.split(',').any(|name| name == controller));
        let v2 = || self.parents.iter().find(|(controllers, _)| controllers.is_empty());
        let (controllers, parent) = v1.or_else(v2).ok_or_else(|| io::Error::other("no cgroup hierarchy is mounted"))?;
        // A delegated group hands no controller down until it is told to. The host's own is left as it is: it holds
        // processes, so enabling one there fails or makes it threaded. Version 2 counts processor time without any.
        if self.is_delegated && controller != "cpuacct" {
            enable(parent, controller)?;
        }
        let path = parent.join(&self.name);
        if let Some(index) = self.made.iter().position(|group| group.path == path) {
            return configure(&self.made[index]).map(|()| index);
        }
        fs::create_dir(&path)?;
        let group = Group { path, is_v2: controllers.is_empty() };
        configure(&group)?;
        group.write("cgroup.procs", pid)?;
        self.made.push(group);
        Ok(self.made.len() - 1)
    }

    pub(super) fn get(&self, index: usize) -> &Group {
        &self.made[index]
    }
}

fn enable(group: &Path, controller: &str) -> io::Result<()> {
    let file = group.join("cgroup.subtree_control");
    if fs::read_to_string(&file)?.split_whitespace().any(|enabled| enabled == controller) {
        return Ok(());
    }
    let name = |cause: io::Error| {
        io::Error::new(cause.kind(), format!("enabling {controller} in {}: {cause}", file.display()))
    };
    fs::write(&file, format!("+{controller}")).map_err(name)
}

impl Group {
    pub(super) fn write(&self, file: &str, value: impl ToString) -> io::Result<()> {
        use std::io::Write;
        fs::File::options().write(true).open(self.path.join(file))?.write_all(value.to_string().as_bytes())
    }

    /// The number after `key` in a file of such pairs, or with an empty key the file's only number.
    pub(super) fn read(&self, file: &str, key: &str) -> io::Result<u64> {
        let text = fs::read_to_string(self.path.join(file))?;
        let number = text.lines().find_map(|line| line.strip_prefix(key)?.trim().parse().ok());
        number.ok_or_else(|| io::Error::other(format!("{file} has no {key}")))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if let Err(cause) = fs::remove_dir(&self.path) {
            tracing::warn!(path = %self.path.display(), %cause, "a cgroup was left behind");
        }
    }
}

/// Removes the empty groups that a killed host left beneath the caller's own, or in a delegated folder.
pub(crate) fn remove_abandoned(scratch: &Path, delegated: Option<&Path>) {
    let prefix = prefix(scratch);
    for (_, parent) in Groups::new(scratch, delegated).parents {
        for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
            if entry.file_name().as_bytes().starts_with(prefix.as_bytes()) {
                drop(Group { path: entry.path(), is_v2: false });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delegated_group_hands_each_controller_down_before_it_is_configured() {
        let delegated = tempfile::tempdir().unwrap();
        let control = delegated.path().join("cgroup.subtree_control");
        let mut groups = Groups::new(Path::new("scratch"), Some(delegated.path()));
        for (controller, before, after) in
            [("memory", "", "+memory"), ("pids", "memory", "+pids"), ("cpu", "cpu io", "cpu io"), ("cpuacct", "", "")]
        {
            fs::write(&control, before).unwrap();
            let configure = |group: &Group| {
                assert_eq!(fs::read_to_string(&control).unwrap(), after);
                fs::write(group.path.join("cgroup.procs"), "")
            };
            groups.join(controller, 1, configure).unwrap();
        }
    }
}
