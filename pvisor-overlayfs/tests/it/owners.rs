//! Files of other users and groups.

use std::process::Command;

use pvisor_overlayfs::{Backend, OverlayFs, Selection, Stage};

use crate::site::Site;

/// Runs a script on the backend that the driver chooses, applies its changes, and returns that backend.
fn run_and_apply(site: &Site, driver: OverlayFs, script: &str) -> Backend {
    let live = site.start_with(driver);
    live.sh(script);
    let stage: Stage = live.stage();
    stage.apply(Selection::all()).unwrap();
    stage.roots()[0].backend.unwrap()
}

#[test]
#[ignore = "needs root"]
fn as_root_foreign_files_deep_in_the_workspace_are_written_and_keep_their_owners() {
    for owner in ["1234:1234", "0:1234"] {
        let site = Site::new(Backend::Overlay);
        site.host(format!(
            "for n in $(seq 40); do mkdir -p src/$n; (cd src/$n; touch $(seq 50)); done
            mkdir node_modules; (cd node_modules; mkdir $(seq 1600))
            mkdir -p src/9/a/gen; cd src/9/a/gen; echo 1 > old; chown -R {owner} .; chmod 2755 ."
        ));
        run_and_apply(
            &site,
            OverlayFs::new(&site.workspace),
            "cd src/9/a/gen; echo 2 >> old; mkdir sub; echo 3 > sub/new",
        );
        let found = site.host("cd src/9/a/gen; cat old; stat -c '%u:%g %a' old sub sub/new");
        assert_eq!(found, format!("1\n2\n{owner} 644\n0:1234 2755\n0:1234 644\n"));
    }
}

#[test]
#[ignore = "needs root"]
fn as_root_the_overlay_takes_writes_to_foreign_files_as_far_as_their_modes_allow() {
    let site = Site::new(Backend::Overlay);
    site.host("mkdir gen; cd gen; echo 1 | tee open closed; chown -R 1234:1234 .; chmod 777 .; chmod 666 open; chmod 600 closed");
    let script = "cd gen; echo 2 >> open; echo 3 > new; if cat closed || setpriv --reuid 1234 true; then exit 1; fi";
    run_and_apply(&site, OverlayFs::new(&site.workspace).backend(Backend::Overlay), script);
    assert_eq!(site.host("cd gen; cat open new; stat -c %u open"), "1\n2\n3\n1234\n");
}

#[test]
#[ignore = "needs root"]
fn as_root_tools_that_restore_owners_work() {
    let site = Site::new(Backend::Overlay);
    site.host("mkdir pkg; echo hi > pkg/f; ln -s f pkg/l; tar --owner=1000 --group=1000 -cf pkg.tar pkg; rm -r pkg");
    let script = "tar xf pkg.tar; cp -a pkg copy; install -o 1000 -g 1000 pkg/f installed; chown -R 5:5 copy";
    assert_eq!(run_and_apply(&site, OverlayFs::new(&site.workspace), script), Backend::Overlay);
    assert_eq!(site.host("cat pkg/l copy/l installed; stat -c %u pkg/f copy/f installed"), "hi\nhi\nhi\n0\n0\n0\n");
}

#[test]
#[ignore = "needs root"]
fn as_root_an_ordinary_user_writes_in_the_folders_of_a_further_group() {
    const NAME: &str = "owners::as_root_an_ordinary_user_writes_in_the_folders_of_a_further_group";
    let site = Site::new(Backend::Overlay);
    if let Ok(top) = std::env::var("TEST_ROLE") {
        let run = |name, script| run_and_apply(&site, OverlayFs::new(format!("{top}/{name}")), script);
        run("team", "cd a/shared; echo 2 >> ours; echo 2 >> theirs; mkdir sub; echo 3 > sub/new; chgrp 4321 ours");
        site.start_with(OverlayFs::new(format!("{top}/below"))).sh("echo 2 >> a/closed/mine");
        assert_eq!(run("closed", "if echo 2 >> a/file || chown 5 .; then exit 1; fi; touch new"), Backend::Overlay);
        return;
    }
    std::fs::copy(std::env::current_exe().unwrap(), site.workspace.join("tests")).unwrap();
    site.host(
        "chmod 755 ..; mkdir -p team/a/shared below/a/closed closed/a; touch below/a/closed/mine closed/a/file
        chown -R 1234:1234 team below closed; chown 0:0 below/a/closed closed/a closed/a/file
        cd team/a/shared; echo 1 > ours; echo 1 > theirs; chmod 664 *; chown 1234:4321 ours; chown 5:4321 . theirs; chmod 2775 .",
    );
    let mut user = Command::new("setpriv");
    user.args(["--reuid=1234", "--regid=1234", "--groups=4321", "./tests", "--ignored", "--exact", NAME]);
    let output = user.env("TEST_ROLE", &site.workspace).current_dir(&site.workspace).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    let found = site.host("cd team/a/shared; cat theirs; stat -c '%g %a' ours theirs sub sub/new");
    assert_eq!(found, "1\n2\n4321 664\n4321 664\n4321 2755\n4321 644\n");
}
