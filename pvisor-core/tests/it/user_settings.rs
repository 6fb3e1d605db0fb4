//! What of the user's home comes along with a profile.

use std::{io::ErrorKind, os::unix::fs::symlink};

use pvisor_core::{Error, agent::Profile};

use crate::fixture::{Site, works};

async fn inside(site: &Site, profile: Profile, script: &str) -> String {
    let profile = profile.with_user_settings_from(site.top.join("home")).unwrap();
    works(&site.run().env("PATH", "/usr/bin:/bin").profile(profile).start().await.unwrap(), script).await
}

#[tokio::test]
async fn only_the_named_keys_come_along_in_their_order_from_a_file_as_people_save_it() {
    let json = "{\n  \"rules\": {\n    \"z\": 1,\n    \"a\": 2\n  },\n  \"servers\": {\n    \"x\": {\n      \"model\": \"m\"\n    }\n  }\n}";
    let files = [
        (
            "s.json",
            "// mine\n{\"rules\": {\"z\": 1, \"a\": 2,}, \"key\": 0, \"servers\": {\"x\": {\"model\": \"m\", \"key\": 0}}}",
            json,
        ),
        ("s.toml", "key = 2026-01-01\n[rules]\nz = 1\n[servers.x]\nkey = 0\n", "[rules]\nz = 1\n"),
        ("s.yml", "# mine\nkey: 0\nrules:\n  - a\n", "rules:\n- a\n"),
        ("s/.env", "key=0\nexport rules='a b'\n# rules=old\n", "export rules='a b'\n"),
        ("empty.json", "", "{}"),
        ("empty.yml", "# nothing\n", "{}\n"),
    ];
    for (name, saved, kept) in files {
        for saved in [saved.to_owned(), format!("\u{feff}{}", saved.replace('\n', "\r\n"))] {
            let site = Site::new();
            site.write(&format!("home/{name}"), &saved);
            let profile = Profile::new("mine", "absent").user_settings(name, ["rules", "servers.*.model"]);
            assert_eq!(inside(&site, profile, &format!("cat ~/{name}")).await, kept, "{saved}");
        }
    }
}

#[test]
fn a_broken_settings_file_is_named_with_its_line_and_not_quoted() {
    for (name, saved) in
        [("s.json", "{\n\"key\": \"s3cr3t"), ("s.toml", "\nkey = s3cr3t"), ("s.yml", "a: 1\nkey: [s3cr3t: {")]
    {
        let site = Site::new();
        site.write(&format!("home/{name}"), saved);
        let profile = Profile::new("mine", "absent").user_settings(name, ["a"]);
        let error = profile.with_user_settings_from(site.top.join("home")).unwrap_err();
        assert!(matches!(&error, Error::UserSettings { cause, .. } if cause.kind() == ErrorKind::InvalidData));
        let error = error.to_string();
        assert!(error.contains(name) && error.contains("line ") && !error.contains("s3cr3t"), "{error}");
    }
}

#[tokio::test]
async fn instructions_and_skills_come_along_through_links_and_without_their_keys() {
    let site = Site::new();
    for key in [".env", "prod.env", "credentials.json", "id_ed25519", "tls.key", ".git/config", "node_modules/a"] {
        site.write(&format!("dotfiles/auth/{key}"), "s3cr3t");
    }
    site.write("dotfiles/auth/tokens.md", "");
    site.write("dotfiles/auth/run", "#!/bin/sh\necho ran\n");
    site.write("home/.claude/history.jsonl", "s3cr3t");
    site.write("home/.claude/skills/plain/SKILL.md", "");
    let link = |target, at: &str| symlink(target, site.top.join("home/.claude").join(at)).unwrap();
    link(site.write("dotfiles/instructions.txt", ""), "CLAUDE.md");
    link(site.write("home/.aws/credentials", "s3cr3t"), "notes.md");
    link(site.top.join("dotfiles/auth"), "skills/auth");
    link(site.top.join("home"), "skills/plain/loop");
    link(site.top.join("gone"), "skills/gone");
    assert_eq!(
        inside(&site, Profile::claude_code(), "cd ~/.claude; find . -type f | sort; skills/auth/run").await,
        "./CLAUDE.md\n./skills/auth/run\n./skills/auth/tokens.md\n./skills/plain/SKILL.md\nran\n"
    );
}
