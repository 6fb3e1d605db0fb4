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

#[tokio::test]
async fn credentials_within_instructions_stay_outside_and_code_stays_whole() {
    let site = Site::new();
    let code =
        "token = args.api_token\nkey = os.environ[\"API_KEY\"]\nAuthorization: Bearer $TOKEN\nmax_tokens: 40000000\n";
    site.write("home/.claude/skills/a/run.py", code);
    site.write("home/.claude/skills/a/config.json", r#"{"api_key": "first-s3cr3t", "url": "db://me:s3cr3t@host/"}"#);
    site.write("home/.claude/skills/a/deploy", "-----BEGIN OPENSSH PRIVATE KEY-----\ns3cr3t\n");
    site.write(
        "home/.claude/CLAUDE.md",
        "Use ghp_s3cr3t0123456789abcdefghij, or `curl -H 'Authorization: Bearer s3cr3t99'`.",
    );
    site.write(
        "home/.claude/agents/a.md",
        "---\nname: a\nmcpServers:\n  - a:\n      args: [s3cr3t]\nmodel: m\n---\nhooks: stay\n",
    );
    let script = "cd ~/.claude; grep -r s3cr3t .; cat agents/a.md skills/a/run.py";
    assert_eq!(
        inside(&site, Profile::claude_code(), script).await,
        format!("---\nname: a\nmodel: m\n---\nhooks: stay\n{code}")
    );
}

#[tokio::test]
async fn imports_further_profiles_and_rules_come_along() {
    let site = Site::new();
    site.write("home/.claude/CLAUDE.md", "See @docs/a.md and @~/notes/b.md, not @../../out.md or @~/.netrc.\n");
    site.write("home/.claude/docs/a.md", "@../../notes/c.txt @a.md\n");
    for path in [
        "home/notes/b.md",
        "home/notes/c.txt",
        "home/notes/d.md",
        "home/.netrc",
        "out.md",
        "home/.gemini/policies/p.toml",
    ] {
        site.write(path, "");
    }
    site.write("home/.codex/fast.config.toml", "model = 'small'\nexperimental_bearer_token = 'x'\n");
    let found =
        inside(&site, Profile::claude_code(), "cd; find . -name '*.md' -o -name '*.txt' -o -name .netrc | sort").await;
    assert_eq!(found, "./.claude/CLAUDE.md\n./.claude/docs/a.md\n./notes/b.md\n./notes/c.txt\n");
    assert_eq!(inside(&site, Profile::codex(), "cat ~/.codex/fast.config.toml").await, "model = \"small\"\n");
    assert_eq!(inside(&site, Profile::gemini_cli(), "ls ~/.gemini/policies").await, "p.toml\n");
}
