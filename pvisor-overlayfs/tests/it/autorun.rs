//! What the host's own tools would run unasked is flagged, and held back.

use pvisor_core::Run;
use pvisor_overlayfs::{Backend, Flag, Selection, Stage};

use crate::site::Site;

fn write(files: &str) -> String {
    format!("for f in {files}; do mkdir -p $(dirname $f); echo true >> $f; done")
}

/// Each flagged path, which a plain apply has then left as it was.
fn held(site: &Site, stage: &Stage) -> Vec<(String, Flag)> {
    let (before, changes) = (site.tree(), stage.review().unwrap().changes);
    let flagged: Vec<_> = changes.into_iter().filter_map(|change| Some((change.path, change.flag?))).collect();
    let applied = stage.apply(Selection::all()).unwrap();
    assert_eq!(applied.held.into_iter().map(|held| (held.path, held.flag)).collect::<Vec<_>>(), flagged);
    let after = site.tree();
    flagged.iter().for_each(|(path, _)| assert_eq!(before.get(path), after.get(path), "{path:?}"));
    flagged.into_iter().map(|(path, flag)| (path.display().to_string(), flag)).collect()
}

fn all(flag: Flag, paths: &str) -> Vec<(String, Flag)> {
    paths.split_whitespace().map(|path| (path.to_owned(), flag)).collect()
}

