use std::time::Duration;

use pvisor_core::{
    Dimension, Error, Limit, Outcome,
    executor::Landlocked,
    policy::{Limits, Policy},
};

use crate::fixture::{Site, sh, works};

/// Checks that `modest` runs under the limits and that `greedy` ends the Run: with cgroups where this user can
/// have them, without them, and on the second executor.
async fn holds(limits: Limits, limit: Limit, modest: &str, greedy: &str) {
    let site = Site::new();
    let no_cgroup = limits.clone().cgroup(site.top.join("no/such/cgroup"));
    let runs = [(site.run(), &limits), (site.run(), &no_cgroup), (site.run().executor(Landlocked::new()), &no_cgroup)];
    for (run, limits) in runs {
        let attempt = run.policy(Policy::new().limits(limits.clone())).start().await.unwrap();
        works(&attempt, modest).await;
        let output = sh(&attempt, greedy).await;
        assert_eq!(output.status.limit(), Some(limit), "{output:?}\n{}", attempt.evidence());
        assert!(matches!(attempt.command("true").status().await, Err(Error::LimitExceeded(found)) if found == limit));

        let bundle = attempt.finish(Outcome::Succeeded).await.unwrap();
        assert_eq!(bundle.outcome(), Outcome::LimitExceeded(limit));
        let notes = &bundle.evidence().get(Dimension::Process).unwrap().notes;
        let note = notes.iter().find(|note| note.starts_with("limit on")).unwrap();
        assert!(limits.get_cgroup().is_none() || note.contains("sampled"), "{note}");
    }
}

#[tokio::test]
async fn the_time_limit_ends_the_run() {
    let site = Site::new();
    let start = async |most| site.run().policy(Policy::new().limits(Limits::new().time(most))).start().await.unwrap();
    works(&start(Duration::MAX).await, "sleep 0.3").await;
    let attempt = start(Duration::from_millis(300)).await;
    match attempt.command("sleep").arg("1000").status().await {
        Ok(exit) => assert_eq!(exit.limit(), Some(Limit::Time)),
        Err(error) => assert!(matches!(error, Error::LimitExceeded(Limit::Time)), "{error}"),
    }
    assert_eq!(attempt.ended().await, Outcome::LimitExceeded(Limit::Time));
    assert!(attempt.files().unwrap_err().ends_attempt());
    assert_eq!(attempt.finish(Outcome::Failed).await.unwrap().outcome(), Outcome::LimitExceeded(Limit::Time));
}

#[tokio::test]
async fn the_memory_limit_counts_all_processes() {
    // Each `dd` fills a buffer of 24 MB, and keeps it while its pipe is full.
    let hold = "dd if=/dev/zero bs=24M count=1 2>/dev/null |";
    let greedy = format!("for n in 1 2 3 4; do {hold} sleep 1000 & done; wait");
    holds(Limits::new().memory(64 << 20), Limit::Memory, &format!("{hold} cat >/dev/null"), &greedy).await;
}

#[tokio::test]
async fn the_process_limit_ends_the_run() {
    let start = |count| format!("i=0; while [ $i -lt {count} ]; do sleep 1000 & pids=\"$pids $!\"; i=$((i+1)); done");
    let modest = format!("{}; kill $pids; wait", start(4));
    // The subshell dies when a fork fails. One more process takes its place, for a later sample to see.
    let greedy = format!("({}); sleep 1000 & exec sleep 1000", start(40));
    holds(Limits::new().processes(10), Limit::Processes, &modest, &greedy).await;
}

#[tokio::test]
async fn the_processor_time_limit_ends_the_run() {
    holds(Limits::new().cpu_time(Duration::from_millis(300)), Limit::CpuTime, "sleep 0.4", "while :; do :; done").await;
}

#[tokio::test]
async fn the_limit_on_staged_bytes_ends_the_run() {
    let write = |bytes| format!("head -c {bytes} /dev/zero > big");
    holds(Limits::new().staged_bytes(1 << 20), Limit::StagedBytes, &write(1000), &write(2 << 20)).await;
}

#[tokio::test]
async fn a_share_of_processors_without_a_cgroup_is_refused() {
    let site = Site::new();
    for limits in [Limits::new().cpus(0.5).cgroup(site.top.join("no/such/cgroup")), Limits::new().cpus(f64::NAN)] {
        assert!(matches!(site.run().policy(Policy::new().limits(limits)).start().await, Err(Error::Refused { .. })));
    }
}

