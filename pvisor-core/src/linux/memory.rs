//! Measuring the memory of a boundary that has no cgroup, so that each page counts once.

use std::{fs, os::fd::OwnedFd};

use rustix::fs::{fstat, fstatvfs, major, minor};

/// Whether these processes, each given with its parent, and the files in these filesystems take more than `most` bytes.
pub(super) fn exceeds(most: u64, processes: &[(i32, i32)], filesystems: &[OwnedFd]) -> bool {
    let sizes = filesystems.iter().filter_map(|folder| fstatvfs(folder).ok());
    let files: u64 = sizes.map(|found| (found.f_blocks - found.f_bfree) * found.f_frsize).sum();
    // This sum is cheap and never too low. Shares take a walk through each process's pages.
    if files + processes.iter().map(|&(pid, _)| resident(pid)).sum::<u64>() <= most {
        return false;
    }
    let devices = filesystems.iter().filter_map(|folder| fstat(folder).ok());
    let devices: Vec<_> =
        devices.map(|found| format!("{:02x}:{:02x}", major(found.st_dev), minor(found.st_dev))).collect();
    let shares = || {
        let owners = processes.iter().filter(|&&(pid, parent)| !has_same_memory(pid, parent));
        owners.map(|&(pid, _)| share(pid, &devices).unwrap_or_else(|| resident(pid))).sum::<u64>()
    };
    // Shares grow when a process exits, so a sum that is taken meanwhile is too high.
    (0..3).all(|_| files + shares() > most)
}

fn read(pid: i32, file: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).ok()?).into_owned())
}

/// The bytes that a line such as `Pss:  12 kB` gives, if it has this name.
fn size(line: &str, name: &str) -> Option<u64> {
    Some(line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| size(line, name))
}

/// A process's resident bytes that no file on a disk backs, whoever else has them.
fn resident(pid: i32) -> u64 {
    let status = read(pid, "status").unwrap_or_default();
    ["RssAnon:", "RssShmem:"].into_iter().filter_map(|name| field(&status, name)).sum()
}

/// Its share of those bytes, without the files on `devices`, which are counted apart.
fn share(pid: i32, devices: &[String]) -> Option<u64> {
    let totals = read(pid, "smaps_rollup")?;
    let (private, mut shared) = (field(&totals, "Pss_Anon:")?, field(&totals, "Pss_Shmem:")?);
    if shared > 0 {
        let (mut is_counted, mut mapped) = (false, 0);
        for line in read(pid, "smaps")?.lines() {
            let mut words = line.split_whitespace();
            if words.next().is_some_and(|first| !first.ends_with(':')) {
                is_counted = words.nth(2).is_some_and(|device| devices.iter().any(|counted| counted == device));
            } else if let Some(bytes) = size(line, "Pss:") {
                mapped = bytes;
            } else if let Some(copied) = size(line, "Anonymous:").filter(|_| is_counted) {
                shared = shared.saturating_sub(mapped.saturating_sub(copied));
            }
        }
    }
    Some(private + shared)
}

/// A child of `vfork` or `posix_spawn` has its parent's memory until it executes a program.
fn has_same_memory(pid: i32, parent: i32) -> bool {
    const KCMP_VM: usize = 1;
    // SAFETY: the call takes no address.
    unsafe { libc::syscall(libc::SYS_kcmp, pid, parent, KCMP_VM, 0usize, 0usize) == 0 }
}
