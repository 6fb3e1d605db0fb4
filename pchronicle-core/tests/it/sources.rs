//! The `Source` trait: our implementations, a host's, and ones that misbehave.

use std::io::{self, Cursor, Read};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use pchronicle_core::object_store::ObjectStoreExt;
use pchronicle_core::source::{FileSource, ObjectSource, Source, SourceItem};
use pchronicle_core::{Location, Obstacle, conformance};
use serde_json::json;

use crate::fixture::{Fixture, atif};

#[path = "../../examples/sqlite_source/chats.rs"]
mod chats;

#[cfg(feature = "s3")]
#[tokio::test]
async fn an_odd_key_in_a_bucket_costs_only_its_own_object() {
    use std::io::{BufRead, BufReader, Write};

    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let access = pchronicle_core::S3Access::new("a", "b").endpoint(format!("http://{}", server.local_addr().unwrap()));
    let keys =
        ["runs/a.json", "runs/logs//build.txt", "runs/../b.txt", "runs/c&#x1;.txt", "runs//d.json", "runs/z.json"];
    let entry = |key| {
        format!("<Contents><Key>{key}</Key><Size>9</Size><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>")
    };
    let listing = format!("<ListBucketResult>{}</ListBucketResult>", keys.map(entry).concat());
    std::thread::spawn(move || {
        for mut stream in server.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let (status, body) = match head[0].split(' ').nth(1).unwrap() {
                path if path.contains("list-type") => (200, listing.clone()),
                path @ ("/bucket/runs/a.json" | "/bucket/runs/z.json") => (200, atif(path, 1).to_string()),
                _ => (404, String::new()),
            };
            let fields = "connection: close\r\netag: \"1\"\r\nlast-modified: Thu, 01 Jan 2026 00:00:00 GMT";
            write!(stream, "HTTP/1.1 {status} -\r\n{fields}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).ok();
        }
    });
    let source = ObjectSource::new(Location::s3("s3://bucket/runs", &access).unwrap());
    let report = Fixture::memory().await.dataset.ingest().source(source).await.unwrap();
    assert_eq!((report.added, report.set_aside.len()), (2, 1));
    assert!(report.set_aside[0].reason.contains("rename it"), "{}", report.set_aside[0]);
}

on_every_store!(objects_conform_and_are_ingested);

async fn objects_conform_and_are_ingested(it: Fixture) {
    let under = |prefix| ObjectSource::new(Location::object_store("store://test", Arc::clone(&it.raw), prefix));
    it.replace_file("checked/.keep", vec![0]).await;
    let store = Arc::clone(&it.raw);
    let set = move |name: &str, bytes: Option<&[u8]>| {
        let (path, runtime) = (
            pchronicle_core::object_store::path::Path::parse(format!("checked/{name}")).unwrap(),
            tokio::runtime::Handle::current(),
        );
        match bytes {
            Some(bytes) => runtime.block_on(store.put(&path, bytes.to_vec().into())).map(drop)?,
            None => runtime.block_on(store.delete(&path))?,
        }
        Ok(())
    };
    conformance::source(under("checked"), set).await;

    for n in 0..20 {
        it.replace_file(&format!("logs/{n}.json"), atif("a", n).to_string().into()).await;
    }
    let padded = format!("{}\n{}{}\n", atif("b", 100), " ".repeat(9 << 20), atif("c", 100));
    it.replace_file("logs/large.jsonl", padded.into()).await;
    assert_eq!(it.dataset.ingest().source(under("logs")).strict().await.unwrap().added, 21);
    it.replace_file("logs/0.json", atif("a", 30).to_string().into()).await;
    let report = it.dataset.ingest().source(under("logs")).source(under("logs/1.json")).await.unwrap();
    assert_eq!((report.added, report.updated, report.unchanged), (0, 1, 20));
    assert_eq!(it.rows("SELECT sum(prompt_tokens) FROM runs").await, json!([[420]]));
    for name in ["own/dataset.json", "own/log/1.json", "own/train_dataset.json", "own/train_more.json"] {
        it.replace_file(name, atif(name, 1).to_string().into()).await;
    }
    crate::fixture::open(Location::object_store("store://test", Arc::clone(&it.raw), "own/real")).await;
    assert_eq!(it.dataset.ingest().source(under("own")).strict().await.unwrap().added, 4);
    assert!(it.dataset.ingest().source(under("typo")).await.is_err());
}

fn set_file(root: std::path::PathBuf) -> impl FnMut(&str, Option<&[u8]>) -> io::Result<()> {
    move |name, bytes| {
        bytes.map_or_else(|| std::fs::remove_file(root.join(name)), |bytes| std::fs::write(root.join(name), bytes))
    }
}

#[tokio::test]
async fn files_conform_behind_any_pointer() {
    let folder = tempfile::tempdir().unwrap();
    let source: Arc<dyn Source> = Arc::new(FileSource::new(folder.path()));
    conformance::source(Box::new(source), set_file(folder.path().into())).await;
}

