use bundle::Dimension;
use pvisor_core::{
    Run,
    executor::Landlocked,
    policy::{Policy, Secrets},
};
use pvisor_overlayfs::{Backend, ConflictKind, Selection, Stage};

use crate::site::{Site, changes, conflicts};

const BACKENDS: [Backend; 2] = [Backend::Overlay, Backend::Copy];
const SEARCH: &str = "grep -rsl SECRET . | sort";

fn run(site: &Site, policy: Policy) -> Run {
    Run::builder(site.next_bundle()).filesystem(site.driver()).policy(policy)
}

fn apply_all(stage: &Stage) {
    stage.apply(Selection::all().include_flagged(true)).unwrap();
}

#[test]
fn ignored_env_files_read_as_empty_and_are_never_changed() {
    for backend in BACKENDS {
        let site = Site::new(backend);
        site.host(
            "git init -q; printf '.env*\\n!.env.test\\n' > .gitignore; mkdir -p a/b/c inner; echo 1 > .env.ci
            git add -f .; git commit -qm one; echo 1 | tee .env.example .env.test
            echo SECRET | tee .env .env.local .envrc a/b/c/.env
            cd inner; git init -q; echo prod.env > .git/info/exclude; echo SECRET > prod.env",
        );
        let live = site.start();
        assert_eq!(live.sh(format!("{SEARCH}; cat .env .env.ci .env.example .env.test")), "1\n1\n1\n");
        let notes = live.attempt.evidence().get(Dimension::Credentials).unwrap().notes.clone();
        assert!(notes.iter().any(|note| note.ends_with("a/b/c/.env reads as empty")), "{notes:?}");
        assert!(changes(&live.stage()).is_empty());

        let parent = site.run("echo mine > .env; rm -r .envrc a; echo 1 > new");
        assert_eq!(site.fork(&parent, None).sh(format!("{SEARCH}; cat .env")), "mine\n");
        apply_all(&Stage::open(&parent).unwrap());
        assert_eq!(site.host(format!("{SEARCH} | wc -l; cat new")), "5\n1\n");

        let seen = |run| site.start_run(run).sh(format!("{SEARCH} | wc -l"));
        assert_eq!(seen(run(&site, Policy::new().read(site.workspace.join(".env")))), "1\n");
        assert_eq!(seen(run(&site, Policy::new().show(Secrets::EnvFiles))), "5\n");
        if backend == Backend::Copy {
            assert_eq!(seen(run(&site, Policy::new()).executor(Landlocked::new())), "0\n");
        }
    }
}

#[test]
fn an_ignore_file_counts_without_a_repository() {
    let site = Site::new(Backend::Overlay);
    site.host("echo .env > .gitignore; echo SECRET > .env");
    assert_eq!(site.start().sh("cat .env"), "");
}

#[test]
fn an_env_file_is_found_deep_in_a_large_repository() {
    let site = Site::new(Backend::Overlay);
    site.host("git init -q; echo .env > .gitignore; seq 2500 | xargs touch; mkdir -p a/b/c; echo SECRET > a/b/c/.env");
    assert_eq!(site.start().sh("cat a/b/c/.env"), "");
}

