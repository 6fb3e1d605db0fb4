//! What a profile does to a boundary, with scripts in the place of agents.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::PathBuf,
    sync::Arc,
};

use pvisor_core::{
    Outcome, Run,
    agent::Profile,
    driver::{Attached, BoxError, Context, InnerNetwork, Service, ServiceDriver, async_trait},
    executor::Landlocked,
    policy::Policy,
};

use crate::fixture::{Site, fails, refused, works};

const PRINT_ARGUMENTS: &str = "#!/bin/sh\nprintf '<%s>' \"$@\"\n";

fn install(site: &Site, path: &str, script: &str) -> PathBuf {
    let program = site.write(path, script);
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
    program
}

/// A Run whose `PATH` has only a link to the program.
fn linked(site: &Site, program: &PathBuf) -> Run {
    let link = site.write("home/links/.keep", "").with_file_name("agent");
    let _ = fs::remove_file(&link);
    symlink(program, link).unwrap();
    let path = format!("{}/home/links:/usr/bin:/bin", site.top.display());
    site.run().env("HOME", site.top.join("home")).env("PATH", path)
}

/// A driver that only sets variables, as a Gateway does.
struct Addresses;

#[async_trait]
impl ServiceDriver for Addresses {
    fn name(&self) -> String {
        "addresses".into()
    }

    async fn attach(&self, _: Context, _: Arc<dyn InnerNetwork>) -> Result<Attached, BoxError> {
        Ok(Attached::new(Self).env("URL", "http://a b").env("KEY", "k"))
    }
}

#[async_trait]
impl Service for Addresses {
    async fn stop(&self) -> Result<(), BoxError> {
        Ok(())
    }
}

#[tokio::test]
async fn arguments_are_added_however_the_program_is_started_and_stay_text() {
    let site = Site::new();
    let program = install(&site, "it's here/agent", PRINT_ARGUMENTS);
    let profile = Profile::new("mine", "agent")
        .args(["url=${URL}", "", "it's $(id) `id` $HOME ${ *"])
        .args(["--token", "${UNSET}"])
        .args_unless(["--mode", "auto"], ["--mode", "-m"])
        .force_option("--jail", "off");
    let added = "<url=http://a b><><it's $(id) `id` $HOME ${ *>";
    for landlocked in [false, true] {
        let run = linked(&site, &program).service(Addresses).profile(profile.clone());
        let attempt = if landlocked { run.executor(Landlocked::new()) } else { run }.start().await.unwrap();
        for spelling in ["agent".into(), site.top.join("home/links/agent"), program.clone()] {
            let output = attempt.command(spelling).arg("a  -m 'b'").output().await.unwrap();
            assert_eq!(String::from_utf8(output.stdout).unwrap(), format!("{added}<--mode><auto><a  -m 'b'>"));
        }
        assert_eq!(works(&attempt, "PATH=/usr/bin:$PATH agent --mode=ask").await, format!("{added}<--mode=ask>"));
        assert_eq!(
            works(&attempt, "agent --jail on x --jail=on -- -m --jail on").await,
            format!("{added}<--mode><auto><--jail><off><x><--jail=off><--><-m><--jail><on>")
        );
    }
}

#[tokio::test]
async fn variables_come_from_the_drivers_and_yield_to_the_hosts_own() {
    let site = Site::new();
    let profile = Profile::new("mine", "absent")
        .env("BASE", "${URL}/v1")
        .env("TOKEN", "${KEY}")
        .env_remove("KEY")
        .env("MODE", "profile")
        .env("WHERE", "${PVISOR_WORKSPACE_JSON}");
    let print = "echo \"${BASE-none} ${TOKEN-none} ${KEY-none} $MODE $WHERE\"";
    let served = site.run().env("MODE", "host").profile(profile.clone()).service(Addresses).start().await.unwrap();
    assert_eq!(works(&served, print).await, format!("http://a b/v1 k none host {:?}\n", site.workspace));
    let alone = site.run().profile(profile).env("KEY", "real").start().await.unwrap();
    assert_eq!(works(&alone, print).await, format!("none none real profile {:?}\n", site.workspace));
}

