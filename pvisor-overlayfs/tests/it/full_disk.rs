//! A Bundle on a small disk of its own, which its Attempt fills.

use std::{path::PathBuf, process::Command};

use bundle::{Bundle, Retention};
use pvisor_core::Run;
use pvisor_overlayfs::{Backend, Selection, Stage};

use crate::site::{Site, changes, shell};

const FILL: &str = "tr '\\0' x < /dev/zero > log 2> /dev/null || true";

/// Gives the folder of a 16 MiB disk in a process of its own, whose mounts end with it. In the first process it gives none.
fn disk(test: &str) -> Option<PathBuf> {
    if let Some(folder) = std::env::var_os("TEST_DISK") {
        return Some(folder.into());
    }
    let (folder, mut command) = (tempfile::tempdir().unwrap(), Command::new("unshare"));
    command.args(["--mount", "sh", "-ec", "mount -t tmpfs -o size=16m none \"$TEST_DISK\"; exec \"$@\"", "sh"]);
    command.arg(std::env::current_exe().unwrap()).args(["--exact", test, "--include-ignored"]);
    let output = command.env("TEST_DISK", folder.path()).output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(said.contains("1 passed"), "{said}");
    None
}

#[test]
#[ignore = "mounts a small disk, as root"]
fn as_root_work_that_filled_the_disk_is_reviewed_dropped_and_cleaned() {
    let Some(disk) = disk("full_disk::as_root_work_that_filled_the_disk_is_reviewed_dropped_and_cleaned") else {
        return;
    };
    let small = "mkdir many; for n in $(seq 100); do yes $n | head -c 100000 > many/$n; done";
    for backend in [Backend::Overlay, Backend::Copy] {
        let site = Site::new(backend);
        let start = || site.start_run(Run::builder(disk.join("bundle")).filesystem(site.driver()));
        let live = start();
        live.sh(format!("echo work > a; {small}; {FILL}"));
        let bundle = live.finish();
        shell(&disk, FILL);
        let stage = Stage::open(&bundle).unwrap();
        assert_eq!(changes(&stage).len(), 102);
        assert!(bundle.verify().unwrap().is_intact());
        shell(&disk, "rm log");
        stage.apply(Selection::paths(["a", "many/7"])).unwrap();
        assert_eq!(site.host("cat a; uniq many/7"), "work\n7\n");
        shell(&disk, FILL);
        stage.drop().unwrap();
        shell(&disk, format!("rm log; {FILL}"));
        assert_eq!(Retention::new().max_bytes(0).clean(&disk).unwrap().len(), 1);
        shell(&disk, "rm log");

        // What a killed host leaves, with its reserve and with none.
        for loses_reserve in [false, true] {
            let live = start();
            live.sh("echo work > b; head -c 2000000 /dev/urandom > large");
            shell(&disk, "cp -a bundle killed");
            live.stage().drop().unwrap();
            shell(&disk, format!("rm -r bundle {}; {FILL}", if loses_reserve { "killed/reserve" } else { "" }));
            let killed = disk.join("killed");
            if !loses_reserve {
                let stage = Stage::open(&Run::recover(&killed).unwrap()).unwrap();
                assert!(changes(&stage).contains(&"added large".into()));
            }
            Stage::discard(&killed).unwrap();
            assert!(!killed.join("stage").exists());
            assert!(Bundle::open(&killed).unwrap().verify().unwrap().is_intact());
            shell(&disk, "rm -r killed log");
        }
    }
}