#[test]
fn credentials_in_git_folders_stay_outside_and_outlive_a_change_of_settings() {
    for backend in BACKENDS {
        let site = Site::new(backend);
        site.host(
            "git init -q ../lib; git -C ../lib commit -qm lib --allow-empty; git init -q
            git -c protocol.file.allow=always submodule add -q ../lib deps/lib
            GIT_REFLOG_ACTION='pull https://SECRET@h.example/a' git commit -qm one
            git worktree add -q ../other; git config extensions.worktreeConfig true
            git -C ../other config --worktree http.extraHeader 'Authorization: Basic SECRET'
            git -C deps/lib remote set-url origin https://me:SECRET@h.example/lib
            echo '# My own note' >> .git/config; git remote add origin https://me:SECRET@h.example/app
            git config http.https://h.example/.extraHeader 'Authorization: Bearer SECRET'
            git config include.path more; git config -f .git/more github.token SECRET
            echo 'branch main of https://me:SECRET@h.example/app' > .git/FETCH_HEAD",
        );
        let (before, settings) = (site.host(SEARCH), site.read(".git/config"));
        let mut live = site.start();
        assert_eq!(live.sh(format!("{SEARCH}; git remote get-url origin")), "https://h.example/app\n");
        live.sh("git config pull.rebase true; git commit -qm two --allow-empty");
        let checkpoint = live.checkpoint();
        live.rewind(checkpoint);
        assert_eq!(live.sh(SEARCH), "");
        let parent = live.finish();
        let fork = site.fork(&parent, None);
        assert_eq!(fork.sh(format!("{SEARCH}; git config push.default current")), "");
        apply_all(&fork.stage());
        assert_eq!(site.host(SEARCH), before);
        assert_eq!(site.read(".git/config"), settings + "[pull]\n\trebase = true\n[push]\n\tdefault = current\n");
        assert!(changes(&site.stage("true")).is_empty());
        assert_eq!(site.start_run(run(&site, Policy::new().show(Secrets::GitCredentials))).sh(SEARCH), before);
    }
}

#[test]
fn moving_a_folder_loses_none_of_the_credentials_in_it() {
    let site = Site::new(Backend::Overlay);
    site.host(
        "git init -q; echo .npmrc > .gitignore; git init -q a/inner; echo _auth=SECRET > a/.npmrc
        git -C a/inner remote add origin https://me:SECRET@h.example/app",
    );
    let stage = site.stage("mv a b");
    let expected = ["b/.npmrc", "b/inner/.git/config"].map(|path| (path.to_owned(), ConflictKind::MaskMoved));
    assert_eq!(conflicts(stage.apply(Selection::all())), expected);
    assert_eq!(site.host(SEARCH), "./a/.npmrc\n./a/inner/.git/config\n");
}

fn with_env_file(backend: Backend) -> Site {
    let site = Site::new(backend);
    site.host(
        "git init -q; echo .env > .gitignore; mkdir api; echo 1 > api/m; git add -A; git commit -qm one
        echo SECRET > api/.env",
    );
    site
}

#[test]
fn git_leaves_a_masked_file_alone_when_the_ignore_file_changes() {
    for backend in BACKENDS {
        let site = with_env_file(backend);
        let exclude = site.read(".git/info/exclude");
        apply_all(&site.stage("echo target > .gitignore; git add -A; git commit -qm two"));
        assert_eq!(site.host("git restore .; git ls-files; cat api/.env"), ".gitignore\napi/m\nSECRET\n");
        assert_eq!(site.read(".git/info/exclude"), exclude);
    }
}

#[test]
fn a_masked_file_that_is_forced_into_git_is_a_conflict() {
    let scripts = [
        "git add -f api/.env",
        "echo '!.env' > .gitignore; git add -A; git commit -qm two",
        "git add -f api/.env; git commit -qm two; git rm -q --cached api/.env; git commit -qm three; git gc -q",
        "echo mine > api/.env; git add -f api/.env; git stash -q",
        "rm -rf .git; git init -q; git add -f .",
    ];
    for script in scripts {
        let site = with_env_file(Backend::Overlay);
        let stage = site.stage(format!("{script}; echo 1 > new"));
        assert!(stage.review().unwrap().has_conflicts(), "{script}");
        let expected = [("api/.env".to_owned(), ConflictKind::MaskInGit)];
        assert_eq!(conflicts(stage.apply(Selection::all())), expected, "{script}");
        stage.apply(Selection::all().except([".git"])).unwrap();
        assert_eq!(site.host("git restore .; cat new api/.env"), "1\nSECRET\n");
    }
    let site = with_env_file(Backend::Overlay);
    apply_all(&site.stage(
        "echo 2 > api/m; git add -f api; git commit -qm two; git rm -q --cached api/.env; git commit -q --amend -m two",
    ));
    assert_eq!(site.host("git restore .; cat api/m api/.env"), "2\nSECRET\n");
}

