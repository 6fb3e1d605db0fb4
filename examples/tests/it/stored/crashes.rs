//! Stages that a crash has touched, and one that was dropped.

use std::fs::{self, File};

use bundle::{BundleCodec, EffectState, Outcome, archive::TarZstd};
use pvisor_core::Run;
use pvisor_overlayfs::{Error, OverlayFs, Selection, Stage};

use super::{
    Set,
    bundles::{half_applied, open, read_whole, tree},
    runs::{until, workspace},
};

/// Its second file is too large for the pack.
const SCRIPT: &str = "echo 4 >> notes; yes | head -c 1100000 > large; rm gone";

pub(super) async fn write(site: &Set) {
    let start = async |bundle: &str, project: &str| {
        let driver = OverlayFs::new(workspace(site, project, &[]));
        let attempt = Run::builder(site.at(bundle)).filesystem(driver).start().await.unwrap();
        let status = attempt.command("sh").args(["-ec", &format!("umask 022; {SCRIPT}")]).status().await.unwrap();
        assert!(status.success());
        attempt
    };
    drop(start("gathered", "abandoned").await);
    until(async || Run::recover(site.at("gathered")).is_ok()).await;
    let bundle = Run::recover(site.at("gathered")).unwrap();
    Stage::open(&bundle).unwrap();
    // Only in an archive does the large file stay small.
    TarZstd::new().export(&bundle, File::create(site.at("set/gathered.tar.zst")).unwrap()).unwrap();

    let bundle = start("set/dropped", "unwanted").await.finish(Outcome::Failed).await.unwrap();
    Stage::open(&bundle).unwrap().drop().unwrap();
}

pub(super) async fn a_stage_that_was_gathered_after_a_crash_is_applied(set: Set) {
    let archive = File::open(set.at("gathered.tar.zst")).unwrap();
    let bundle = TarZstd::new().import(archive, set.at("gathered"), 2 << 20).unwrap();
    read_whole(&bundle);
    assert_eq!(bundle.outcome(), Outcome::Interrupted);
    assert!(set.json("gathered/state/attachments.json")["late"].is_array());
    assert_eq!(set.read(&set.find("gathered/stage", "blob-")).len(), 1_100_000);

    let project = workspace(&set, "project", &[]);
    Stage::open_at(&bundle, [&project]).unwrap().apply(Selection::all()).unwrap();
    assert_eq!(tree(&project), tree(&workspace(&set, "direct", &[SCRIPT])));
}

pub(super) async fn an_interrupted_apply_is_taken_back_or_finished(set: Set) {
    for (phase, completed) in [("swapping", false), ("committed", true)] {
        // A batch is one file through all its phases, and the Effects are settled last.
        let set = Set::copy_of(set.0.path());
        let project = half_applied(&set);
        let applied = tree(&project);
        let batch = |name| set.at(&format!("finished/state/staging/{name}.json"));
        fs::rename(batch("applied-1"), batch(phase)).unwrap();
        fs::remove_file(set.at("finished/state/effects.json")).unwrap();

        let stage = Stage::open_at(&open(&set, "finished"), [&project]).unwrap();
        let recovery = stage.recovery().unwrap();
        assert_eq!((recovery.completed, recovery.kept.len()), (completed, 0));
        assert_eq!(tree(&project), if completed { applied } else { tree(&workspace(&set, "untouched", &[])) });
        assert_eq!(stage.review().unwrap().changes.len(), if completed { 5 } else { 7 });
    }
}

pub(super) async fn a_dropped_stage_stays_dropped(set: Set) {
    let bundle = open(&set, "dropped");
    let dropped = bundle.effects().unwrap().into_iter().filter(|effect| effect.state == EffectState::Dropped);
    assert_eq!(dropped.map(|effect| effect.target).collect::<Vec<_>>(), ["gone", "large", "notes"]);
    let stage = Stage::open_at(&bundle, [workspace(&set, "project", &[])]);
    let result = stage.and_then(|stage| stage.apply(Selection::all()));
    assert!(matches!(result, Err(Error::Dropped { .. })), "{result:?}");
}
