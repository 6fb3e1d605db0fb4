//! Git inside a Run against git outside, for a user with settings of their own.

use std::{collections::BTreeMap, path::PathBuf, process::Command};

use pvisor_core::{Run, executor::Landlocked, policy::Policy};
use pvisor_overlayfs::{Backend, Stage};

use crate::site::{Site, changes, shell};

/// Someone with a home, and a repository as their workspace.
struct User {
    site: Site,
    env: BTreeMap<&'static str, String>,
}

impl User {
    /// `script` furnishes the home.
    fn new(script: &str) -> Self {
        let site = Site::new(Backend::Overlay);
        let home = site.top.join("home").display().to_string();
        let env = [("HOME", home), ("PATH", std::env::var("PATH").unwrap()), ("GIT_CONFIG_NOSYSTEM", "1".into())];
        shell(&site.top, "mkdir home; git init -qb main workspace");
        let user = Self { site, env: env.into() };
        user.outside(&format!(
            "cd; git config --global user.name Me; git config --global user.email me@example.com; {script}"
        ));
        user
    }

    fn path(&self, name: &str) -> PathBuf {
        self.site.top.join(name)
    }

    fn outside(&self, script: &str) -> String {
        let mut command = Command::new("sh");
        let output =
            command.args(["-ec", script]).current_dir(&self.site.workspace).env_clear().envs(&self.env).output();
        let output = output.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn run(&self) -> Run {
        let driver = pvisor_overlayfs::OverlayFs::new(&self.site.workspace);
        Run::builder(self.site.next_bundle()).toolchains_of(&self.env).filesystem(driver)
    }

    fn within(&self, run: Run, script: &str) -> (String, Stage) {
        self.site.runtime.block_on(async {
            let attempt = run.start().await.unwrap();
            let output = attempt.command("sh").args(["-ec", script]).output().await.unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            let bundle = attempt.finish(bundle::Outcome::Succeeded).await.unwrap();
            (String::from_utf8(output.stdout).unwrap(), Stage::open(&bundle).unwrap())
        })
    }

    fn inside(&self, script: &str) -> String {
        self.within(self.run(), script).0
    }

    /// The script prints `expected` under both executors, and then outside.
    #[track_caller]
    fn agree(&self, script: &str, expected: &str) {
        assert_eq!(self.inside(script), expected, "inside");
        assert_eq!(self.within(self.run().executor(Landlocked::new()), script).0, expected, "under Landlock");
        assert_eq!(self.outside(script), expected, "outside");
    }
}

#[test]
fn global_ignores_hold_wherever_they_are_kept() {
    let homes = [
        ("mkdir -p .config/git; echo .envrc > .config/git/ignore", None),
        ("mkdir -p dots/git; echo .envrc > dots/git/ignore; ln -s dots .config", None),
        ("mkdir -p ../xdg/git; echo .envrc > ../xdg/git/ignore", Some(("XDG_CONFIG_HOME", "xdg"))),
        ("echo .envrc > 'my list'; git config --global core.excludesFile '~/my list'", None),
        ("echo .envrc > ../list; git config --global core.excludesFile $HOME/../list", None),
        (
            "mkdir d; echo .envrc > d/i; ln -s d/i .i; git config --global core.excludesFile $HOME/.i; mv .gitconfig d; ln -s d/.gitconfig",
            None,
        ),
        (
            "echo .envrc > i; git config -f ../settings core.excludesFile $HOME/i",
            Some(("GIT_CONFIG_GLOBAL", "settings")),
        ),
        ("echo .envrc > .gitignore_work; git -C ../workspace config core.excludesFile '~/.gitignore_work'", None),
    ];
    for (script, variable) in homes {
        let mut user = User::new(script);
        user.env.extend(variable.map(|(name, path)| (name, user.path(path).display().to_string())));
        user.outside("touch .envrc a");
        user.agree("git add -A; git ls-files", "a\n");
    }
}

#[test]
fn attributes_filters_line_ends_and_aliases_hold() {
    let user = User::new(
        "mkdir -p .config/git; echo '*.bin filter=coded' > .config/git/attributes
         printf '[filter \"coded\"]\\nclean = base64\\nsmudge = base64 -d\\n[core]\\nautocrlf = input' > .config/git/config
         git config --global alias.stored '!f() { git cat-file blob \":$1\"; }; f'; git config --global safe.directory '*'",
    );
    let script =
        "echo two > a.bin; printf 'x\\r\\n' > b; git add -A; git stored a.bin; git stored b; git config safe.directory";
    user.agree(script, "dHdvCg==\nx\n*\n");
}

#[test]
fn a_filter_that_cannot_work_inside_stores_nothing() {
    let user = User::new(
        "printf '#!/bin/sh\\nbase64' > coder; chmod +x coder; cp coder script
         git config --global filter.program.clean '~/coder'; git config --global filter.script.clean 'sh ~/script'
         git config --global filter.keyed.clean 'PASSWORD=made-up base64'",
    );
    user.outside(
        "for name in program script keyed; do echo \"$name filter=$name\" >> .gitattributes; echo two > $name; done",
    );
    let script = "for name in program script keyed; do git add $name && git cat-file blob :$name || echo refused; done";
    assert_eq!(user.inside(script), "dHdvCg==\nrefused\nrefused\n");
}

#[test]
fn includes_hold_on_their_conditions() {
    let user = User::new(
        r#"mkdir parts; ln -s .. linked; git -C ../workspace remote add origin https://example.com/team/app
        add() { git config --global --add "$1.path" "parts/$2"; git config -f "parts/$2" "alias.$2" status; }
        add include plain; git config -f parts/plain include.path nested; git config -f parts/nested alias.nested log
        add "includeIf.gitdir:$(dirname $HOME)/workspace/" folder; add includeIf.gitdir:~/other/ elsewhere
        add includeIf.gitdir/i:WORKSPACE/ anycase; add includeIf.gitdir:WORKSPACE/ wrongcase
        add includeIf.onbranch:main main; add includeIf.onbranch:topic/ topic
        add 'includeIf.hasconfig:remote.*.url:https://example.com/team/**' team
        add 'includeIf.hasconfig:remote.*.url:https://example.com/*' shallow"#,
    );
    let list = "git config --name-only --get-regexp '^alias' | cut -d. -f2 | xargs";
    let expected = "plain nested folder anycase main team\nplain nested folder anycase topic team\n";
    user.agree(&format!("{list}; git switch -qc topic/one; {list}"), expected);
    user.outside("git config --global 'includeIf.gitdir:~/linked/workspace/.path' parts/elsewhere");
    assert_eq!(
        user.inside("git config alias.elsewhere"),
        user.outside("cd ~/linked/workspace; git config alias.elsewhere")
    );
}

#[test]
fn no_credential_comes_along() {
    let mut user = User::new(
        r#"echo https://me:SECRET@example.com > .git-credentials; put() { git config --global "$@"; }
        put credential.helper '!echo password=SECRET'; put credential.https://example.com.username SECRET
        put http.extraHeader 'X: SECRET'; put http.https://example.com.extraHeader 'X: SECRET'; put http.proxy me:SECRET@proxy
        put url.https://SECRET@example.com/.insteadOf https://example.com/; put url.https://example.org/.insteadOf org:
        put url.https://example.net/.insteadOf https://me:SECRET@example.net/; put lfs.url https://example.com/SECRET
        put github.oauth SECRET; put sendemail.smtpPass SECRET; put user.password SECRET; put core.sshCommand 'sshpass -p SECRET ssh'
        put alias.pr '!curl -H "Authorization: token SECRET" example.com'; put alias.up '!TOKEN=SECRET up'; put alias.st status
        put alias.hook '!curl https://example.com/hook/SECRET0a1b2c3d4e5f6g7h8i9j'; put commit.template '~/.git-credentials'
        put filter.crypt.clean 'openssl enc -aes-256-cbc -k SECRET'; put alias.ci '!curl -u me:SECRET example.com'
        put include.path more; git config -f more tool.key SECRET; echo '# SECRET' >> .gitconfig"#,
    );
    let variables =
        [("GIT_CONFIG_COUNT", "2"), ("GIT_CONFIG_KEY_0", "http.extraHeader"), ("GIT_CONFIG_VALUE_0", "SECRET")];
    let more = [("GIT_CONFIG_KEY_1", "core.abbrev"), ("GIT_CONFIG_VALUE_1", "9")];
    user.env.extend(variables.into_iter().chain(more).map(|(name, value)| (name, value.into())));
    let seen = user.inside("git config --list; env; cat ~/.git* ~/more");
    assert!(!seen.contains("SECRET") && !seen.contains("credential."), "{seen}");
    for kept in ["alias.st=status", "url.https://example.org/.insteadof=org:", "core.abbrev=9"] {
        assert!(seen.contains(kept), "{seen}");
    }
}

#[test]
fn signing_and_hooks_that_cannot_work_inside_do_not_stop_a_commit() {
    let user = User::new(
        "mkdir hooks; printf '#!/bin/sh\\nexit 1' > hooks/pre-commit; chmod +x hooks/*
         git config --global core.hooksPath '~/hooks'; git config --global commit.gpgSign true",
    );
    let commit = "git commit -q --allow-empty -m one; git tag -m one v1; git log --format='%an %G?'";
    assert_eq!(user.inside(commit), "Me N\n");
    user.outside("git config commit.gpgSign true; git config tag.gpgSign yes");
    assert_eq!(user.inside(commit), "Me N\n");
    let with_hooks = user.run().policy(Policy::new().read(user.path("home/hooks")));
    assert_eq!(user.within(with_hooks, "git commit --allow-empty -m one || echo refused").0, "refused\n");
}

#[test]
fn settings_that_git_rejects_outside_are_rejected_inside() {
    let user = User::new("echo '[filter' >> .gitconfig");
    user.agree("git status 2>&1 | cut -c-24", "fatal: bad config line 4\n");
}

#[test]
fn dotfiles_in_the_workspace_bring_in_nothing_else() {
    let user = User::new(
        "echo SECRET > diary; git config -f other alias.x SECRET; git config -f .gitconfig.local alias.mine status
         mv .gitconfig ../workspace/config; ln -s ../workspace/config .gitconfig; cd ../workspace
         ln -s ~/diary link; ln -s $PWD/link ~/.gitattributes
         for file in config .git/config; do
             put() { git config -f $file --add \"$@\"; }
             put core.excludesFile '~/diary'; put core.attributesFile '~/.gitattributes'; put filter.x.clean '~/diary'
             put commit.template '~/.gitconfig.local'; put include.path '~/other'; put include.path '~/.gitconfig.local'
         done",
    );
    assert_eq!(user.inside("grep -r SECRET ~ || git config alias.mine"), "status\n");
    let hiding = user.run().policy(Policy::new().hide(user.path("home/.gitconfig.local")));
    assert_eq!(user.within(hiding, "git config alias.mine || echo none").0, "none\n");
}

#[test]
fn the_review_folds_what_the_user_ignores_everywhere() {
    let user = User::new(
        "printf '.notes/\\n*.swp\\n' > list; git config -f part core.excludesFile '~/list'
         git config --global includeIf.onbranch:main.path part; echo '!kept.swp' > ../workspace/.gitignore",
    );
    let (_, stage) =
        user.within(user.run(), "mkdir .notes; touch .notes/a a.swp b.swp kept.swp forced.swp; git add -f forced.swp");
    assert_eq!(changes(&stage), ["added forced.swp", "added kept.swp"]);
    let folded: Vec<_> = stage.review().unwrap().ignored.into_iter().map(|line| line.name).collect();
    assert_eq!(folded, ["*.swp", ".notes/"]);
}
