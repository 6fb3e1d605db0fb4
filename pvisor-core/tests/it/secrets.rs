use std::{fs::Permissions, os::unix::fs::PermissionsExt};

use pvisor_core::{
    Dimension, Run,
    executor::Landlocked,
    policy::{Policy, Secrets},
};

use crate::fixture::{Plain, Site, fails, sh, works};

#[tokio::test]
async fn settings_in_toolchains_are_shown_without_their_credentials() {
    let site = Site::new();
    site.write("home/.cargo/bin/tool", "");
    site.write(
        "home/.cargo/config.toml",
        "[registries.ours]\nindex = \"sparse+https://h.example/\"\ntoken = \"SECRET\"\n",
    );
    site.write("home/venv/bin/tool", "");
    site.write("home/venv/pyvenv.cfg", "");
    let pip = site.write("home/venv/pip.conf", "[global]\nindex-url = https://me:SECRET@h.example/simple\n");
    site.write("home/venv/.condarc", "channels:\n  - https://h.example/t/SECRET/ours\n");
    site.write("home/.nvm/versions/node/v22/bin/tool", "");
    site.write("home/.nvm/versions/node/v22/etc/npmrc", "//h.example/:_authToken=SECRET\n");
    let home = site.top.join("home");
    let path = format!("{0}/.cargo/bin:{0}/venv/bin:{0}/.nvm/versions/node/v22/bin:/usr/bin:/bin", home.display());
    let run = |policy| site.run().env("HOME", &home).env("PATH", &path).policy(policy);
    let search = format!("grep -rs SECRET {} | wc -l", home.display());

    let attempt = run(Policy::new()).start().await.unwrap();
    assert_eq!(works(&attempt, &search).await, "0\n");
    assert_eq!(works(&attempt, "cat ~/venv/pip.conf").await, "[global]\nindex-url = https://h.example/simple\n");
    let notes = &attempt.evidence().get(Dimension::Credentials).unwrap().notes;
    assert!(notes.contains(&format!("{} is shown without its credentials", pip.display())), "{notes:?}");
    fails(&run(Policy::new()).executor(Landlocked::new()).start().await.unwrap(), "cat ~/venv/pip.conf").await;
    for (policy, count) in
        [(Policy::new().read(&pip), "1\n"), (Policy::new().show(Secrets::ToolchainCredentials), "4\n")]
    {
        assert_eq!(works(&run(policy).start().await.unwrap(), &search).await, count);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn as_root_private_files_in_system_folders_are_hidden_until_they_are_named() {
    let site = Site::new();
    for system in ["/etc", "/opt"] {
        let folder = tempfile::tempdir_in(system).unwrap();
        let top = folder.path();
        for file in ["public", "key", "group", "closed/key", "closed/work/file", "tool/pyvenv.cfg", "tool/bin/key"] {
            site.write(top.join(file).to_str().unwrap(), &format!("{file}\n"));
        }
        let modes = [("", 0o755), ("key", 0o600), ("group", 0o640), ("closed", 0o750), ("tool/bin/key", 0o600)];
        for (name, mode) in modes {
            std::fs::set_permissions(top.join(name), Permissions::from_mode(mode)).unwrap();
        }
        let path = format!("{}/tool/bin:/usr/bin:/bin", top.display());
        let readable = async |run: Run| {
            let attempt = run.env("PATH", &path).start().await.unwrap();
            let script = format!("cd {}; cat public key group closed/key tool/bin/key", top.display());
            String::from_utf8(sh(&attempt, &script).await.stdout).unwrap()
        };
        assert_eq!(readable(site.run()).await, "public\n");
        assert_eq!(readable(site.run().executor(Landlocked::new())).await, "public\n");
        assert_eq!(readable(site.run().policy(Policy::new().read("/"))).await, "public\n");
        let named = Policy::new().read(top.join("key")).read(top.join("closed/key"));
        assert_eq!(readable(site.run().policy(named)).await, "public\nkey\nclosed/key\n");
        assert_eq!(readable(site.run().policy(Policy::new().show(Secrets::RootFiles))).await.lines().count(), 5);

        let run = Run::builder(site.bundle()).filesystem(Plain(vec![top.join("closed/work")])).env("PATH", &path);
        let attempt = run.start().await.unwrap();
        works(&attempt, "cat file && touch new ../../tool/lock && ! cat ../key").await;
        let notes = &attempt.evidence().get(Dimension::FileRead).unwrap().notes;
        assert!(notes.iter().any(|note| note.starts_with("root's private files") && note.contains(system)));
    }
}

#[tokio::test]
async fn private_folders_share_one_cap_of_half_the_memory() {
    let site = Site::new();
    let attempt = site.start().await;
    assert_eq!(works(&attempt, "stat -c %d / /tmp /var/tmp /dev/shm ~ | uniq | wc -l").await, "1\n");
    assert_eq!(works(&attempt, "stat -c %a /tmp ~").await, "1777\n700\n");
    let sizes = works(&attempt, "stat -f -c '%b %S' /tmp; grep MemTotal /proc/meminfo").await;
    let sizes: Vec<u64> = sizes.split_whitespace().flat_map(str::parse).collect();
    assert!(sizes[0] * sizes[1] <= sizes[2] * 1024 / 2, "{sizes:?}");
}
