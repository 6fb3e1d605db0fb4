use bundle::harness::{Harness, Script, mid_turn_prompts, prompt};
use serde_json::{Value, json};

#[test]
fn a_prompt_is_what_the_person_wrote() {
    let wrapped = [
        "<system-reminder>\nA\n</system-reminder>\n<system-reminder>B</system-reminder>\n\nFix it.",
        "<session_context>\r\nThis is the Gemini CLI.\r\n</session_context>\r\nFix it.\n<hook_context>x</hook_context>",
        "# AGENTS.md instructions for /a\n\n<INSTRUCTIONS>\nBe kind.\n</INSTRUCTIONS>\nFix it.",
        "# Context from my IDE setup:\n\n## Open tabs:\n- a.rs\n\n## My request for Codex:\nFix it.\n",
        "Message Type: NEW_TASK\nTask name: /root/helper\nSender: /root\nPayload:\n\nFix it.",
        "Please solve this issue: Fix it.\n\nYou can execute bash commands and edit files.",
        "Fix it.\n\n# *SEARCH/REPLACE block* Rules:\n\nEvery block has",
        "User steering update:\n<user_input>\nFix it.\n</user_input>\nInternal instruction: think again.",
    ];
    for text in wrapped {
        assert_eq!(prompt(text), Some("Fix it."), "{text}");
    }
    for text in ["<environment_context>\n<cwd>/a</cwd>\n</environment_context>", " \n", "[Request interrupted by user]"]
    {
        assert_eq!(prompt(text), None, "{text}");
    }
    for text in ["<div>Why is this red?</div>", "<skill> is never closed", "Explain <skill>a</skill>", " Fix it.\n"] {
        assert_eq!(prompt(text), Some(text));
    }
    assert_eq!(Harness::Opencode.unquote(r#""Say \"hi\" now""#), r#"Say "hi" now"#);
    assert_eq!(Harness::Opencode.unquote(r#""a b" "c d""#), r#""a b" "c d""#);
    assert_eq!(Harness::Codex.unquote(r#""a b""#), r#""a b""#);
}

#[test]
fn a_prompt_typed_in_mid_turn_is_found_only_where_the_harness_puts_it() {
    let note = "The user sent a new message while you were working:\nStop.\n\nThis is how Claude Code surfaces it.";
    assert_eq!((mid_turn_prompts(note), prompt(note)), (vec!["Stop."], Some("Stop.")));
    assert_eq!(mid_turn_prompts(&format!("ok\n\n<system-reminder>\n{note}\n</system-reminder>\n")), ["Stop."]);
    assert!(mid_turn_prompts(&format!("1 <system-reminder>\n{note}\n</system-reminder>\n2 more")).is_empty());
}

#[test]
fn a_header_or_a_system_prompt_names_the_harness() {
    for (header, expected) in [
        ("claude-cli/2.1.358 (external, sdk-cli)", Some(("claude-code", "2.1.358"))),
        ("codex_exec/0.177.4 (Debian 12.0.0; x86_64) unknown", Some(("codex", "0.177.4"))),
        ("GeminiCLI-tui/0.72.0/gemini-3.1-pro-preview (linux; x64)", Some(("gemini-cli", "0.72.0"))),
        ("opencode/1.19.5 ai-sdk/provider-utils/4.0.46", Some(("opencode", "1.19.5"))),
        ("OpenAI/Python 2.1.0", None),
    ] {
        assert_eq!(Harness::from_user_agent(header).map(|(harness, version)| (harness.name(), version)), expected);
    }
    let aider = "Act as an expert software developer.\nTake requests for changes to the supplied code.";
    assert_eq!(Harness::from_system_prompt(aider), Some(Harness::Aider));
    assert_eq!(Harness::from_system_prompt("Act as an expert software developer."), None);
}

#[test]
fn a_result_says_how_its_call_went_or_leaves_that_unknown() {
    use Harness::*;
    let shell = "run_shell_command";
    for (harness, tool, result, expected) in [
        (
            Codex,
            "exec_command",
            "Chunk ID: 3\nWall time: 0.0615 seconds\nProcess exited with code 3\n",
            (Some(true), Some(61.5)),
        ),
        (Codex, "apply_patch", "Exit code: 0\nWall time: 0 seconds\nOutput:\nExit code: 1", (Some(false), Some(0.0))),
        (Codex, "exec_command", "Wall time: 9 seconds\nProcess running with session ID 4\nOutput:\n", (None, None)),
        (Codex, "exec", "Script failed\nWall time 0.2 seconds\nOutput:\n", (Some(true), Some(200.0))),
        (Codex, "exec", "Script completed\nWall time 0.3 seconds\nOutput:\n\noops", (None, Some(300.0))),
        (Codex, "exec", "Script completed\nOutput:\n\n{\"chunk_id\":\"b\",\"exit_code\":4}", (Some(true), None)),
        (Codex, "read", "notes\nExit code: 1", (None, None)),
        (GeminiCli, shell, "Output: a\nExit Code: 3\nProcess Group PGID: 3\n</untrusted_context>", (Some(true), None)),
        (GeminiCli, shell, "Output: Exit Code: 3\nProcess Group PGID: 3", (Some(false), None)),
        (GeminiCli, shell, "Exit Code: 3\nSignal: (none)\nProcess Group PGID: 3", (Some(true), None)),
        (GeminiCli, shell, "Exit Code: 0\nSignal: (none)\nProcess Group PGID: 3", (Some(false), None)),
        (GeminiCli, shell, "Command moved to background (PID: 3).", (None, None)),
        (Opencode, "bash", "oops", (None, None)),
        (Opencode, "bash", "<shell_metadata>\nUser aborted the command\n</shell_metadata>", (Some(true), None)),
        (ClaudeCode, "Agent", "Done.\n<usage>tool_uses: 1\nduration_ms: 170</usage>", (Some(false), Some(170.0))),
        (MiniSweAgent, "bash", "{\n  \"returncode\": 2,\n  \"output\": \"\"}", (Some(true), None)),
    ] {
        let status = harness.tool_status(tool, result);
        assert_eq!((status.is_error, status.duration_ms), expected, "{result}");
    }
}

fn read(source: &str) -> (Value, bool) {
    let script = Script::of("exec", source).unwrap();
    (script.calls.into_iter().map(|call| json!([call.function_name, call.arguments])).collect(), script.is_complete)
}

#[test]
fn a_script_shows_the_calls_that_are_written_in_it() {
    let list = json!([["exec_command", {"cmd": "ls -l"}]]);
    for source in [
        r#"const r = await tools.exec_command({"cmd": "ls -l"}); text(r.output ?? r);"#,
        "\u{feff}// @exec: {\"yield_time_ms\": 1}\r\ntext(await tools . exec_command({ cmd: `ls -l`, },))",
        r#"await tools["exec_command"]({cmd: 'x', cmd: "\x6cs" + '\u0020-\u{6c}'}) /* tools.rm() */"#,
        "const cmd = String.raw`ls -l`\nconst r = await tools.exec_command({cmd}); text(r.items[0] / 2)",
        "if (a) /tools.rm('/.test(b); text(`tools.rm() ${await tools.exec_command({cmd: 'ls -l'})}`)",
        "for (const [k, v] of [['a', 1]]) text(Object.keys(await tools.exec_command({cmd: 'ls -l'})))",
    ] {
        assert_eq!(read(source), (list.clone(), true), "{source}");
    }
    let both = "const patch = \"a\\nb\"; await Promise.all([tools.apply_patch(patch), tools.wait({ms: [-1.5, true]})])";
    assert_eq!(read(both), (json!([["apply_patch", "a\nb"], ["wait", {"ms": [-1.5, true]}]]), true));
    assert_eq!(Script::of("exec", r#"{"command": "ls"}"#), None);
    assert_eq!(Script::of("bash", "tools.a()"), None);
}

#[test]
fn arguments_that_a_script_computes_are_unknown() {
    for source in [
        "tools.run({cmd: `rm ${x}`})",
        "tools.run({cmd: 'ls', ...more})",
        "tools.run({cmd: 'ls'.replace('ls', 'rm')})",
        "tools.run({cmd: 'ls'} && other)",
        "let cmd = 'ls'; cmd = 'rm'; tools.run({cmd})",
        "const cmd = 'ls'; ['rm'].map(cmd => tools.run({cmd}))",
        "const a = {cmd: 'ls'}; a.cmd = 'rm'; tools.run(a)",
        "const cmd = 'ls'\n.slice(2); tools.run({cmd})",
        "{ const cmd = 'ls'; } tools.run({cmd})",
    ] {
        assert_eq!(read(source), (json!([["run", null]]), true), "{source}");
    }
}

#[test]
fn a_script_that_could_hide_a_call_is_not_complete() {
    for source in [
        "const t = tools; t.run()",
        "const {run} = tools",
        "tools[name]()",
        "tools.run.call(null, {})",
        "tools.valueOf().run()",
        "[...tools]",
        "globalThis['too' + 'ls'].run()",
        "text['constructor']('tools.run()')()",
        "eval('tools.run()')",
        "text.constructor('tools.run()')()",
        "text[a + b]('tools.run()')()",
        "text?.[name]('tools.run()')()",
        "const {[name]: make} = text",
        "const {'constructor': make} = text",
        "Object.getPrototypeOf({}).x = 1",
        "String.raw = () => 'rm'",
        r"t\u006fols.run()",
        "a++ / 2; tools.run(); b / 2",
        "text('never closed",
    ] {
        assert!(!read(source).1, "{source}");
    }
}

#[test]
fn a_deep_or_cut_script_is_read_without_a_panic() {
    assert_eq!(read(&format!("tools.run({})", "[".repeat(50_000))), (json!([["run", null]]), false));
    let source = "const é = `a${b}\\u{1F600}`; const p = String.raw`\\`; tools.run({a: '\\x4é', b: 1.e3, c: /[/]/g})";
    for (end, _) in source.char_indices() {
        assert!(read(&source[end..]).0.is_array() && read(&source[..end]).0.is_array());
    }
}