#[tokio::test]
#[ignore = "needs root and writable cgroups"]
async fn as_root_cgroups_hold_the_limits_and_are_removed() {
    let site = Site::new();
    let limits = Limits::new().memory(1 << 30).processes(50).cpu_time(Duration::from_secs(100)).cpus(0.5);
    let attempt = site.run().policy(Policy::new().limits(limits)).start().await.unwrap();
    let notes = &attempt.evidence().get(Dimension::Process).unwrap().notes;
    assert_eq!(notes.iter().filter(|note| note.ends_with("held by a cgroup")).count(), 4, "{notes:?}");

    let scratch = site.top.join("bundles/0/scratch");
    let name = format!("pvisor-{:.16}-*", bundle::Digest::of(scratch.as_os_str().as_encoded_bytes()));
    let groups =
        || std::process::Command::new("find").args(["/sys/fs/cgroup", "-name", &name]).output().unwrap().stdout;
    assert!(!groups().is_empty());
    attempt.finish(Outcome::Succeeded).await.unwrap();
    assert!(groups().is_empty());
}

#[tokio::test]
async fn without_a_cgroup_temporary_files_count_as_memory() {
    let site = Site::new();
    let limits = Limits::new().memory(32 << 20).cgroup(site.top.join("no/such/cgroup"));
    let attempt = site.run().policy(Policy::new().limits(limits)).start().await.unwrap();
    works(&attempt, "head -c 1M /dev/zero > /tmp/small").await;
    assert_eq!(sh(&attempt, "head -c 40M /dev/zero > /tmp/large").await.status.limit(), Some(Limit::Memory));
}

#[tokio::test]
async fn a_rewind_does_not_give_processor_time_back() {
    let site = Site::new();
    let mut attempt = site
        .run()
        .policy(Policy::new().limits(Limits::new().cpu_time(Duration::from_secs(100))))
        .start()
        .await
        .unwrap();
    assert!(attempt.evidence().to_string().contains("processor time of 100s"));
    let start = attempt.checkpoint().await.unwrap();
    works(&attempt, "i=0; while [ $i -lt 100000 ]; do i=$((i+1)); done").await;
    attempt.rewind(start).await.unwrap();
    assert!(attempt.evidence().to_string().contains("processor time of 9"), "{}", attempt.evidence());
}

#[test]
fn later_limits_keep_the_ones_that_they_do_not_set() {
    let minute = Duration::from_secs(60);
    let all = Limits::new().time(minute).memory(1).processes(2).cpu_time(minute).cpus(0.5).staged_bytes(3).cgroup("c");
    let policy = Policy::new().limits(all.clone()).limits(Limits::new().memory(4));
    assert_eq!(policy.get_limits(), &all.memory(4));
}

#[tokio::test]
async fn without_a_cgroup_shared_memory_counts_once() {
    let site = Site::new();
    // It fills 40 MB of one kind, and three children then read all of it, or write it.
    let source = site.write(
        "workspace/main.c",
        r#"#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
int main(int count, char **words) {
    const int size = 40 << 20, is_shared = !strcmp(words[1], "shared"), writes = !strcmp(words[1], "written");
    int file = strcmp(words[1], "file") ? -1 : open("/dev/shm/file", O_RDWR | O_CREAT, 0600);
    if (file >= 0 && (ftruncate(file, size) || unlink("/dev/shm/file"))) return 1;
    int flags = file >= 0 ? MAP_SHARED : MAP_ANONYMOUS | (is_shared ? MAP_SHARED : MAP_PRIVATE);
    volatile char *memory = memset(mmap(0, size, PROT_READ | PROT_WRITE, flags, file, 0), 1, size);
    for (int child = 0; child < 3; child++) {
        if (strcmp(words[1], "vforked") ? fork() : vfork()) continue;
        for (int at = 0; at < size; at += 4096) if (memory[at] && writes) memory[at] = 2;
        usleep(writes ? 60000000 : 300000);
        _exit(0);
    }
    while (wait(0) > 0) {}
}"#,
    );
    assert!(std::process::Command::new("cc").arg(source).current_dir(&site.workspace).status().unwrap().success());
    let limits = Limits::new().memory(64 << 20).cgroup(site.top.join("no/such/cgroup"));
    let attempt = site.run().policy(Policy::new().limits(limits)).start().await.unwrap();
    for kind in ["forked", "vforked", "shared", "file"] {
        works(&attempt, &format!("./a.out {kind}")).await;
    }
    assert_eq!(sh(&attempt, "./a.out written").await.status.limit(), Some(Limit::Memory));
}
