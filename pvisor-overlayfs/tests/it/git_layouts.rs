//! Workspaces whose git folder lies outside them, and the files of commits.

use pvisor_core::{Run, driver::FsDriver, policy::Policy};
use pvisor_overlayfs::{Backend, OverlayFs, Selection, Stage};

use crate::site::{Site, changes, shell};

/// The workspace is `apps/web` of this repository.
const MONOREPO: &str = "mkdir -p apps/web apps/api; echo 1 > apps/web/f; echo 1 > apps/api/g; echo 1 > README
    printf '.env\\n/apps/web/dist/\\n' > .gitignore; git add -A; git commit -qm base; echo SECRET > .env; echo SECRET > notes";

fn monorepo(site: &Site, options: &str) -> OverlayFs {
    site.host(format!("git init -qb main {options}; {MONOREPO}"));
    driver(site, "apps/web")
}

fn driver(site: &Site, folder: &str) -> OverlayFs {
    OverlayFs::new(site.workspace.join(folder)).backend(site.backend)
}

fn committed(stage: &Stage) -> Vec<String> {
    let repositories = stage.review().unwrap().repositories;
    assert!(repositories.iter().all(|repository| repository.unread.is_empty()));
    let files = repositories.into_iter().flat_map(|repository| repository.committed);
    files.map(|file| format!("{} {}", file.kind, file.path.display())).collect()
}

