//! SQL on a Ballista scheduler and two executors, each a process of its own, over a Dataset in S3.

use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use bundle::EventSink;
use pchronicle_core::cluster::{Cluster, Nodes, run_executor, run_scheduler};
use pchronicle_core::{Error, Location, Query, Recipe, Table};
use serde_json::{Value, json};

use crate::fixture::{Fixture, Script, atif, child, heavy, open, table};
use crate::seaweed::free_ports;

struct Node(Child);

impl Drop for Node {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

async fn serve(location: Location, job: Value) {
    let nodes = Nodes::serving([&open(location).await]);
    let port = |name: &str| job[name].as_u64().unwrap() as u16;
    let Some(folder) = job["folder"].as_str() else {
        let mut config = nodes.scheduler();
        (config.external_host, config.bind_port) = ("127.0.0.1".into(), port("scheduler"));
        (config.executor_timeout_seconds, config.expire_dead_executor_interval_seconds) = (8, 1);
        return run_scheduler(config, ([127, 0, 0, 1], port("scheduler")).into()).await.unwrap();
    };
    let mut config = nodes.executor().unwrap();
    (config.scheduler_host, config.scheduler_port) = ("127.0.0.1".into(), port("scheduler"));
    (config.external_host, config.port, config.grpc_port) = (Some("127.0.0.1".into()), port("flight"), port("grpc"));
    (config.work_dir, config.vcores, config.executor_heartbeat_interval_seconds) = (Some(folder.into()), 1, 1);
    run_executor(config).await.unwrap();
}

async fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

async fn start(it: &Fixture, job: Value, port: u16) -> Node {
    let node = Node(it.spawn(&job.to_string()).stdin(Stdio::null()).spawn().unwrap());
    until("a node listens", || TcpStream::connect(("127.0.0.1", port)).is_ok()).await;
    node
}

/// The jobs for which an executor has begun to write results.
fn jobs(folder: &Path) -> Vec<std::ffi::OsString> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name()).collect()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs SeaweedFS"]
async fn slow_a_cluster_gives_the_same_answers_and_outlives_an_executor() {
    if let Some((location, job)) = child() {
        return serve(location, serde_json::from_str(&job).unwrap()).await;
    }
    let it = Fixture::s3().await;
    for batch in 0..6 {
        (0..12).for_each(|n| drop(it.write(&format!("{batch}-{n}.json"), heavy(&format!("{batch}-{n}"), n, 60_000))));
        it.ingest().await;
    }
    it.write("0-0.json", atif("changed", 1000));
    it.ingest().await.snapshot.revise(Recipe::new().filter("prompt_tokens = 1000")).await.unwrap();
    it.dataset.event_sink().append(&Script::new().whole("live")).await.unwrap();
    let snapshot = it.dataset.snapshot().await.unwrap();
    assert!(snapshot.files(Table::Steps).iter().any(|file| !file.superseded.is_empty()));

    let [scheduler, a, b, c, d] = free_ports();
    let folders = ["first", "second"].map(|name| it.scratch.path().join(name));
    let _scheduler = start(&it, json!({"scheduler": scheduler}), scheduler).await;
    let executor = |flight, grpc, folder| {
        start(&it, json!({"scheduler": scheduler, "flight": flight, "grpc": grpc, "folder": folder}), flight)
    };
    let (victim, _survivor) = (executor(a, b, &folders[0]).await, executor(c, d, &folders[1]).await);
    let cluster = Cluster::new(&format!("http://127.0.0.1:{scheduler}")).unwrap().partitions(6.try_into().unwrap());
    let far = async |query: Query| query.on(&cluster).timeout(Duration::from_secs(300)).collect().await;

    for query in [
        snapshot.sql("SELECT model_name, count(*), sum(prompt_tokens) FROM steps GROUP BY 1 ORDER BY 1"),
        snapshot.sql("SELECT count(*) FROM tool_calls"),
        snapshot.sql("SELECT session_id, arguments->>'command' AS a, arguments->'command' AS b FROM runs JOIN tool_calls USING (run_key) WHERE result LIKE $1").bind("files%"),
        snapshot.sql("SELECT date_trunc('day', started_at) AS day, count(*) FROM runs GROUP BY 1 ORDER BY 1").time_zone("Asia/Tokyo"),
        snapshot.sql("SELECT kind, target FROM events LEFT JOIN effects USING (run_id) ORDER BY seq"),
        snapshot.sql("SELECT revision_id, kind, created_at FROM revisions"),
        snapshot.sql("SELECT task FROM runs WHERE prompt_tokens = (SELECT max(prompt_tokens) FROM steps)"),
        snapshot.sql("SELECT * FROM effects"),
    ] {
        let remote = far(query.clone()).await.unwrap_or_else(|error| panic!("{query:?}: {error}"));
        assert_eq!(table(&remote), table(&query.collect().await.unwrap()));
    }
    assert!(matches!(far(snapshot.sql("DELETE FROM runs")).await, Err(Error::NotReadOnly { .. })));

    let slow = snapshot.sql(
        "SELECT step_id, count(*), sum(length(regexp_replace(s.message, '[a-c]+[0-4]', '', 'g')) + length(regexp_replace(result, '[d-f]+[5-9]', '', 'g'))) \
         FROM steps s LEFT JOIN tool_calls USING (run_key, step_id) GROUP BY 1 ORDER BY 1",
    );
    let expected = table(&slow.clone().collect().await.unwrap());
    let earlier = jobs(&folders[0]);
    let mut running = std::pin::pin!(far(slow));
    tokio::select! {
        _ = &mut running => panic!("the query ended before the executor could be killed"),
        () = until("the executor works on the query", || jobs(&folders[0]).iter().any(|job| !earlier.contains(job))) => drop(victim),
    }
    assert_eq!(table(&running.await.unwrap()), expected);

    // Executors check what they read, as a single machine does.
    let file = it.files().await.into_iter().find(|file| snapshot.files(Table::Events)[0].url.ends_with(file)).unwrap();
    let mut bytes = it.read_file(&file).await;
    bytes[20] ^= 1;
    it.replace_file(&file, bytes).await;
    let error = far(snapshot.sql("SELECT * FROM events")).await.unwrap_err().to_string();
    assert!(error.contains(&file), "{error}");
}
