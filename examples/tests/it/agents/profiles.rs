//! The built-in profiles hold in the other ways in which people start the real agents.

use std::{env, fs, path::Path, time::Duration};

use pvisor_core::{Outcome, Run, agent::Profile};
use pvisor_gateway::{Gateway, HttpUpstream};
use pvisor_overlayfs::OverlayFs;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    desk::{Agent, Desk, KEY, TASK, WithAgent},
    play::shell,
};
use crate::programs::{exits, stdout};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
async fn no_terminal_interface_asks_anything_before_it_works() {
    let interfaces: [(Profile, &[&str]); 4] = [
        (Profile::claude_code(), &["claude"]),
        (Profile::codex(), &["codex"]),
        (Profile::gemini_cli(), &["gemini", "-i"]),
        (Profile::opencode(), &["opencode", "--prompt"]),
    ];
    for (profile, command) in interfaces {
        let desk = Desk::new();
        let host = desk.example("run");
        let variables = host.get_envs().filter(|(name, _)| ["HOME", "PATH"].iter().any(|wanted| name == wanted));
        let run = variables.fold(Run::builder(desk.at("bundle")), |run, (name, value)| run.env(name, value.unwrap()));
        let gateway = Gateway::new(HttpUpstream::new(&desk.model.url()).unwrap().key(KEY));
        let run = run.profile(profile).filesystem(OverlayFs::new(&desk.repository)).model(gateway);
        let attempt = run.start().await.unwrap();
        let mut agent = attempt.command(command[0]);
        let mut agent = agent.args(&command[1..]).arg(TASK).terminal(40, 120).spawn().await.unwrap();
        let (mut keys, mut screen) = (agent.stdin.take().unwrap(), agent.stdout.take().unwrap());
        let (mut shown, mut buffer) = (Vec::new(), [0; 4096]);
        let finished = tokio::time::timeout(Duration::from_secs(240), async {
            while !desk.model.ledger().iter().any(|entry| entry.turn == Some(("fix".into(), 3))) {
                let Ok(read) = tokio::time::timeout(Duration::from_millis(200), screen.read(&mut buffer)).await else {
                    continue;
                };
                let read = &buffer[..read.unwrap()];
                assert!(!read.is_empty(), "{command:?} ended: {}", String::from_utf8_lossy(&shown));
                shown.extend_from_slice(read);
                // A terminal says where its cursor is, when it is asked.
                if read.windows(4).any(|bytes| bytes == b"\x1b[6n") {
                    keys.write_all(b"\x1b[1;1R").await.unwrap();
                }
            }
        });
        assert!(finished.await.is_ok(), "{command:?} waits at: {}", String::from_utf8_lossy(&shown));
        attempt.finish(Outcome::Succeeded).await.unwrap();
        assert_eq!(desk.changes("bundle")[0]["path"], "calc.py", "{command:?}");
    }
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn a_shell_line_with_the_users_own_options_and_a_resumed_session_work() {
    let lines = [
        (
            "codex",
            ".codex/sessions",
            "codex exec",
            "codex exec -s workspace-write -c model_verbosity=low resume --last",
        ),
        ("claude-code", ".claude", "claude -p", "claude --dangerously-skip-permissions --continue -p"),
        ("gemini-cli", ".gemini/tmp", "gemini -p", "gemini --yolo --resume latest -p"),
        ("opencode", ".local/share/opencode", "opencode run", "opencode run -m google/gemini-2.5-pro --continue"),
    ];
    for (profile, sessions, first, second) in lines {
        let desk = Desk::new();
        fs::create_dir_all(desk.home.join(sessions)).unwrap();
        for (bundle, line, task) in [("first", first, "Remember the word quince."), ("second", second, TASK)] {
            let mut run = desk.live(bundle);
            run.arg("--write-through").arg(desk.home.join(sessions));
            stdout(run.args(["--agent", profile, "--", "sh", "-c", &format!("{line} \"$0\""), task]));
        }
        assert_eq!(desk.changes("second")[0]["path"], "calc.py", "{profile}");
        let last = desk.model.ledger().into_iter().rfind(|entry| entry.turn.is_some()).unwrap();
        assert!(last.body.to_string().contains("quince"), "{profile} started afresh");
    }
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn the_users_instructions_and_model_come_along_and_no_credential_does() {
    let users = [
        (
            Agent::ClaudeCode,
            [".claude/CLAUDE.md", ".claude/settings.json", ".claude/.credentials.json"],
            r#"{"model": "claude-mine", "env": {"GH": "s3cr3t"}, "permissions": {"allow": ["Bash(curl -u s3cr3t)"]}}"#,
        ),
        (
            Agent::Codex,
            [".codex/AGENTS.md", ".codex/config.toml", ".codex/auth.json"],
            "model = 'gpt-mine'\nsandbox_mode = 'read-only'\n[mcp_servers.a]\ncommand = 'a'\nargs = ['--key', 's3cr3t']\n",
        ),
        (
            Agent::GeminiCli,
            [".gemini/GEMINI.md", ".gemini/settings.json", ".gemini/oauth_creds.json"],
            "// Mine\n{\"model\": {\"name\": \"gemini-mine\"}, \"mcpServers\": {\"a\": {\"url\": \"http://a/?s3cr3t\"}}}",
        ),
        (
            Agent::Opencode,
            [".config/opencode/AGENTS.md", ".config/opencode/opencode.jsonc", ".local/share/opencode/auth.json"],
            r#"{"agent": {"build": {"prompt": "You are -mine"}}, "provider": {"openai": {"options": {"apiKey": "s3cr3t"}},}}"#,
        ),
    ];
    for (agent, files, settings) in users {
        let desk = Desk::new();
        for (file, contents) in files.into_iter().zip(["Always answer in Welsh.", settings, "s3cr3t"]) {
            fs::create_dir_all(desk.home.join(file).parent().unwrap()).unwrap();
            fs::write(desk.home.join(file), contents).unwrap();
        }
        let task = desk.model.play("look", vec![vec![shell("echo x > done")]]);
        stdout(desk.live("with").arg("--user-settings").agent(agent, &task));
        let last = desk.model.ledger().into_iter().rfind(|entry| entry.turn.is_some()).unwrap();
        let sent = format!("{} {}", last.path, last.body);
        assert!(sent.contains("Always answer in Welsh.") && sent.contains("-mine"), "{agent:?}");
        assert_eq!(desk.changes("with")[0]["path"], "done", "{agent:?}");

        let search = |bundle: &str, flags: &[&str]| {
            let script = "grep -rl -e s3cr3t -e Welsh ~ /run; env | grep s3cr3t; true";
            stdout(desk.run(bundle).args(flags).args(["--agent", agent.name(), "--", "sh", "-c", script]))
        };
        assert_eq!(Path::new(search("search", &["--user-settings"]).trim()), desk.home.join(files[0]));
        assert_eq!(search("without", &[]), "");
    }
}

#[test]
fn an_agent_without_its_profile_gets_a_hint_and_an_unknown_profile_the_list() {
    let desk = Desk::new();
    let said = |bundle: &str, status, arguments: &[&str]| {
        let mut run = desk.run(bundle);
        run.env("PATH", env::join_paths(["/usr/bin", "/bin"]).unwrap());
        String::from_utf8(exits(status, run.args(arguments)).stderr).unwrap()
    };
    assert!(said("a", 127, &["--", "/nowhere/codex", "exec", "Fix it"]).contains("--agent codex"));
    assert!(said("b", 0, &["--", "sh", "-c", "exit 0; claude -p 'Fix it'"]).contains("--agent claude-code"));
    assert!(said("f", 127, &["--agent", "codex", "--", "claude"]).contains("--agent claude-code"));
    assert_eq!(said("c", 0, &["--", "echo", "claude"]), "");
    assert!(said("d", 2, &["--agent", "claude", "--", "true"]).contains("claude-code, codex, gemini-cli"));
    assert!(said("e", 0, &["--agent", "codex", "--", "true"]).contains("--upstream"));
}
