use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

use bundle::{Dimension, Effect, EffectState, Error, Identity, Listed, Outcome, Recorder, Retention};

use crate::fixture::sealed;

fn names(listed: &[Listed]) -> Vec<&str> {
    listed.iter().map(|listed| listed.path.file_name().unwrap().to_str().unwrap()).collect()
}

#[test]
fn cleaning_takes_the_oldest_first_and_spares_live_and_unreviewed_work() {
    let folder = tempfile::tempdir().unwrap();
    let top = folder.path();
    let staged = Recorder::create(top.join("staged"), Identity::new()).unwrap();
    staged.record(&Effect::new(Dimension::FileWrite, "added", "file", EffectState::Staged)).unwrap();
    staged.seal(Outcome::Succeeded).unwrap();
    sealed(&top.join("old"));
    sealed(&top.join("new"));
    let _live = Recorder::create(top.join("live"), Identity::new()).unwrap();
    fs::create_dir(top.join("not a bundle")).unwrap();

    let listed = bundle::Bundle::list(top).unwrap();
    assert_eq!(names(&listed), ["new", "old", "staged", "live"]);
    assert!(matches!(listed[3].manifest, Err(Error::InUse { .. })));
    let total: u64 = listed.iter().map(|listed| listed.bytes).sum();

    assert!(Retention::new().max_bytes(total).max_age(Duration::from_secs(3600)).clean(top).unwrap().is_empty());
    assert_eq!(names(&Retention::new().max_bytes(total - 1).clean(top).unwrap()), ["old"]);
    assert_eq!(names(&Retention::new().max_age(Duration::ZERO).clean(top).unwrap()), ["new"]);
    assert_eq!(names(&Retention::new().max_bytes(0).remove_staged().clean(top).unwrap()), ["staged"]);
    assert_eq!(fs::read_dir(top).unwrap().count(), 2);
}

#[test]
fn clearing_copes_with_depth_and_modes_and_follows_no_link() {
    let (folder, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    fs::write(outside.path().join("kept"), "").unwrap();
    fs::create_dir_all(folder.path().join(vec!["d"; 200].join("/"))).unwrap();
    std::os::unix::fs::symlink(outside.path(), folder.path().join("d/link")).unwrap();
    fs::set_permissions(folder.path().join("d/d"), fs::Permissions::from_mode(0o000)).unwrap();
    let dir = bundle::cap_std::fs::Dir::open_ambient_dir(folder.path(), bundle::cap_std::ambient_authority()).unwrap();
    bundle::internal::folder::clear(&dir).unwrap();
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    assert!(outside.path().join("kept").exists());
}