on_both_backends! {
    fn a_commit_in_a_subfolder_leaves_the_rest_of_the_repository_alone(site) {
        let layouts = [("", "2"), ("", "4"), ("--object-format=sha256", "2"), ("--separate-git-dir ../apart", "2")];
        for (options, version) in layouts {
            site.host("rm -rf .git * .env .gitignore");
            let driver = monorepo(&site, options);
            site.host(format!("git update-index --index-version {version} --skip-worktree README; echo mine > apps/api/g"));
            let live = site.start_with(driver);
            assert_eq!(live.sh("git status --short; git diff; git log --format=%s; ls -A ..; ls ../.."), "base\nweb\napps\n");
            live.sh("echo 2 > f; git stash -q; git reset -q --hard; git stash pop -q");
            live.sh("mkdir dist; touch dist/out .env new; git add -A; git commit -qam work");
            let stage = live.stage();
            assert_eq!(changes(&stage), ["added .env", "modified f", "added new"]);
            assert_eq!((committed(&stage).len(), &*stage.review().unwrap().ignored[0].name), (0, "dist/"));
            stage.apply(Selection::all()).unwrap();
            assert_eq!(
                site.host("git fsck --strict --no-dangling; git status --short; git show --format= --name-only; git ls-files -t | grep ^S"),
                " M apps/api/g\n?? notes\napps/web/f\napps/web/new\nS README\n"
            );
        }
    }

    fn a_subfolder_keeps_its_view_through_a_rewind_and_a_fork(site) {
        let driver = monorepo(&site, "");
        let live = site.start_with(driver.clone());
        live.sh("git status; git diff");
        assert!(live.stage().review().unwrap().is_empty());
        let mut live = site.start_with(driver);
        live.sh("echo 2 > f; git add f");
        let added = live.checkpoint();
        live.sh("git commit -qm dropped");
        live.rewind(added);
        assert_eq!(live.sh("git status --short"), "M  f\n");
        let fork = site.fork(&live.finish(), None);
        assert_eq!(fork.sh("touch .env; git status --short; git commit -qam work"), "M  f\n");
        fork.stage().apply(Selection::all()).unwrap();
        assert_eq!(site.host("git status --short; git ls-files -t | grep -c ^H"), "?? notes\n4\n");
    }

    fn submodules_and_separate_git_folders_work_as_a_linked_worktree_does(site) {
        site.host("new() { git init -qb main \"$@\"; (cd $1; mkdir src; echo 1 > src/f; git add .; git commit -qm base); }
            add() { git -C $1 -c protocol.file.allow=always submodule -q add ../$2 $2; git -C $1 commit -qm add; }
            new inner; new lib; new app; add lib inner; add app lib; new apart --separate-git-dir apart.git
            git -C app -c protocol.file.allow=always submodule -q update --init --recursive; git -C lib worktree add -q ../linked
            git init -q older; cd older; mkdir src; echo 1 > src/f; touch g; git add .; git commit -qm base; git init -q --separate-git-dir ../older.git");
        for folder in ["app/lib/inner", "app/lib", "app/lib/src", "apart", "apart", "older", "linked/src"] {
            let live = site.start_with(driver(&site, folder));
            live.sh("cd $(git rev-parse --show-toplevel)/src; echo more >> f; git commit -qam work");
            let stage = live.stage();
            assert_eq!((changes(&stage).len(), &*stage.review().unwrap().repositories[0].commits[0].subject), (1, "work"));
            assert!(committed(&stage).iter().all(|file| file == "modified inner"), "{:?}", committed(&stage));
            stage.apply(Selection::all()).unwrap();
            assert_eq!(site.host(format!("cd {folder}; git fsck --strict; git status --short; git log -1 --format=%s")), "work\n");
        }
    }
}

#[test]
fn a_folder_cannot_claim_a_repository_that_does_not_know_it() {
    let site = Site::new(Backend::Copy);
    site.host(
        "new() { git init -q \"$@\"; (cd $1; echo 1 > f; git add f; git commit -qm base); }
        new private; new apart --separate-git-dir apart.git; new app; git clone -q --bare private bare.git
        git -C app -c protocol.file.allow=always submodule -q add ../private lib; sleep 0.1
        for target in private/.git apart.git bare.git app/.git/modules/lib; do
            folder=forged-${target%%[./]*}; mkdir $folder; cp -p apart/f $folder; echo \"gitdir: ../$target\" > $folder/.git
        done
        mkdir app/untracked; ln -s ../private/.git app/lib/link; rm app/lib/.git",
    );
    for folder in ["forged-private", "forged-apart", "forged-bare", "forged-app", "app/untracked", "app/lib"] {
        let driver = driver(&site, folder);
        let roots = driver.roots().unwrap();
        assert_eq!((roots.len(), driver.enclosing_repository(&roots, &[])), (1, None), "{folder}");
    }
}

#[test]
fn a_repository_stays_outside_if_it_is_the_home_or_the_policy_hides_some_of_it() {
    let site = Site::new(Backend::Overlay);
    let driver = monorepo(&site, "");
    let run = |driver: OverlayFs| Run::builder(site.next_bundle()).filesystem(driver);
    let at_home = |driver| run(driver).env("HOME", &site.workspace);
    let hiding = |path| run(driver.clone()).policy(Policy::new().hide(site.workspace.join(path)));
    assert_eq!(site.start_run(hiding(".env")).sh("git log --format=%s"), "base\n");
    let runs = [
        (at_home(driver.clone()), "home"),
        (hiding(".git"), "hides"),
        (hiding("apps/api"), "hidden"),
        (hiding("apps/web/f"), "hidden"),
        (run(driver.clone().git_folder(false)), "not staged"),
    ];
    for (run, cause) in runs {
        let live = site.start_run(run);
        assert_eq!(live.sh("ls -A ../.."), "apps\n");
        assert!(live.attempt.warnings()[0].contains(cause), "{:?}", live.attempt.warnings());
    }
    let named = site.start_run(at_home(driver.root(site.workspace.join(".git"))));
    assert_eq!(named.sh("git status --short; git log --format=%s"), "base\n");
    assert!(named.attempt.warnings().is_empty());
}

#[test]
fn a_git_folder_outside_the_workspace_shows_no_credential() {
    let site = Site::new(Backend::Overlay);
    let driver = monorepo(&site, "");
    site.host(
        "git remote add origin https://me:SECRET@example.com/app; git config http.extraHeader 'X: SECRET'
         git init -q --bare .git/modules/deps/lib; git -C .git/modules/deps/lib config tool.token SECRET",
    );
    let live = site.start_with(driver);
    let script = "echo 2 > f; git commit -qam work; grep -r SECRET ../.. || git remote get-url origin";
    assert_eq!(live.sh(script), "https://example.com/app\n");
    live.stage().apply(Selection::all()).unwrap();
    assert_eq!(site.host("git config http.extraHeader; git log -1 --format=%s"), "X: SECRET\nwork\n");
}

#[test]
fn the_review_names_what_commits_hold_beyond_the_changes() {
    let site = Site::new(Backend::Overlay);
    site.host(
        "git init -qb main; mkdir -p deep/er; for n in $(seq 60); do echo $n > deep/er/$n; done
         for n in 1 2 3 4; do echo more >> deep/er/$n; git add .; git commit -qm $n; done; git reset -q --hard HEAD~2; git gc -q
         echo SECRET > .envrc; echo SECRET > deep/key; echo mine > deep/er/1",
    );
    let script =
        "echo new > new; git add -A; git commit -qm all; git rm -q --cached .envrc deep/er/2; git commit -qm less";
    for (before, after) in
        [("", ""), ("", "git gc -q"), ("rm -r .git/logs; git config core.logAllRefUpdates false", "")]
    {
        let stage = site.stage(format!("{before}\n{script}\n{after}"));
        assert_eq!(committed(&stage), ["added .envrc", "modified deep/er/1", "deleted deep/er/2", "added deep/key"]);
        let (mut patch, text) = (Vec::new(), stage.review().unwrap().to_string());
        stage.write_patch(&mut patch).unwrap();
        assert!([text, String::from_utf8(patch).unwrap()].iter().all(|view| view.contains(".envrc: added in commit")));
    }
    let merge = "git stash -q; git switch -qc side HEAD@{1}; git switch -q main; git merge -q --no-ff --no-commit side
        git add .envrc; git commit -qm merge; git stash pop -q";
    assert_eq!(committed(&site.stage(merge)), ["added .envrc"]);
}

#[test]
fn a_commit_that_cannot_be_read_is_said_to_be() {
    let site = Site::new(Backend::Overlay);
    shell(&site.workspace, "git init -qb main; touch f");
    let damage = "git add f; git commit -qm one; tree=.git/objects/$(git rev-parse HEAD^{tree} | sed 's,..,&/,'); rm -f $tree; echo x > $tree";
    let review = site.stage(damage).review().unwrap();
    assert_eq!(review.repositories[0].unread, [&*review.repositories[0].commits[0].id]);
    assert!(review.to_string().contains("could NOT be read"), "{review}");
}

#[test]
fn a_merge_in_a_subfolder_may_touch_the_rest_wherever_the_repository_lies() {
    // Below /tmp or the home, the rest would be writable anyway.
    let elsewhere = std::env::var_os("CARGO_TARGET_TMPDIR").unwrap_or_else(|| env!("CARGO_TARGET_TMPDIR").into());
    let (site, top) = (Site::new(Backend::Copy), tempfile::tempdir_in(elsewhere).unwrap());
    let side = "git switch -qc side; echo 2 > apps/api/g; git commit -qam side; git switch -q main";
    shell(top.path(), format!("git init -qb main; {MONOREPO}; {side}"));
    let run = Run::builder(site.next_bundle()).env("HOME", &site.workspace);
    let live = site.start_run(run.filesystem(OverlayFs::new(top.path().join("apps/web"))));
    assert_eq!(live.sh("git merge -q side; git status --short; git log -1 --format=%s"), "side\n");
    assert!(changes(&live.stage()).is_empty());
}

#[test]
fn a_subfolder_gets_the_tracked_instructions_above_it() {
    let site = Site::new(Backend::Overlay);
    let driver = monorepo(&site, "");
    site.host(
        "echo top > AGENTS.md; ln -s AGENTS.md CLAUDE.md; ln -s .env GEMINI.md; echo apps > apps/GEMINI.md
        git add *.md apps; git commit -qm more; echo SECRET > apps/CLAUDE.md",
    );
    let seen = site.start_with(driver).sh("cat ../../*.md ../*.md; ls -d ../../.git; git status --short");
    assert_eq!(seen, "top\ntop\napps\n../../.git\n");
}

/// A Run for a user whose home is `home`, beside the workspace.
fn at_home(site: &Site) -> Run {
    let home = site.top.join("home").display().to_string();
    let variables = [("HOME", home), ("PATH", std::env::var("PATH").unwrap())];
    Run::builder(site.next_bundle()).toolchains_of(variables).filesystem(site.driver())
}

#[test]
fn a_repositorys_own_filter_that_fails_inside_stores_nothing() {
    let site = Site::new(Backend::Overlay);
    site.host(
        r#"git init -q; mkdir ../home; echo base64 > ../home/strip; unshown="sh $(dirname $PWD)/home/strip"
        git config filter.script.clean "$unshown"; git config filter.keyed.clean 'PASSWORD=made-up base64'
        git config "filter.it's.clean" "$unshown"; git config "filter.it's.required" false
        git config include.path ../shared; git config -f shared filter.included.clean no-such-program
        git config filter.works.clean base64
        for name in script keyed "it's" included works; do echo "$name filter=$name" >> .gitattributes; echo two > $name; done"#,
    );
    let script = r#"for name in script keyed "it's" included works; do git add $name && git show :$name || echo refused; done
        rm works; git checkout -q works; cat works"#;
    for run in [at_home(&site), Run::builder(site.next_bundle()).filesystem(site.driver())] {
        assert_eq!(site.start_run(run).sh(script), "refused\n".repeat(4) + "dHdvCg==\ndHdvCg==\n");
    }
}

#[test]
fn hooks_that_git_will_skip_are_named() {
    let site = Site::new(Backend::Overlay);
    let warnings = |run| site.start_run(run).attempt.warnings().join("\n");
    site.host("git init -q; mkdir -p ../home/hooks own; touch ../home/hooks/pre-commit own/pre-push; chmod +x ../home/hooks/* own/*");
    assert_eq!(warnings(at_home(&site)), "");
    site.host("git config -f ../home/.gitconfig core.hooksPath '~/hooks'");
    assert!(warnings(at_home(&site)).contains(r#"skip the hooks ["pre-commit"]"#));
    assert_eq!(warnings(at_home(&site).policy(Policy::new().read(site.top.join("home/hooks")))), "");
    site.host("git config core.hooksPath own");
    assert_eq!(warnings(at_home(&site)), "");
    site.host("ln -s ../../home/hooks/pre-commit own/commit-msg");
    assert!(warnings(at_home(&site)).contains(r#"["commit-msg"]"#));
}
