use std::os::unix::{ffi::OsStrExt, fs::symlink};

use pvisor_core::{Dimension, Error, Outcome, Run, policy::Policy};

use crate::fixture::{Plain, Site, fails, works};

#[tokio::test]
async fn the_rest_of_the_host_is_visible_only_when_named_and_then_read_only() {
    let site = Site::new();
    let (folder, file) = (site.write("data/note", "shown\n"), site.write("single", "alone\n"));
    let cat = format!("cat {} {}", folder.display(), file.display());
    fails(&site.start().await, &cat).await;

    let attempt = site.run().policy(Policy::new().read(site.top.join("data")).read(&file)).start().await.unwrap();
    assert_eq!(works(&attempt, &cat).await, "shown\nalone\n");
    for script in
        ["echo x > ../data/note", "touch ../data/new", "rm ../data/note", "echo x > ../single", "chmod 0 ../single"]
    {
        fails(&attempt, script).await;
    }
    assert_eq!((site.read("data/note"), site.read("single")), ("shown\n".into(), "alone\n".into()));
}

#[tokio::test]
async fn system_folders_are_read_only() {
    let site = Site::new();
    let attempt = site.start().await;
    let mounts = works(&attempt, "cat /proc/self/mounts").await;
    for folder in ["/", "/usr", "/etc", "/proc/sys", "/dev/null"] {
        let mount = mounts.lines().rfind(|line| line.split(' ').nth(1) == Some(folder)).unwrap();
        assert!(mount.split(' ').nth(3).unwrap().starts_with("ro,"), "{mount}");
    }
    fails(&attempt, "mkdir /new").await;
    works(&attempt, "mkdir /tmp/new && echo x > /dev/null && head -c 1 /dev/urandom > /tmp/x").await;
}

#[tokio::test]
async fn writes_reach_the_host_only_through_a_recorded_mount() {
    let site = Site::new();
    let cache = site.write("cache/entry", "old\n").parent().unwrap().to_owned();
    let script = "echo staged > file; mkdir -p ../cache; echo new > ../cache/entry";
    works(&site.start().await, script).await;
    assert_eq!(site.read("cache/entry"), "old\n");

    let attempt = site.run().policy(Policy::new().write_through(&cache)).start().await.unwrap();
    works(&attempt, script).await;
    assert_eq!((site.read("cache/entry"), site.read("workspace/file")), ("new\n".into(), "base\n".into()));
    let bundle = attempt.finish(Outcome::Succeeded).await.unwrap();
    let notes = &bundle.evidence().get(Dimension::FileWrite).unwrap().notes;
    assert!(notes.iter().any(|note| note.starts_with(cache.to_str().unwrap())), "{notes:?}");
}

#[tokio::test]
async fn the_home_is_private_and_writable() {
    let site = Site::new();
    site.write("home/diary", "private");
    let attempt = site.run().env("HOME", site.top.join("home")).start().await.unwrap();
    works(&attempt, "mkdir -p ~/.cache/t && touch ~/.cache/t/lock && test ! -e ~/diary").await;
    assert!(!site.top.join("home/.cache").exists());
    works(&site.start().await, "mkdir -p ~/.cache/t && touch ~/.cache/t/lock").await;
}

#[tokio::test]
async fn key_stores_stay_hidden_in_a_shown_home_until_they_are_named() {
    let site = Site::new();
    for store in [".ssh/id_ed25519", ".aws/credentials", ".cargo/credentials.toml", ".npmrc"] {
        site.write(&format!("home/{store}"), "SECRET\n");
    }
    site.write("home/notes", "plain\n");
    let home = site.top.join("home");
    let start = async |policy| site.run().env("HOME", &home).policy(policy).start().await.unwrap();

    let attempt = start(Policy::new().read(&home)).await;
    assert_eq!(works(&attempt, "grep -rh . ~").await, "plain\n");
    works(&attempt, "touch ~/new").await;
    assert!(!home.join("new").exists());

    let attempt = start(Policy::new().read(&home).read(home.join(".aws")).read(home.join(".ssh/id_ed25519"))).await;
    assert_eq!(works(&attempt, "grep -rh SECRET ~").await, "SECRET\nSECRET\n");
}