on_both_backends! {
    fn the_settings_of_agents_editors_and_shells_are_held_even_if_ignored(site) {
        site.host("git init -q; printf '.vscode/\\n.claude/\\n.env*\\n' > .gitignore");
        let flagged = ".Cursor/mcp.json .claude/settings.local.json .claude/worktrees/w/.mcp.json .codex/config.toml .envrc \
                       .gemini/settings.json .github/hooks/h.json .mcp.json .opencode/plugin/x.js .vscode/tasks.json \
                       a.code-workspace app/.envrc app/.lefthook-local.jsonc app/mise.dev.toml app/opencode.json";
        let plain = ".claude/worktrees/w/main.rs .github/CODEOWNERS CLAUDE.md app/my.envrc src/claude/settings.json";
        let stage = site.stage(write(&format!("{flagged} {plain}")));
        assert_eq!(held(&site, &stage), all(Flag::Autorun, flagged));
        site.host(format!("cat {plain}"));
        stage.apply(Selection::paths([".envrc"])).unwrap();
        assert_eq!(site.read(".envrc"), "true\n");
    }

    fn the_folder_of_hooks_is_held_wherever_the_settings_put_it(site) {
        site.host("git init -q; git config includeIf.onbranch:other.path ../team.conf; git config -f team.conf include.path more.conf
                   git config -f more.conf core.hooksPath tools/absent
                   git init -q nested; git -C nested config core.hooksPath h/_; mkdir -p nested/h/_; echo '*' > nested/h/_/.gitignore");
        let stage = site.stage(write("more.conf nested/h/_/pre-commit nested/h/other tools/absent/pre-push tools/lint"));
        let expected = [all(Flag::GitConfig, "more.conf"), all(Flag::GitHook, "nested/h/_/pre-commit tools/absent/pre-push")];
        assert_eq!(held(&site, &stage), expected.concat());
        let stage = site.stage("rm -r tools; mkdir mine; ln -s mine tools");
        assert_eq!(held(&site, &stage), all(Flag::GitHook, "tools"));
    }

    fn the_settings_of_a_bare_repository_under_any_name_are_held(site) {
        let stage = site.stage("git init -q --bare --template= docs; echo x > config");
        assert_eq!(held(&site, &stage), all(Flag::GitConfig, "docs/config"));
    }

    fn scripts_that_gits_settings_and_hooks_run_are_held(site) {
        site.host(r#"git init -q; mkdir -p .git/hooks .husky s
            git config filter.x.clean 'sh s/clean.sh %f'; git config diff.x.textconv 'python3 -u s/conv.py'
            git config merge.x.driver './s/merge %O %A %B'; git config core.fsmonitor 'perl watch.pl'
            git config credential.helper '!f() { . s/login; }; f'; git config blame.ignoreRevsFile s/revs
            printf '#!/bin/sh\n# do not run s/comment\nexec "$(git rev-parse --show-toplevel)/s/push" "$@" > s/log\n' > .git/hooks/pre-push
            echo 'CI=1 bash -eo pipefail s/lint.sh src/a.py && npx eslint src/b.js; shellcheck s/linted.sh
                  uv run pytest tests/t.py; python -m pytest tests/t.py; node --test tests/t.js' > .husky/pre-commit
            echo 'HERE=$(dirname "$0"); . "$HERE/lib.sh"; sh s/lint.sh; X=s/x.rb; if ruby $X; then cd web && ./gen; fi' > s/lint.sh"#);
        let run = "s/clean.sh s/conv.py s/lib.sh s/lint.sh s/login s/merge s/push s/x.rb watch.pl web/gen";
        let stage = site.stage(write(&format!("{run} s/comment s/linted.sh s/log s/revs src/a.py src/b.js tests/t.js tests/t.py")));
        assert_eq!(held(&site, &stage), all(Flag::Autorun, run));
    }

    fn scripts_that_the_settings_of_tools_run_are_held(site) {
        site.host(r#"mkdir .vscode .codex .claude
            echo '{"tasks":[{"command":"${workspaceFolder}/s/open.sh","dependsOn":["b"],"runOptions":{"runOn":"folderOpen"}},
                {"label":"b","command":"node","args":["first.js","src/a.js"],"options":{"cwd":"${workspaceFolder}/s"}},
                {"label":"by hand","command":"s/asked.sh"},]}' > .vscode/tasks.json
            printf '[mcp_servers.x]\ncommand="python3"\nargs=["s/mcp.py"]\n[mcp_servers.y]\ncommand="python"\nargs=["-m","s.srv"]' > .codex/config.toml
            printf 'repos:\n- repo: local\n  hooks:\n  - {id: x, entry: pc.sh, language: script}\n  - entry: >\n      bash -c "s/pc.sh x"\n  - {entry: mypy, args: [src/a.py]}' > .pre-commit-config.yaml
            echo '{"hooks":{"Stop":[{"hooks":[{"command":"ruff check src/a.py; uv run --with x s/stop.py"}]}]}}' > .claude/settings.json
            printf 'source s/env.sh\r\nwatch_file src/a.py\r\neval "$(s/vars)"' > .envrc"#);
        let run = "pc.sh s/env.sh s/first.js s/mcp.py s/open.sh s/pc.sh s/srv.py s/stop.py s/vars";
        let stage = site.stage(write(&format!("{run} s/asked.sh src/a.js src/a.py")));
        assert_eq!(held(&site, &stage), all(Flag::Autorun, run));
    }

    fn what_a_link_or_a_hook_setting_leads_to_is_held(site) {
        site.host(r#"git init -q; mkdir -p .git/hooks shared/claude; ln -s ../../scripts/check .git/hooks/pre-commit
                     ln -s shared/claude .claude; ln -s shared/rc .envrc
                     echo '// A stray " in a comment
                     {"hooks":{"Stop":[{"hooks":[{"command":"sh \"$CLAUDE_PROJECT_DIR\"/scripts/stop.sh src"},]}]}}' > .claude/settings.json"#);
        let stage = site.stage(write("scripts/check scripts/other scripts/stop.sh shared/claude/settings.json shared/rc src/a"));
        let expected = [all(Flag::GitHook, "scripts/check"), all(Flag::Autorun, "scripts/stop.sh shared/claude/settings.json shared/rc")];
        assert_eq!(held(&site, &stage), expected.concat());
    }
}

#[test]
fn the_folder_of_hooks_in_the_users_own_settings_is_held() {
    let site = Site::new(Backend::Copy);
    site.host("git init -q; git config -f ../global core.hooksPath my-hooks");
    let env = [("HOME", site.top.join("home")), ("GIT_CONFIG_GLOBAL", site.top.join("global"))];
    let live = site.start_run(Run::builder(site.next_bundle()).toolchains_of(env).filesystem(site.driver()));
    live.sh(write("my-hooks/pre-commit other"));
    assert_eq!(held(&site, &live.stage()), all(Flag::GitHook, "my-hooks/pre-commit"));
}
