//! One SeaweedFS server on loopback, shared by this process's tests.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use pchronicle_core::S3Access;
use pchronicle_core::object_store::aws::AmazonS3Builder;
use pchronicle_core::object_store::prefix::PrefixStore;
use pchronicle_core::object_store::{ObjectStore, ObjectStoreExt, RetryConfig};

const KEY: &str = "test-key";
const SECRET: &str = "test-secret";
const BUCKET: &str = "history";

/// The shell stops the server and deletes its folder when its input closes, as this process ends.
const SUPERVISOR: &str = r#"
    cd "$1"; folder=$1; shift
    weed server "$@" >log 2>&1 </dev/null & server=$!
    read -r _
    kill -9 $server; wait $server 2>/dev/null; cd /; rm -rf "$folder"
"#;

struct Server {
    endpoint: String,
    _supervisor: Child,
}

static SERVER: LazyLock<Server> = LazyLock::new(|| std::thread::spawn(start).join().unwrap());

pub(crate) fn free_ports<const N: usize>() -> [u16; N] {
    let listeners = [(); N].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    listeners.each_ref().map(|listener| listener.local_addr().unwrap().port())
}

fn start() -> Server {
    Command::new("weed").arg("version").output().expect("SeaweedFS's `weed` must be on PATH");
    let folder = tempfile::tempdir().unwrap().keep();
    let identity = serde_json::json!({"identities": [{
        "name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin", "Read", "Write", "List"],
    }]});
    std::fs::write(folder.join("s3.json"), identity.to_string()).unwrap();
    let ports = free_ports::<8>();
    let services = ["s3", "master", "volume", "filer"].into_iter().zip(ports.chunks(2));
    let supervisor = Command::new("sh")
        .args(["-c", SUPERVISOR, "sh"])
        .arg(&folder)
        .args(["-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none"])
        .args([
            "-s3",
            "-s3.config=s3.json",
            "-s3.port.iceberg=0",
            "-s3.localSocket=s3.sock",
            "-filer.localSocket=filer.sock",
        ])
        .args(["-master.volumeSizeLimitMB=256", "-volume.max=32", "-volume.minFreeSpace=0"])
        .args(services.flat_map(|(name, ports)| {
            [format!("-{name}.port={}", ports[0]), format!("-{name}.port.grpc={}", ports[1])]
        }))
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let server = Server { endpoint: format!("http://127.0.0.1:{}", ports[0]), _supervisor: supervisor };

    // The first write makes the bucket.
    let (store, start) = (bucket(&server.endpoint), Instant::now());
    let runtime = tokio::runtime::Runtime::new().unwrap();
    while let Err(error) = runtime.block_on(store.put(&"ready".into(), vec![0; 4096].into())) {
        let log = || std::fs::read_to_string(folder.join("log")).unwrap_or_default();
        assert!(start.elapsed() < Duration::from_secs(120), "SeaweedFS did not start: {error}\n{}", log());
        std::thread::sleep(Duration::from_millis(200));
    }
    server
}

fn bucket(endpoint: &str) -> impl ObjectStore + use<> {
    let builder = AmazonS3Builder::new().with_endpoint(endpoint).with_allow_http(true).with_bucket_name(BUCKET);
    let builder = builder.with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() });
    builder.with_access_key_id(KEY).with_secret_access_key(SECRET).build().unwrap()
}

pub(crate) fn access(endpoint: &str) -> S3Access {
    S3Access::new(KEY, SECRET).endpoint(endpoint)
}

/// An unused place in the bucket: its endpoint and URL with a space between, and its objects.
pub(crate) fn new_prefix() -> (String, Arc<dyn ObjectStore>) {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let prefix = format!("tests/{}", NEXT.fetch_add(1, Ordering::Relaxed));
    let store = PrefixStore::new(bucket(&SERVER.endpoint), prefix.as_str());
    (format!("{} s3://{BUCKET}/{prefix}", SERVER.endpoint), Arc::new(store))
}
