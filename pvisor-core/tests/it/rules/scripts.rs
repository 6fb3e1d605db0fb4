//! Rules on the tools that a script of Codex's `exec` calls.

use pvisor_core::{
    governance::{Action, ActionKind::Tool},
    policy::{ActionRule, Policy, Rulebook, Verdict::*},
};

use super::{policy, verdict};

const LIST: &str = "text(await tools.exec_command({cmd: 'ls'}))";
const PUSH: &str = "await tools.exec_command({cmd: 'ls'}); await tools.exec_command({cmd: 'git push'})";
const PATCH: &str = "await tools.apply_patch('*** Begin Patch\\n*** Update File: ci/a.yml\\n+x\\n*** End Patch')";
const COMPUTED: &str = "await tools.exec_command({cmd: ['git', 'push'].join(' ')})";
const HIDDEN: &str = "const run = tools['exec' + '_command']; await run({cmd: 'git push'})";

fn verdicts(policy: &Policy) -> [pvisor_core::policy::Verdict; 5] {
    [LIST, PUSH, PATCH, COMPUTED, HIDDEN].map(|script| verdict(policy, &Action::tool_text("exec", script)))
}

#[test]
fn a_rule_applies_to_each_call_in_a_script_and_to_whatever_cannot_be_read() {
    for name in ["exec_command", "*", "exec"] {
        let never = policy([ActionRule::never(Tool, name).argument("cmd", ["git push*"])]);
        assert_eq!(verdicts(&never), [Allow, Never, Allow, Never, Never], "{name}");
        for script in [COMPUTED, HIDDEN] {
            let ruling = Rulebook::new(&never).unwrap().decide(&Action::tool_text("exec", script));
            assert!(ruling.rule.contains("literal arguments"), "{}", ruling.rule);
        }
    }
    assert_eq!(verdicts(&policy([ActionRule::ask(Tool, "apply_patch")])), [Allow, Allow, Ask, Allow, Ask]);
    assert_eq!(verdicts(&policy([ActionRule::never(Tool, "exec")])), [Never; 5]);
}

#[test]
fn an_allow_list_names_the_tools_that_a_script_may_call() {
    let listing = ActionRule::allow(Tool, "exec_command").argument("cmd", ["ls*"]);
    assert_eq!(verdicts(&policy([listing.clone()])), [Allow, Never, Never, Never, Never]);
    assert_eq!(verdicts(&policy([listing, ActionRule::allow(Tool, "exec")])), [Allow, Never, Never, Never, Never]);
    assert_eq!(verdicts(&policy([ActionRule::allow(Tool, "*")])), [Allow; 5]);
}

#[test]
fn a_condition_on_a_patch_sees_its_text_and_its_files() {
    let direct = |file: &str| Action::tool_text("apply_patch", &format!("*** Begin Patch\n*** Add File: {file}\n+x\n"));
    for rule in [
        ActionRule::never(Tool, "apply_patch").argument("path", ["ci/*"]),
        ActionRule::never(Tool, "apply_patch").argument("input", ["*File: ci/*"]),
    ] {
        let policy = policy([rule]);
        assert_eq!(verdicts(&policy)[..3], [Allow, Allow, Never]);
        assert_eq!(["ci/b", "src/b"].map(|file| verdict(&policy, &direct(file))), [Never, Allow]);
    }
    let policy = policy([ActionRule::allow(Tool, "apply_patch").argument("path", ["src/*"])]);
    let files = ["src/a", "src/../ci/a", "src/a\n  *** Move to: ci/a"];
    assert_eq!(files.map(|file| verdict(&policy, &direct(file))), [Allow, Never, Never]);
}

#[test]
fn a_tool_in_a_namespace_is_restricted_by_either_name() {
    let script = Action::tool_text("exec", "await tools.mcp__bank__pay({amount: 5})");
    for name in ["pay", "mcp__bank__*"] {
        assert_eq!(verdict(&policy([ActionRule::never(Tool, name)]), &script), Never);
    }
}
