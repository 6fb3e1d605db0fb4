//! A damaged file is named, and never misread.

use pchronicle_core::object_store::ObjectStoreExt;
use pchronicle_core::{Dataset, Error};

use crate::fixture::{Fixture, atif, heavy};

on_every_store!(a_damaged_table_file_is_named, a_damaged_commit_is_named, a_newer_version_is_refused_and_left_alone);

fn assert_names(error: &Error, file: &str) {
    assert!(matches!(error, Error::Damaged { path, .. } if path.ends_with(file)), "{file}: {error}");
}

async fn a_damaged_table_file_is_named(it: Fixture) {
    it.write("a.json", heavy("a", 1, 200_000));
    it.ingest().await;
    let files = it.files().await;
    let named = |table: &str| files.iter().find(|file| file.starts_with(&format!("data/{table}"))).unwrap();
    let (file, good) = (named("steps"), it.read_file(named("steps")).await);
    let flip = |at: usize| {
        let mut bytes = good.clone();
        bytes[at] ^= 1;
        Some(bytes)
    };
    let flips = [10, good.len() / 2, good.len() - 900, good.len() - 20, good.len() - 6, good.len() - 1].map(flip);
    let others =
        [good[..good.len() / 2].to_vec(), [&good[..], b"more"].concat(), Vec::new(), it.read_file(named("runs")).await];
    for bytes in flips.into_iter().chain(others.map(Some)).chain([None]) {
        match bytes {
            Some(bytes) => it.replace_file(file, bytes).await,
            None => it.raw.delete(&file.as_str().into()).await.unwrap(),
        }
        let snapshot = it.reopen().await.snapshot().await.unwrap();
        assert_names(&snapshot.sql("SELECT * FROM steps").collect().await.unwrap_err(), file);
        assert!(snapshot.sql("SELECT * FROM runs").collect().await.is_ok());
        let damage = it.dataset.verify().await.unwrap();
        assert_eq!(damage.len(), 1);
        assert_names(&damage[0], file);
    }

    // Damage that comes after a file was opened is caught too, and is not copied into new files.
    it.replace_file(file, good.clone()).await;
    it.write("b.json", atif("b", 1));
    let snapshot = it.ingest().await.snapshot;
    snapshot.sql("SELECT * FROM steps").collect().await.unwrap();
    for bytes in [flip(good.len() / 2).unwrap(), good[..100].to_vec()] {
        it.replace_file(file, bytes).await;
        assert_names(&snapshot.sql("SELECT * FROM steps").collect().await.unwrap_err(), file);
        assert_names(&it.dataset.compact().await.unwrap_err(), file);
    }
    it.dataset.rebuild().await.unwrap().sql("SELECT * FROM steps").collect().await.unwrap();
}

async fn a_damaged_commit_is_named(it: Fixture) {
    it.write("a.json", atif("a", 1));
    it.ingest().await;
    let (commit, first) = ("log/00000000000000000001.json", it.read_file("log/00000000000000000000.json").await);
    let good = String::from_utf8(it.read_file(commit).await).unwrap();
    for bytes in [good.replace("\"live_rows\":2", "\"live_rows\":1").into(), good[..100].into(), Vec::new(), first] {
        it.replace_file(commit, bytes).await;
        assert_names(&Dataset::open(it.dataset.location().clone()).await.unwrap_err(), commit);
        assert_names(&it.dataset.verify().await.unwrap()[0], commit);
    }
}

async fn a_newer_version_is_refused_and_left_alone(it: Fixture) {
    let before = it.files().await;
    for file in &before {
        let good = it.read_file(file).await;
        it.replace_file(file, String::from_utf8_lossy(&good).replace("\"version\":2", "\"version\":3").into()).await;
        let error = Dataset::open_or_create(it.dataset.location().clone()).await.unwrap_err();
        assert!(
            matches!(&error, Error::NewerVersion { path, found: 3, supported: 2, .. } if path.ends_with(file)),
            "{error}"
        );
        it.replace_file(file, good).await;
    }
    assert_eq!(it.files().await, before);
}