#[tokio::test]
async fn key_stores_stay_hidden_when_the_home_is_the_workspace() {
    let site = Site::new();
    site.write("workspace/.ssh/id_ed25519", "SECRET\n");
    let attempt = site.run().env("HOME", &site.workspace).start().await.unwrap();
    assert_eq!(works(&attempt, "grep -rh . ~").await, "base\n");
}

#[tokio::test]
async fn a_toolchain_on_path_is_shown_under_a_private_layer_without_its_token() {
    let site = Site::new();
    let tool = site.write("home/.cargo/bin/tool", "#!/bin/sh\ncat ~/.cargo/config.toml ~/.cargo/credentials.toml\n");
    std::fs::set_permissions(&tool, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    site.write("home/.cargo/config.toml", "settings\n");
    site.write("home/.cargo/credentials.toml", "SECRET\n");
    site.write("home/project/bin/script", "");
    site.write("home/project/.env", "SECRET\n");
    let home = site.top.join("home");
    let path = format!("{0}/.cargo/bin:{0}/project/bin:/usr/bin:/bin", home.display());

    let attempt = site.run().env("HOME", &home).env("PATH", path).start().await.unwrap();
    assert_eq!(works(&attempt, "sh ~/.cargo/bin/tool; touch ~/.cargo/lock; ls -A ~/project").await, "settings\nbin\n");
    assert!(!home.join(".cargo/lock").exists());
    fails(&site.run().env("HOME", &home).start().await.unwrap(), "test -e ~/.cargo").await;
}

#[tokio::test]
async fn a_virtual_environment_in_the_workspace_cannot_widen_the_view() {
    let site = Site::new();
    let secret = site.write("private/secret", "SECRET");
    site.write("workspace/venv/bin/python", "");
    site.write("workspace/venv/pyvenv.cfg", &format!("home = {}\n", secret.parent().unwrap().display()));
    symlink("../private", site.workspace.join("bin")).unwrap();
    symlink("workspace", site.top.join("link")).unwrap();
    let path = format!("{0}/workspace/venv/bin:{0}/link/bin:/usr/bin:/bin", site.top.display());
    fails(&site.run().env("PATH", path).start().await.unwrap(), "cat ../private/secret").await;
}

#[tokio::test]
async fn paths_in_the_workspace_can_be_hidden_or_made_read_only() {
    let site = Site::new();
    site.write("workspace/.env", "SECRET");
    site.write("workspace/config/keys/key", "SECRET");
    site.write("workspace/tests/case", "kept");
    let attempts = [
        "cat .env",
        "cat config/keys/key",
        "ls config/keys",
        "ln .env other",
        "echo x > tests/case",
        "touch tests/new",
        "echo x > file",
        "mv tests renamed",
        "rm .env",
    ];
    let open = site.start().await;
    for script in attempts {
        works(&open, script).await;
    }

    let policy = Policy::new().hide(".env").hide("config/keys").hide("absent").read_only("tests").read_only("file");
    let attempt = site.run().policy(policy).start().await.unwrap();
    for script in attempts {
        fails(&attempt, script).await;
    }
    assert_eq!(works(&attempt, "grep -rs SECRET .; cat tests/case").await, "kept");
    let notes = &attempt.evidence().get(Dimension::FileRead).unwrap().notes;
    assert!(notes.iter().any(|note| note.ends_with("absent did not exist, so it is not hidden")), "{notes:?}");

    let files = attempt.files().unwrap();
    assert!(files.read(".env").await.is_err());
    assert!(files.read("config/keys/key").await.is_err());
    assert!(files.write("tests/case", "x").await.is_err() && files.write(".env", "x").await.is_err());
    files.write("new", "x").await.unwrap();
    assert!(files.remove_file(".env").await.is_err() && files.remove_dir_all("config/../config").await.is_err());
    assert!(files.rename(".env", "out").await.is_err() && files.rename("new", "./file").await.is_err());
    files.rename("new", "config/new").await.unwrap();
    files.remove_file("config/new").await.unwrap();
}

#[tokio::test]
async fn a_guard_cannot_be_carried_off_by_renaming_a_folder_above_it() {
    let site = Site::new();
    site.write("workspace/a/b/key", "SECRET");
    site.write("through/a/b/pinned", "kept");
    let through = site.top.join("through");
    let policy = Policy::new().hide("a/b/key").write_through(&through).read_only(through.join("a/b/pinned"));
    let attempt = site.run().policy(policy).start().await.unwrap();
    for script in ["mv a x", "mv a/b x", "mv ../through/a ../through/x", "mv ../through/a/b ../through/x"] {
        fails(&attempt, script).await;
    }
    // Other files still move in and out by a plain rename, which git insists on.
    works(&attempt, "git init -q . && git add file && git mv file a/b/file && ! grep -rs SECRET .").await;
    let mut search = std::process::Command::new("grep");
    assert!(search.args(["-rsl", "SECRET"]).arg(site.top.join("bundles/0/stage")).output().unwrap().stdout.is_empty());
}

#[tokio::test]
async fn the_home_stays_writable_when_a_folder_above_it_is_shown() {
    let site = Site::new();
    site.write("users/me/notes", "mine\n");
    let (users, home) = (site.top.join("users"), site.top.join("users/me"));
    for (policy, seen) in
        [(Policy::new().read(&users), "new\nnotes\n"), (Policy::new().read(&users).hide(&home), "new\n")]
    {
        let attempt = site.run().env("HOME", &home).policy(policy).start().await.unwrap();
        assert_eq!(works(&attempt, "touch ~/new && ls ~").await, seen);
        fails(&attempt, "touch ~/../new").await;
    }
    works(&site.run().policy(Policy::new().read("/")).start().await.unwrap(), "touch /tmp/x /var/tmp/x && ls /var")
        .await;
}

#[tokio::test]
async fn a_pattern_in_place_of_a_path_refuses_the_run_unless_a_file_has_that_name() {
    let site = Site::new();
    for pattern in ["*.env", ".env*", "~/.ssh", "$HOME/.ssh"] {
        for policy in [Policy::new().hide(pattern), Policy::new().read_only(pattern)] {
            let error = site.run().policy(policy).start().await.unwrap_err();
            assert!(matches!(error, Error::PolicyPath { .. }) && error.to_string().contains("not expanded"), "{error}");
        }
    }
    std::fs::write(site.workspace.join("$id.env"), "secret").unwrap();
    let attempt = site.run().policy(Policy::new().hide("$id.env")).start().await.unwrap();
    works(&attempt, "! grep secret '$id.env'").await;
}

#[tokio::test]
async fn a_policy_path_that_cannot_be_used_is_named() {
    let site = Site::new();
    let missing = site.top.join("missing");
    let policies =
        [Policy::new().read(&missing), Policy::new().write_through(&missing), Policy::new().read_only(&missing)];
    for policy in policies {
        let error = site.run().policy(policy).start().await.unwrap_err();
        assert!(error.to_string().contains("missing"), "{error}");
    }
    assert!(matches!(site.run().policy(Policy::new().hide(".")).start().await, Err(Error::PolicyPath { .. })));
    assert!(!site.top.join("bundles").exists());
}

#[tokio::test]
async fn file_tools_share_the_staged_view_and_cannot_leave_it() {
    let site = Site::new();
    let outside = site.write("outside", "host");
    let attempt = site.start().await;
    attempt.files().unwrap().write("file", "from the tool\n").await.unwrap();
    let script =
        format!("cat file; echo command > made; ln -s {} absolute; ln -s ../outside relative", outside.display());
    assert_eq!(works(&attempt, &script).await, "from the tool\n");
    let files = attempt.files().unwrap();
    assert_eq!(files.read_to_string("made").await.unwrap(), "command\n");
    for path in ["absolute", "relative", "../outside"] {
        assert!(files.read(path).await.is_err() && files.write(path, "x").await.is_err(), "{path}");
    }
    assert_eq!((site.read("workspace/file"), site.read("outside")), ("base\n".into(), "host".into()));
}

#[tokio::test]
async fn the_bundle_is_out_of_reach_even_where_its_folder_is_shown() {
    let site = Site::new();
    site.write("bundles/other", "shown");
    let attempt = site.run().policy(Policy::new().write_through(site.top.join("bundles"))).start().await.unwrap();
    works(&attempt, "cat ../bundles/other").await;
    fails(&attempt, "cat ../bundles/0/events.jsonl").await;
    fails(&attempt, "touch ../bundles/0/manifest.json").await;
}

#[tokio::test]
async fn the_workspace_is_at_its_real_path_however_that_is_spelt() {
    let site = Site::new();
    let long = vec!["d".repeat(200); 12].join("/");
    let names = [&b"with space, comma: and \\ backslash"[..], b"new\nline", b"not\xffutf8", long.as_bytes()];
    for (index, name) in names.into_iter().enumerate() {
        let real = site.top.join(std::ffi::OsStr::from_bytes(name));
        std::fs::create_dir_all(&real).unwrap();
        let link = site.top.join(format!("link{index}"));
        symlink(&real, &link).unwrap();
        let run =
            Run::builder(site.bundle()).filesystem(Plain(vec![link.join("./../").join(real.file_name().unwrap())]));
        assert_eq!(run.start().await.unwrap().directory(), real);

        let attempt = Run::builder(site.bundle()).filesystem(Plain(vec![link.clone()])).start().await.unwrap();
        let mut command = attempt.command("sh");
        command.args(["-c", r#"echo a > "$1/f"; echo b >> "$2/f"; cat f"#, "sh"]).arg(&real).arg(&link);
        assert_eq!(command.output().await.unwrap().stdout, b"a\nb\n");
        assert!(!real.join("f").exists());
    }
}

#[tokio::test]
async fn several_roots_are_staged() {
    let site = Site::new();
    site.write("second/file", "base\n");
    let roots = vec![site.workspace.clone(), site.top.join("second")];
    let attempt = Run::builder(site.bundle()).filesystem(Plain(roots)).start().await.unwrap();
    assert_eq!(works(&attempt, "echo x | tee -a file >> ../second/file; cat ../second/file").await, "base\nx\n");
    assert_eq!(site.read("second/file"), "base\n");
}

#[tokio::test]
async fn an_existing_folder_can_be_renamed() {
    let site = Site::new();
    site.write("workspace/old/deep/er/file", "deep\n");
    site.write("workspace/old/locked/file", "locked\n");
    symlink("deep/er/file", site.workspace.join("old/link")).unwrap();
    std::fs::set_permissions(site.workspace.join("old/locked"), std::os::unix::fs::PermissionsExt::from_mode(0o555))
        .unwrap();
    let attempt = site.start().await;
    // Unlike `mv`, git makes one call to rename(2) and does not fall back on copying.
    works(&attempt, "git init -q . && git add . && git mv old new && cd new && git mv deep/ ../top").await;
    let seen =
        works(&attempt, "ls -A . new; stat -c %a new/locked; cat top/er/file new/locked/file; readlink new/link").await;
    assert_eq!(seen, ".:\n.git\nfile\nnew\ntop\n\nnew:\nlink\nlocked\n555\ndeep\nlocked\ndeep/er/file\n");
    assert_eq!(site.read("workspace/old/deep/er/file"), "deep\n");
}