#[test]
fn a_moved_mask_is_a_conflict_until_the_real_file_has_moved() {
    let scripts = ["git mv api server", "cp -r api server; rm -r api", "mv api server; echo A=1 >> server/.env"];
    for (backend, script) in scripts.map(|it| (Backend::Overlay, it)).into_iter().chain([(Backend::Copy, scripts[0])]) {
        let site = with_env_file(backend);
        let stage = site.stage(script);
        let expected = [("server/.env".to_owned(), ConflictKind::MaskMoved)];
        assert_eq!(conflicts(stage.apply(Selection::all())), expected, "{script}");
        site.host("mkdir server; mv api/.env server");
        stage.apply(Selection::all()).unwrap();
        assert_eq!(site.host("ls -A api; cat server/m server/.env"), "1\nSECRET\n", "{script}");
    }
}

#[test]
fn a_copy_of_a_mask_is_never_applied() {
    let site = with_env_file(Backend::Overlay);
    apply_all(&site.stage("cp -r api copy; cp -p api/.env saved; mkdir own; echo A=1 > own/.env"));
    assert_eq!(site.host("ls -A copy; test ! -e saved; cat own/.env api/.env"), "m\nA=1\nSECRET\n");
}

#[test]
fn a_masked_file_whose_contents_git_has_refuses_the_run() {
    let site = with_env_file(Backend::Overlay);
    site.host("git add -f api; git commit -qm two; git rm -q --cached api/.env; git commit -qm three; git gc -q");
    let error = site.runtime.block_on(run(&site, Policy::new()).start()).expect_err("the history has it");
    assert!(error.to_string().contains("api/.env is masked, but git's history"), "{error}");
    site.start_run(run(&site, Policy::new().hide(".git")));
    site.start_run(run(&site, Policy::new().accept_git_history()));
    site.host("echo NEW > api/.env; echo PORT=1 | tee .env > .env.example; git add -A");
    assert_eq!(site.start().sh("cat .env api/.env"), "");
    site.host("git commit -qm four; echo PORT=2 > .env.example; git commit -qam five");
    assert_eq!(site.start().sh("cat .env"), "");
}

#[test]
fn other_ignored_credentials_stay_outside() {
    let site = Site::new(Backend::Overlay);
    site.host(
        r#"git init -q; echo '.*' > .gitignore; mkdir .claude; echo //h.example/:_authToken=SECRET > .npmrc
        echo machine h login me password SECRET > .netrc; echo password=SECRET > .pypirc
        echo https://me:SECRET@h.example > .git-credentials
        echo '{"env":{"GITHUB_TOKEN":"SECRET","MAX_TOKENS":"9"}}' > .claude/settings.local.json
        echo '{"args":["--api-key","SECRET","a\"b","--token=SECRET"],"url":"https://me:SECRET@h.example"}' > .mcp.json"#,
    );
    let live = site.start();
    assert_eq!(live.sh(SEARCH), "");
    let shown = live.sh("cat .claude/settings.local.json .mcp.json").replace("kept outside the Run", "-");
    let expected = [
        r#"{"env":{"GITHUB_TOKEN":"-","MAX_TOKENS":"9"}}"#,
        r#"{"args":["--api-key","-","a\"b","-"],"url":"https://h.example"}"#,
    ];
    assert_eq!(Vec::from_iter(shown.lines()), expected);
    assert!(changes(&live.stage()).is_empty());
}

