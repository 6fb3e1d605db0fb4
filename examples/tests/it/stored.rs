//! What a release stored opens whole in this one. `docs/compatibility.md` says how a release adds its set.
//!
//! Each module writes its part of a set, and checks it. The governance database's is in `pvisor-core`'s tests.

mod bundles;
mod crashes;
mod dataset;
mod exchanges;
mod flags;
mod policy;
mod runs;
mod versions;

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::Value;
use tempfile::TempDir;

/// Makes a test of each check for each release, and one that puts a fresh set through them all.
macro_rules! checks {
    ($($module:ident::$check:ident),* $(,)?) => {
        mod release_0_1 {
            $(#[tokio::test(flavor = "multi_thread")]
            async fn $check() {
                super::$module::$check(super::Set::released("0.1")).await;
            })*
        }

        async fn check_all(folder: &Path) {
            $(Box::pin($module::$check(Set::copy_of(folder))).await;)*
        }
    };
}

checks!(
    bundles::every_event_is_read_whole,
    bundles::a_half_applied_stage_is_undone_and_applied,
    bundles::an_archive_is_imported_and_applied,
    bundles::a_fork_keeps_its_lineage_and_its_files,
    bundles::a_run_is_replayed_as_it_was_before,
    bundles::an_unsealed_bundle_is_recovered_and_retried,
    crashes::a_stage_that_was_gathered_after_a_crash_is_applied,
    crashes::an_interrupted_apply_is_taken_back_or_finished,
    crashes::a_dropped_stage_stays_dropped,
    exchanges::every_api_keeps_its_stream_and_its_steps,
    dataset::every_snapshot_and_revision_has_its_rows,
    dataset::a_dataset_takes_more_and_is_rebuilt,
    policy::a_policy_file_keeps_its_digest,
    flags::every_flag_is_still_offered,
    versions::a_newer_bundle_is_refused,
    versions::a_newer_stage_is_refused,
    versions::a_newer_archive_is_refused,
    versions::a_newer_dataset_is_refused,
    versions::a_newer_policy_file_is_refused,
);

#[tokio::test(flavor = "multi_thread")]
async fn a_fresh_set_passes_the_same_checks() {
    let destination = std::env::var_os("PERSISTING_SAVE_FIXTURES");
    // Stored files name the folder that they were made in.
    let folder = match destination {
        Some(_) => tempfile::Builder::new().prefix("persisting-fixtures").rand_bytes(0).tempdir_in("/tmp"),
        None => tempfile::tempdir(),
    };
    let site = Set(folder.unwrap());
    let dataset = dataset::open_or_create(&site.at("set/dataset")).await;
    Box::pin(runs::write(&site, &dataset)).await;
    Box::pin(dataset::write(&site, &dataset)).await;
    Box::pin(crashes::write(&site)).await;
    Box::pin(exchanges::write(&site)).await;
    policy::write(&site);
    flags::write(&site);

    // With the first folder gone, nothing can lean on it.
    let fresh = Set::copy_of(&site.at("set"));
    drop((dataset, site));
    if let Some(destination) = &destination {
        assert!(!Path::new(destination).join("finished").exists(), "{destination:?} holds a set already");
        copy(fresh.0.path(), Path::new(destination));
    }
    check_all(fresh.0.path()).await;
}

/// A folder of a test's own.
struct Set(TempDir);

impl Set {
    fn released(release: &str) -> Self {
        Self::copy_of(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(release))
    }

    fn copy_of(folder: &Path) -> Self {
        let set = Self(tempfile::tempdir().unwrap());
        copy(folder, set.0.path());
        set
    }

    fn at(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.at(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        write(&self.at(name), contents.as_ref());
    }

    /// The last file in `folder`, by name, that starts with `prefix`.
    fn find(&self, folder: &str, prefix: &str) -> String {
        let names = fs::read_dir(self.at(folder)).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
        let name = names.filter(|name| name.starts_with(prefix)).max();
        format!("{folder}/{}", name.unwrap_or_else(|| panic!("{folder} has no {prefix}")))
    }
}

fn write(path: &Path, contents: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}

/// Keeps no more than git does: no empty folders, modes, times or hard links.
fn copy(from: &Path, to: &Path) {
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.file_type().unwrap().is_dir() {
            true => copy(&entry.path(), &to.join(entry.file_name())),
            false => write(&to.join(entry.file_name()), &fs::read(entry.path()).unwrap()),
        }
    }
}

/// Equality, except that objects may have gained members.
fn holds(found: &Value, expected: &Value) -> bool {
    match (found, expected) {
        (Value::Object(found), Value::Object(expected)) => {
            expected.iter().all(|(key, value)| holds(found.get(key).unwrap_or(&Value::Null), value))
        }
        (Value::Array(found), Value::Array(expected)) => {
            found.len() == expected.len() && found.iter().zip(expected).all(|(found, expected)| holds(found, expected))
        }
        _ => found == expected,
    }
}

#[track_caller]
fn assert_holds(found: &Value, expected: &Value) {
    assert!(holds(found, expected), "found    {found}\nexpected {expected}");
}
