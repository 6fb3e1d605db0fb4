//! What the user did beside a host that was killed is never taken for the Attempt's work.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
};

use pvisor_core::Run;
use pvisor_overlayfs::{Backend, ConflictKind, Selection, Stage};

use crate::site::{Site, conflicts, helper, host_until_killed, shell};

const AGENT: &str = "rm -r build; echo agent > new; mv new notes; echo agent > fresh";

/// The stage of a host that was killed after [`AGENT`], beside which the user then ran `user`.
fn killed(site: &Site, user: &str, keeps_listing: bool) -> Stage {
    site.host("mkdir build thesis; echo 1 > build/out; echo only > thesis/draft; echo old > notes");
    let role = format!("{} {}", site.backend, site.top.display());
    let mut host = helper("killed::the_users_changes_are_conflicts", &role).stdout(Stdio::piped()).spawn().unwrap();
    let ready = BufReader::new(host.stdout.take().unwrap()).lines().any(|line| line.unwrap() == "ready");
    host.kill().and_then(|()| host.wait()).unwrap();
    assert!(ready);
    site.host(user);
    if !keeps_listing {
        shell(&site.top, "rm killed/stage/live-listing-0");
    }
    Stage::open(&Run::recover(site.top.join("killed")).unwrap()).unwrap()
}

#[test]
fn the_users_changes_are_conflicts() {
    host_until_killed(async |attempt| {
        attempt.command("sh").args(["-ec", AGENT]).output().await.unwrap();
    });
    for (backend, keeps_listing) in [(Backend::Overlay, true), (Backend::Overlay, false), (Backend::Copy, true)] {
        let site = Site::new(backend);
        let stage = killed(&site, "mv thesis build/thesis; rm notes", keeps_listing);
        let (before, found) = (site.tree(), conflicts(stage.apply(Selection::all())));
        assert!(found.iter().any(|(path, _)| path.starts_with("build")), "{found:?}");
        assert!(found.contains(&("notes".into(), ConflictKind::Deleted)), "{found:?}");
        assert!(stage.apply(Selection::paths(["build"])).is_err());
        assert_eq!(site.tree(), before);
        // Only a listing tells that the user never had this file.
        assert_eq!(stage.apply(Selection::paths(["fresh"])).is_ok(), keeps_listing);
    }
}

#[test]
fn the_users_other_work_is_no_conflict() {
    let site = Site::new(Backend::Overlay);
    killed(&site, "echo mine > mine; mv thesis paper", true).apply(Selection::all()).unwrap();
    assert_eq!(site.host("ls; cat notes"), "fresh\nmine\nnotes\npaper\nagent\n");
}