#[test]
fn hiding_what_git_would_show_refuses_the_run_unless_it_accepts_that() {
    let histories = [
        "git add -A",
        "git add -A; git commit -qm one",
        "git add -A; git commit -qm one; git rm -qr --cached keys; git commit -qm two; echo new > keys/k; git gc -q",
        "git checkout -qb old; git add -A; git commit -qm one; git checkout -q -",
        "git stash -qu",
        "mv keys/k early; git add -A; git commit -qm one; mv early keys/k; git commit -qam two",
    ];
    for history in histories {
        let site = Site::new(Backend::Overlay);
        site.host("git init -q; git commit -qm none --allow-empty; mkdir keys; echo SECRET > keys/k");
        site.start_run(run(&site, Policy::new().hide("keys/k")));
        site.host(history);
        let policy = Policy::new().hide("keys/k");
        let error = site.runtime.block_on(run(&site, policy.clone()).start()).expect_err(history);
        assert!(error.to_string().contains("keys/k is hidden, but git's history"), "{error}");
        site.start_run(run(&site, policy.clone().hide(".git")));
        let live = site.start_run(run(&site, policy.accept_git_history()));
        let notes = &live.attempt.evidence().get(Dimension::Credentials).unwrap().notes;
        assert!(notes.iter().any(|note| note.starts_with("git's history shows")), "{notes:?}");
    }
}

#[test]
fn git_works_beside_hidden_files_and_leaves_them_as_they_were() {
    for (backend, below) in [(Backend::Overlay, ""), (Backend::Copy, ""), (Backend::Overlay, "app")] {
        let mut site = Site::new(backend);
        site.host(format!("git init -q; mkdir -p ./{below}"));
        site.workspace.push(below);
        site.host("mkdir keys; echo 1 | tee f .env keys/k; git add -A; git commit -qm one; echo 1 > 'new [1]'");
        let policy = Policy::new().hide(".env").hide("keys").hide("new [1]").accept_git_history();
        let live = site.start_run(run(&site, policy));
        let script = "git status -s; echo 2 > f; git diff --name-only --relative; git stash -qu; git stash pop -q
            git add -A; git commit -qam two; git reset -q --hard; git clean -qfd";
        assert_eq!(live.sh(script), "f\n");
        apply_all(&live.stage());
        assert_eq!(
            site.host("git ls-files -v; git status -s; git show :./.env"),
            "H .env\nH f\nH keys/k\n?? \"new [1]\"\n1\n"
        );
    }
}

#[test]
fn a_key_store_is_never_committed_as_empty() {
    let site = Site::new(Backend::Overlay);
    site.host(
        "git init -q; echo save-exact=true > .npmrc; echo 1 > f; git add .; git commit -qm one; echo SECRET > .netrc",
    );
    let at_home = |policy| run(&site, policy).env("HOME", &site.workspace);
    let commit = |policy| {
        let live = site.start_run(at_home(policy));
        live.sh("echo 2 >> f; git add -A; git commit -qam more");
        apply_all(&live.stage());
    };
    commit(Policy::new());
    assert_eq!(site.host("git ls-files; git show HEAD:.npmrc"), ".npmrc\nf\nsave-exact=true\n");
    site.host("git add .netrc; git commit -qm key");
    assert!(site.runtime.block_on(at_home(Policy::new()).start()).is_err());
    commit(Policy::new().accept_git_history());
    let live = site.start_run(at_home(Policy::new().accept_git_history()));
    live.sh("git read-tree HEAD; echo 3 > f; git commit -qam unmarked || true");
    apply_all(&live.stage());
    assert_eq!(site.host("git show HEAD:.netrc"), "SECRET\n");
}

#[test]
fn a_path_that_is_protected_before_it_exists_is_never_applied() {
    for backend in BACKENDS {
        let site = Site::new(backend);
        let live =
            site.start_run(run(&site, Policy::new().hide("a/key").read_only(".github/workflows").read_only("b/c")));
        live.sh("mkdir -p a .github/workflows real; touch a/key a/other .github/workflows/ci real/c; ln -s real b");
        apply_all(&live.stage());
        site.host("test -e a/other; test ! -e a/key; test ! -e .github/workflows; test ! -e b/c");
    }
}
