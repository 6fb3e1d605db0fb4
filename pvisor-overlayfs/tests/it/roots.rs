use bundle::{Bundle, Identity, Outcome, Recorder};
use pvisor_core::driver::{Abilities, Ability, Backing, Context, FsDriver, StageRequest};
use pvisor_overlayfs::{Backend, Error, OverlayFs, Selection, Stage};

use crate::site::{Site, changes, conflicts, shell, tree};

/// Runs a script on the driver's copy, with no Run and no boundary.
pub(crate) fn drive(site: &Site, protected: &[&str], script: &str) -> Bundle {
    let recorder = Recorder::create(site.next_bundle(), Identity::new()).unwrap();
    let mut request = StageRequest::new(vec![site.workspace.clone()]);
    request.protected = protected.iter().map(|path| site.workspace.join(path)).collect();
    site.runtime.block_on(async {
        let staging = OverlayFs::new(&site.workspace).prepare(Context::new(recorder.clone()), request).await.unwrap();
        assert!(matches!(
            staging.layers(Abilities::new().with(Ability::Overlay)).await.unwrap()[0].backing,
            Backing::Overlay { .. }
        ));
        let Backing::Folder(copy) = staging.layers(Abilities::new()).await.unwrap().remove(0).backing else {
            panic!("an overlay, which the executor cannot mount");
        };
        shell(&copy, script);
        staging.finish(None).await.unwrap();
    });
    recorder.seal(Outcome::Succeeded).unwrap()
}

const WORKTREE: &str = "git init -qb main repository; cd repository; echo a > a; git add a; git commit -qm base
    git worktree add -qb topic ../workspace";

on_both_backends! {
    fn further_roots_are_applied_in_the_same_batch(site) {
        shell(&site.top, "mkdir other; echo a > other/f");
        let other = site.top.join("other");
        let live = site.start_with(site.driver().root(&other));
        live.sh("echo w > w; echo b > ../other/f");
        let stage = live.stage();
        let roots: Vec<_> = stage.roots().iter().map(|root| (&root.path, root.backend)).collect();
        assert_eq!(roots, [(&site.workspace, Some(site.backend)), (&other, Some(site.backend))]);
        assert_eq!(changes(&stage), ["added w".to_owned(), format!("modified {}/f", other.display())]);
        shell(&other, "echo mine > f");
        assert_eq!(conflicts(stage.apply(Selection::all())).len(), 1);
        assert_eq!(site.host("ls -A; echo a > ../other/f"), "");
        stage.apply(Selection::all()).unwrap();
        assert_eq!(site.host("cat w ../other/f"), "w\nb\n");
        stage.undo().unwrap();
        assert_eq!(site.host("ls -A; cat ../other/f"), "a\n");
    }

    fn a_commit_in_a_linked_worktree_is_staged(site) {
        shell(&site.top, WORKTREE);
        let before = (site.tree(), tree(&site.top.join("repository")));
        let commit = "echo b > a; git commit -qam work";
        let stage = site.stage(commit);
        assert_eq!(changes(&stage), ["modified a"]);
        let repository = stage.review().unwrap().repositories.remove(0);
        assert_eq!((&*repository.commits[0].subject, &*repository.refs[0].name), ("work", "refs/heads/topic"));
        stage.drop().unwrap();
        assert_eq!((site.tree(), tree(&site.top.join("repository"))), before);

        let stage = site.stage(commit);
        site.host("touch -d 2001-01-01 a; git status");
        stage.apply(Selection::all()).unwrap();
        assert_eq!(site.host("git fsck --strict; git status --porcelain; git -C ../repository log -1 --format=%s topic"), "work\n");
    }

    fn what_the_agent_wrote_adds_no_root_to_a_fork(site) {
        shell(&site.top, "git init -q private");
        let parent = site.run("echo 'gitdir: ../private/.git' > .git");
        let fork = site.fork(&parent, None);
        fork.sh("test ! -e ../private");
        assert_eq!(fork.stage().roots().len(), 1);
    }
}

#[test]
fn a_git_folder_that_does_not_link_back_is_refused() {
    let site = Site::new(Backend::Copy);
    shell(&site.top, format!("{WORKTREE}; cd ..; mkdir forged planted planted/meta; cp workspace/.git forged"));
    // Here the back-link is right, but the repository has never heard of it.
    shell(
        &site.top,
        "cd planted; echo 'gitdir: meta' > .git; echo $PWD/.git > meta/gitdir; echo ../../repository/.git > meta/commondir",
    );
    assert_eq!(site.driver().roots().unwrap(), [site.workspace.clone(), site.top.join("repository/.git")]);
    for name in ["forged", "planted"] {
        let driver = OverlayFs::new(site.top.join(name));
        assert!(matches!(driver.roots().unwrap_err().downcast_ref(), Some(Error::Worktree { .. })));
        assert_eq!(driver.git_folder(false).roots().unwrap().len(), 1);
    }
}

#[tokio::test]
async fn the_driver_conforms() {
    pvisor_core::conformance::fs_driver(|workspace| OverlayFs::new(workspace)).await;
    pvisor_core::conformance::fs_driver(|workspace| OverlayFs::new(workspace).backend(Backend::Copy)).await;
}

#[test]
fn a_link_to_the_copy_by_its_own_path_leads_into_the_workspace() {
    let site = Site::new(Backend::Copy);
    Stage::open(&drive(&site, &[], "echo f > f; ln -s \"$PWD/f\" link")).unwrap().apply(Selection::all()).unwrap();
    assert_eq!(site.workspace.join("link").read_link().unwrap(), site.workspace.join("f"));
}

#[test]
fn the_backend_is_chosen_and_recorded() {
    let site = Site::new(Backend::Overlay);
    let review = site.start_with(OverlayFs::new(&site.workspace)).stage().review().unwrap();
    assert_eq!((review.backend, review.backend_reason), (Some(Backend::Overlay), None));
    let review = Stage::open(&drive(&site, &[], "touch f")).unwrap().review().unwrap();
    assert_eq!((review.backend, review.changes.len()), (Some(Backend::Copy), 1));
    assert!(review.backend_reason.unwrap().contains("cannot mount an overlay"));
}