#[tokio::test]
async fn the_install_folder_is_shown_and_nothing_beside_it() {
    let site = Site::new();
    let secret = site.write("prefix/secret", "s");
    let layouts = [
        ("prefix/node_modules/a/node_modules/b/cli", Some("prefix/node_modules/c/data")),
        ("prefix/env/bin/agent", Some("prefix/env/pyvenv.cfg")),
        ("home/.mine/versions/1/agent", Some("home/.mine/resources/data")),
        ("prefix/agent", None),
    ];
    for (program, needed) in layouts {
        let needed = needed.map_or("/dev/null".into(), |path| site.write(path, ""));
        let program = install(&site, program, &format!("#!/bin/sh\ncat {}\n", needed.display()));
        fails(&linked(&site, &program).start().await.unwrap(), &format!("test -e {}", program.display())).await;
        let run = linked(&site, &program).profile(Profile::new("mine", "agent").install_folder(".mine"));
        let attempt = run.start().await.unwrap();
        works(&attempt, "agent").await;
        fails(&attempt, &format!("cat {}", secret.display())).await;
    }
}

#[tokio::test]
async fn the_program_behind_the_users_own_wrapper_is_shown() {
    let site = Site::new();
    install(&site, "home/tools/node_modules/.bin/agent", PRINT_ARGUMENTS);
    let wrapper =
        install(&site, "wrappers/agent", "#!/bin/sh\nexec \"$HOME/tools/node_modules/.bin/agent\" mine \"$@\"\n");
    let attempt = linked(&site, &wrapper).profile(Profile::new("mine", "agent").args(["ours"])).start().await.unwrap();
    assert_eq!(works(&attempt, "agent").await, "<mine><ours>");
}

#[tokio::test]
async fn a_link_in_the_workspace_shows_nothing() {
    let site = Site::new();
    let outside = install(&site, "elsewhere/node_modules/private/agent", PRINT_ARGUMENTS);
    symlink(&outside, site.workspace.join("agent")).unwrap();
    let run = site.run().env("PATH", format!("{}:/usr/bin:/bin", site.workspace.display()));
    let attempt = run.profile(Profile::new("mine", "agent")).start().await.unwrap();
    fails(&attempt, &format!("cat {}", outside.display())).await;
}

#[tokio::test]
async fn home_files_can_be_changed_and_never_touch_the_hosts_own() {
    let site = Site::new();
    site.write("home/.state/settings", "the user's\n");
    let profile = Profile::new("mine", "absent")
        .file("deep/own", "own\n")
        .home_file(".answers", "yes\n")
        .home_file(".state/settings", "ours\n")
        .home_file(".state/new", "ours\n");
    let run = site.run().env("HOME", site.top.join("home")).profile(profile);
    let attempt = run.policy(Policy::new().write_through(site.top.join("home/.state"))).start().await.unwrap();
    let seen = works(&attempt, "echo no >> ~/.answers; cat $PVISOR_PROFILE/deep/own ~/.answers ~/.state/*").await;
    assert_eq!(seen, "own\nyes\nno\nthe user's\n");
    assert!(!site.top.join("home/.answers").exists());

    for path in ["../outside", "/etc/passwd", ""] {
        refused(site.run().profile(Profile::new("mine", "absent").home_file(path, "")), "has a file at").await;
    }
}

#[tokio::test]
async fn a_profile_names_the_agent_unless_the_host_has() {
    let site = Site::new();
    let named = async |run: Run| {
        let bundle = run.start().await.unwrap().finish(Outcome::Succeeded).await.unwrap();
        bundle.manifest().identity.agent.clone().unwrap()
    };
    assert_eq!(named(site.run().profile(Profile::new("mine", "absent"))).await, "mine");
    assert_eq!(named(site.run().agent("variant").profile(Profile::new("mine", "absent"))).await, "variant");
}

#[test]
fn built_in_profiles_are_data_that_is_found_by_name_and_by_command() {
    let names = ["claude-code", "codex", "gemini-cli", "opencode", "aider", "mini-swe-agent"];
    assert_eq!(Profile::built_in().iter().map(Profile::name).collect::<Vec<_>>(), names);
    for profile in Profile::built_in() {
        assert_eq!(profile.name().parse(), Ok(profile.clone()));
        assert_eq!(Profile::for_command(&[profile.get_program()]).as_ref(), Some(&profile));
        assert_eq!(serde_json::from_str::<Profile>(&serde_json::to_string(&profile).unwrap()).unwrap(), profile);
    }
    assert_eq!(Profile::for_command(&["timeout", "9", "/x/gemini"]), Some(Profile::gemini_cli()));
    assert_eq!(Profile::for_command(&["cat", "codex"]), None);
    assert!(serde_json::from_str::<Profile>(r#"{"name": "a", "program": "a", "evn": {}}"#).is_err());
}
