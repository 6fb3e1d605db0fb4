use pvisor_core::{
    Dimension, Error, Level, Outcome, Run,
    driver::{Attached, BoxError, Context, InnerNetwork, ModelDriver, Service, async_trait},
    executor::{Landlocked, Namespaces},
    policy::Policy,
};

use crate::fixture::{Site, fails, works};

fn run(site: &Site) -> Run {
    site.run().executor(Landlocked::new())
}

#[tokio::test]
async fn both_executors_conform() {
    pvisor_core::conformance::executor(Namespaces::new()).await;
    pvisor_core::conformance::executor(Landlocked::new()).await;
}

#[tokio::test]
async fn commands_work_in_a_copy_and_cannot_touch_the_host() {
    let site = Site::new();
    let outside = site.write("outside/file", "host\n");
    let attempt = run(&site).start().await.unwrap();
    assert_ne!(attempt.directory(), site.workspace);
    assert_eq!(
        works(&attempt, "echo x >> file; mkdir -p ~/.cache d; mv file d; mktemp >/dev/null; cat d/file").await,
        "base\nx\n"
    );
    let (real, outside) = (site.workspace.display(), outside.display());
    let (read, write) = (format!("cat {outside}"), format!("echo x >> {outside}"));
    for script in
        [&read, &write, &format!("echo x > {real}/file"), &format!("rm {real}/file"), "cat ../../events.jsonl"]
    {
        fails(&attempt, script).await;
    }
    let bundle = attempt.finish(Outcome::Succeeded).await.unwrap();
    assert!(!bundle.path().join("scratch").exists());
    assert_eq!(site.read("workspace/file"), "base\n");

    let shown = run(&site).policy(Policy::new().read(site.top.join("outside"))).start().await.unwrap();
    works(&shown, &read).await;
    fails(&shown, &write).await;
    works(&run(&site).policy(Policy::new().write_through(site.top.join("outside"))).start().await.unwrap(), &write)
        .await;
    assert_eq!(site.read("outside/file"), "host\nx\n");
}

#[tokio::test]
async fn key_stores_in_a_shown_folder_are_unreadable() {
    let site = Site::new();
    let (key, notes) = (site.write("home/.ssh/key", "SECRET"), site.write("home/notes", "plain"));
    let home = site.top.join("home");
    let attempt = run(&site).env("HOME", &home).policy(Policy::new().read(&home)).start().await.unwrap();
    works(&attempt, &format!("cat {}", notes.display())).await;
    fails(&attempt, &format!("cat {}", key.display())).await;
}

/// Listens, and does nothing more.
struct Listening;
struct Held(#[allow(dead_code)] tokio::net::TcpListener);

#[async_trait]
impl ModelDriver for Listening {
    async fn attach(&self, _: Context, network: std::sync::Arc<dyn InnerNetwork>) -> Result<Attached, BoxError> {
        let listener = network.listen(([127, 0, 0, 1], 0).into()).await?;
        let port = listener.local_addr()?.port().to_string();
        Ok(Attached::new(Held(listener))
            .claim(Dimension::Model, bundle::Claim::new(Level::Enforced, "a listener"))
            .env("PORT", port))
    }
}

#[async_trait]
impl Service for Held {
    async fn stop(&self) -> Result<(), BoxError> {
        Ok(())
    }
}

#[tokio::test]
async fn admission_refuses_what_landlock_cannot_give() {
    let site = Site::new();
    let refused = [
        (run(&site).policy(Policy::new().hide("file")), "Landlock cannot treat"),
        (run(&site).policy(Policy::new().read_only("file")), "Landlock cannot treat"),
        (run(&site).policy(Policy::new().write_through(&site.top)), "Landlock cannot treat"),
        (run(&site).policy(Policy::new().require_real_paths()), "real path"),
        (run(&site).model(Listening), "network must be enforced, and it would be mediated"),
    ];
    for (run, cause) in refused {
        let error = run.start().await.unwrap_err();
        assert!(matches!(error, Error::Refused { .. }) && error.to_string().contains(cause), "{error}");
    }
    assert!(!site.top.join("bundles").exists());
    site.run().policy(Policy::new().hide("file").require_real_paths()).model(Listening).start().await.unwrap();
}

#[tokio::test]
async fn a_weaker_network_is_opted_into_and_recorded() {
    let site = Site::new();
    let other = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let policy = Policy::new().require(Dimension::Network, Level::Mediated);
    let attempt = run(&site).policy(policy).model(Listening).start().await.unwrap();
    works(&attempt, "bash -c ': <>/dev/tcp/127.0.0.1/$PORT'").await;
    fails(&attempt, &format!("bash -c ': <>/dev/tcp/127.0.0.1/{}'", other.local_addr().unwrap().port())).await;
    let bundle = attempt.finish(Outcome::Succeeded).await.unwrap();
    for dimension in [Dimension::Network, Dimension::Model] {
        assert_eq!(bundle.evidence().level(dimension), Some(Level::Mediated));
    }
}

#[tokio::test]
async fn the_probe_builds_each_kind_of_boundary() {
    let probe = pvisor_core::probe().await.unwrap();
    assert!(probe.to_string().contains("Namespaces (the default): works"), "{probe}");
    probe.overlay.unwrap();
    for evidence in [probe.namespaces.unwrap(), probe.landlocked.unwrap()] {
        assert!(evidence.to_string().contains("limit on memory"), "{evidence}");
    }
}
