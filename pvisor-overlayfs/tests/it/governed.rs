//! Applies under a Run's rules and its governor.

use std::sync::{Arc, Mutex};

use pvisor_core::{
    Run,
    driver::async_trait,
    governance::{Action, ActionKind, ActionRequest, Answer, Cause, Decision, Governor, Pulse, Trip},
    policy::{ActionRule, Policy},
};
use pvisor_overlayfs::{Applied, Error, Result, Selection, Stage};
use serde_json::json;

use crate::site::{Site, shell};

/// Gives each apply the answer of a function, as an approver would, and allows the rest.
struct Clerk<F>(F);

#[async_trait]
impl<F: Fn(&Action) -> Answer + Send + Sync + 'static> Governor for Clerk<F> {
    async fn decide(&self, request: &ActionRequest) -> std::result::Result<Decision, bundle::BoxError> {
        let answer = if request.action.kind == ActionKind::Apply { self.0(&request.action) } else { Answer::Allow };
        Ok(Decision::new(answer, Cause::Approval, "the clerk said so"))
    }

    async fn pulse(&self, _: &Pulse) -> std::result::Result<Option<Trip>, bundle::BoxError> {
        Ok(None)
    }
}

fn stage(site: &Site, adjust: impl FnOnce(Run) -> Run, script: &str) -> Stage {
    let live = site.start_run(adjust(Run::builder(site.next_bundle()).filesystem(site.driver())));
    live.sh(script);
    live.stage()
}

#[track_caller]
fn cause(result: Result<Applied>) -> Cause {
    let Err(Error::Denied(denial)) = result else { panic!("not denied: {result:?}") };
    denial.cause()
}

on_both_backends! {
    fn the_runs_rules_hold_for_every_path_that_an_apply_would_write(site) {
        site.host("mkdir ci; echo base > ci/deploy; echo base > notes");
        let rules = [ActionRule::allow(ActionKind::Apply, "src/**"), ActionRule::ask(ActionKind::Apply, "notes")];
        let policy = rules.into_iter().fold(Policy::new(), Policy::rule);
        let stage = stage(&site, |run| run.policy(policy), "mkdir -p src/new; echo a > src/new/a; echo more >> notes; mv ci/deploy src/deploy");
        let before = site.tree();
        assert_eq!(cause(stage.apply(Selection::all())), Cause::Rule);
        assert_eq!(cause(stage.apply(Selection::paths(["src/deploy"]))), Cause::Rule, "a rename has two ends");
        assert_eq!(cause(stage.apply(Selection::paths(["notes"]))), Cause::Unreachable);
        let approving = || Clerk(|_: &Action| Answer::Allow);
        assert_eq!(cause(site.runtime.block_on(stage.apply_governed(Selection::all(), approving()))), Cause::Rule);
        assert_eq!(site.tree(), before);

        stage.apply(Selection::paths(["src/new/a"])).unwrap();
        site.runtime.block_on(stage.apply_governed(Selection::paths(["notes"]), approving())).unwrap();
        assert_eq!(site.host("cat src/new/a notes ci/deploy"), "a\nbase\nmore\nbase\n");
    }

    fn a_link_cannot_stand_in_for_a_folder_that_a_rule_protects(site) {
        let policy = Policy::new().rule(ActionRule::never(ActionKind::Apply, ".github/workflows/**"));
        let script = "mkdir -p other/workflows; echo a > other/workflows/ci.yml; ln -s other .github; ln -s other plain";
        let stage = stage(&site, |run| run.policy(policy), script);
        assert_eq!(cause(stage.apply(Selection::all().include_flagged(true))), Cause::Rule);
        stage.apply(Selection::paths(["other", "plain"])).unwrap();
        assert_eq!(site.host("ls -A"), "other\nplain\n");
    }

    fn a_governed_runs_changes_are_applied_only_through_a_governor(site) {
        site.host("git init -q");
        let script = "echo a > a; git add a; git commit -qm a";
        let stage = stage(&site, |run| run.governor(Clerk(|_: &Action| Answer::Deny)), script);
        let before = site.tree();
        assert_eq!(cause(stage.apply(Selection::all())), Cause::Unreachable);
        let refusing = Clerk(|action: &Action| {
            let paths = action.arguments["paths"].as_array().unwrap();
            let count = |name: &str| paths.iter().filter(|path| path.as_str().unwrap().starts_with(name)).count();
            assert_eq!(["a", ".git/refs/heads/", ".git/objects"].map(count), [1, 1, 1], "{paths:?}");
            Answer::Deny
        });
        assert_eq!(cause(site.runtime.block_on(stage.apply_governed(Selection::all(), refusing))), Cause::Approval);
        assert_eq!(site.tree(), before);
        site.runtime.block_on(stage.apply_governed(Selection::all(), Clerk(|_: &Action| Answer::Allow))).unwrap();
        assert_eq!(site.host("git show HEAD:a"), "a\n");
    }

    fn a_batch_that_changes_while_it_waits_is_asked_about_again(site) {
        site.host("seq 20 > list");
        let stage = stage(&site, |run| run, "sed -i s/^1$/agent/ list");
        let (asked, workspace) = (Arc::new(Mutex::new(Vec::new())), site.workspace.clone());
        let seen = Arc::clone(&asked);
        let clerk = Clerk(move |action: &Action| {
            seen.lock().unwrap().push(action.clone());
            shell(&workspace, "sed -i s/^20$/host/ list");
            Answer::Allow
        });
        site.runtime.block_on(stage.apply_governed(Selection::all().merge(true), clerk)).unwrap();
        let asked = asked.lock().unwrap();
        assert!(asked.len() == 2 && asked[0] != asked[1], "{asked:?}");
        assert_eq!((&*asked[1].name, &asked[1].arguments["paths"]), (site.workspace.to_str().unwrap(), &json!(["list"])));
        assert_eq!(site.host("sed -n '1p;$p' list"), "agent\nhost\n");
    }
}