#[tokio::test]
#[should_panic = "a version changes whenever the bytes do"]
async fn a_source_with_stuck_versions_does_not_conform() {
    struct Stuck(FileSource);
    impl Source for Stuck {
        fn name(&self) -> String {
            self.0.name()
        }
        fn list(&self) -> io::Result<Vec<SourceItem>> {
            Ok(self.0.list()?.iter().map(|item| SourceItem::new(item.path()).version("1")).collect())
        }
        fn open(&self, item: &SourceItem) -> io::Result<Box<dyn Read + Send + '_>> {
            self.0.open(item)
        }
        fn version(&self, _: &SourceItem) -> io::Result<Option<String>> {
            Ok(Some("1".into()))
        }
    }
    let folder = tempfile::tempdir().unwrap();
    conformance::source(Stuck(FileSource::new(folder.path())), set_file(folder.path().into())).await;
}

#[tokio::test]
async fn the_sqlite_example_conforms() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("app.db");
    let database = rusqlite::Connection::open(&path).unwrap();
    database.execute_batch(chats::SCHEMA).unwrap();
    let set = move |name: &str, bytes: Option<&[u8]>| {
        let changed = match bytes {
            Some(bytes) => database.execute(chats::SAVE, (name, bytes)),
            None => database.execute("DELETE FROM chats WHERE id = ?1", [name]),
        };
        changed.map(drop).map_err(io::Error::other)
    };
    conformance::source(chats::Chats::open(&path).unwrap(), set).await;
}

/// One item, whose bytes at its nth opening are `bytes(n)`, and whose version is `version(openings)`.
#[derive(Clone)]
struct Restless {
    opened: Arc<AtomicUsize>,
    bytes: Arc<Mutex<dyn Fn(usize) -> String + Send>>,
    version: fn(usize) -> usize,
}

impl Restless {
    fn new(bytes: impl Fn(usize) -> String + Send + 'static, version: fn(usize) -> usize) -> Self {
        Self { opened: Arc::default(), bytes: Arc::new(Mutex::new(bytes)), version }
    }
}

impl Source for Restless {
    fn name(&self) -> String {
        "restless".into()
    }
    fn list(&self) -> io::Result<Vec<SourceItem>> {
        let item = SourceItem::new("test:item");
        Ok(vec![item.clone().version(self.version(&item)?.unwrap())])
    }
    fn open(&self, _: &SourceItem) -> io::Result<Box<dyn Read + Send + '_>> {
        Ok(Box::new(Cursor::new(self.bytes.lock().unwrap()(self.opened.fetch_add(1, Ordering::SeqCst)))))
    }
    fn version(&self, _: &SourceItem) -> io::Result<Option<String>> {
        Ok(Some((self.version)(self.opened.load(Ordering::SeqCst)).to_string()))
    }
}

#[tokio::test]
async fn an_unchanged_item_is_not_opened_again_even_if_it_was_set_aside() {
    for text in [atif("a", 1).to_string(), "{".to_owned()] {
        let (it, source) = (Fixture::memory().await, Restless::new(move |_| text.clone(), |_| 0));
        for _ in 0..2 {
            it.reopen().await.ingest().source(source.clone()).await.unwrap();
            assert_eq!(source.opened.load(Ordering::SeqCst), 1);
        }
    }
}

#[tokio::test]
async fn an_item_that_changes_while_it_is_read_is_pinned_only_in_a_state_that_it_had() {
    // Small items are read whole, and large ones as a stream.
    for padding in [0, 5 << 20] {
        let line = move |tokens: usize| format!("{}{}\n", " ".repeat(padding), atif("a", tokens as u64));

        let it = Fixture::memory().await;
        let report = it.dataset.ingest().source(Restless::new(line, |opened| opened)).await.unwrap();
        assert_eq!((report.set_aside[0].obstacle, report.snapshot.info().runs), (Obstacle::Unsteady, 0));

        let settling = Restless::new(move |opened| line(opened.min(1)), |opened| opened.min(1));
        let snapshot = it.dataset.ingest().source(settling).await.unwrap().snapshot;
        let source = snapshot.sources().await.unwrap().remove(0);
        assert_eq!(source.digest, Some(bundle::Digest::of(line(1).as_bytes())));
        assert_eq!(it.rows("SELECT prompt_tokens FROM runs").await, json!([[1]]));

        // A log that never stops growing is still taken, as far as it had come.
        let growing = Restless::new(
            move |opened| line(1) + &(0..=opened).map(|n| format!("{}\n", atif("b", n as u64))).collect::<String>(),
            |opened| opened + 9,
        );
        for runs in [2, 4] {
            assert_eq!(it.dataset.ingest().source(growing.clone()).await.unwrap().snapshot.info().runs, runs);
        }
    }
}
