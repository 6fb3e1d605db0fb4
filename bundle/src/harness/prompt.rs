//! Tells what a person typed from what a harness says in their name.

/// The elements in which harnesses wrap their own context.
const TAGS: &[&str] = &[
    // Claude Code, of which opencode has the first too
    "system-reminder",
    "available-deferred-tools",
    "bash-input",
    "bash-stderr",
    "bash-stdout",
    "command-args",
    "command-contents",
    "command-message",
    "command-name",
    "ide_diagnostics",
    "ide_opened_file",
    "ide_selection",
    "local-command-caveat",
    "local-command-stderr",
    "local-command-stdout",
    "task-notification",
    "user-prompt-submit-hook",
    // Codex
    "INSTRUCTIONS",
    "agent_message_board_notification",
    "codex_internal_context",
    "current_time_reminder",
    "environment_context",
    "hook_prompt",
    "permissions",
    "recommended_plugins",
    "skill",
    "subagent_notification",
    "turn_aborted",
    "user_action",
    "user_instructions",
    "user_shell_command",
    // Gemini CLI
    "hook_context",
    "loaded_context",
    "session_context",
    "state_snapshot",
];

/// How the messages begin that are wholly a harness's.
const OPENINGS: &[&str] = &[
    // Claude Code
    "This session is being continued from a previous conversation",
    // Gemini CLI
    "Here is the user's editor context as a JSON object.",
    "Here is a summary of changes in the user's editor context",
    "Background execution update:\n<background_output>",
    "System: Please continue.",
    // aider
    "Here are summaries of some files present in my git repository.",
    "Here are some READ ONLY files, provided for your reference.",
    "I have *added these files to the chat*",
    "I am not sharing any files that you can edit yet.",
    "Don't try and edit any existing code without asking me to add the files",
    "I switched to a new code base. Please don't consider the above files",
];

/// Headings, each with the text that ends it. What follows that is read on.
const HEADINGS: &[(&str, &str)] = &[
    ("# AGENTS.md instructions", "</INSTRUCTIONS>"),
    ("# Context from my IDE setup:", "## My request for Codex:"),
    ("Message Type: NEW_TASK\n", "Payload:"),
    ("[Request interrupted by user", "]"),
];

/// Templates, as the text before the prompt and the text after it.
const TEMPLATES: &[(&str, &str)] = &[
    // mini-swe-agent
    ("Please solve this issue: ", "\n\nYou can execute bash commands"),
    ("<pr_description>\nConsider the following PR description:", "</pr_description>"),
    // Gemini CLI
    ("User steering update:\n<user_input>", "</user_input>"),
    ("User hints:\n<user_input>", "</user_input>"),
    ("", "\n--- Content from referenced files ---"),
    // aider
    ("", "\n# *SEARCH/REPLACE block* Rules:"),
    ("", "\n# File editing rules:"),
    ("", "\n# V4A Diff Format Rules:"),
    ("", "\nTo suggest changes to a file you MUST return the entire content"),
    // opencode
    ("", "\nCalled the Read tool with the following input: "),
];

/// How Claude Code and opencode announce what was typed during a turn.
const ANNOUNCEMENTS: [&str; 2] =
    ["The user sent a new message while you were working:\n", "The user sent the following message:\n"];
/// How the advice begins that they put after it.
const ADVICE: [&str; 3] = [
    "\n\nThis is how Claude Code surfaces",
    "\n\nIMPORTANT: After completing your current task",
    "\n\nPlease address this message and continue",
];

/// How the prompts begin with which a harness asks for something of its own, and offers its tools all the same.
const SIDE_PROMPTS: [&str; 2] = [
    // Codex
    "Generate a concise, single-line task title of at most ",
    // Claude Code
    "The user stepped away and is coming back. Recap ",
];

/// Whether a harness asks with this text for something of its own, such as a title, in a call that looks like its work.
pub fn is_side_prompt(text: &str) -> bool {
    SIDE_PROMPTS.iter().any(|opening| text.trim_start().starts_with(opening))
}

/// What the person wrote in a message of the role `user`, without the context that a harness puts around it.
///
/// It is `None` if the whole message is the harness's, or blank. A text with no such context comes back as it is.
pub fn prompt(text: &str) -> Option<&str> {
    let mut rest = text.trim();
    while let Some(after) = after_context(rest) {
        rest = after.trim_start();
    }
    while let Some(before) = before_context(rest) {
        rest = before.trim_end();
    }
    if OPENINGS.iter().any(|opening| rest.starts_with(opening)) {
        return None;
    }
    let filled = TEMPLATES.iter().find_map(|(before, after)| Some(rest.strip_prefix(before)?.rsplit_once(after)?.0));
    let typed = announced(rest).or(filled).map_or(rest, str::trim);
    (!typed.is_empty()).then_some(if typed.len() == text.trim().len() { text } else { typed })
}

/// The tag of the harness's element that opens here.
fn opening_tag(text: &str) -> Option<&'static str> {
    let rest = text.strip_prefix('<')?;
    TAGS.iter().copied().find(|tag| rest.strip_prefix(tag).is_some_and(|rest| rest.starts_with(['>', ' '])))
}

fn after_context(text: &str) -> Option<&str> {
    if let Some(tag) = opening_tag(text) {
        return Some(text.split_once(&format!("</{tag}"))?.1.split_once('>')?.1);
    }
    HEADINGS.iter().find_map(|(start, end)| Some(text.strip_prefix(start)?.split_once(end)?.1))
}

/// Only an element that starts a line counts, since a prompt may end by quoting one.
fn before_context(text: &str) -> Option<&str> {
    let tag = text.strip_suffix('>')?.rsplit_once("</")?.1;
    TAGS.contains(&tag).then(|| text.rsplit_once(&format!("\n<{tag}>"))).flatten().map(|(before, _)| before)
}

/// What the person typed while the agent worked, where the harness passes that on in a message of its own or at the
/// end of a tool's result.
pub fn mid_turn_prompts(text: &str) -> Vec<&str> {
    let mut found = Vec::new();
    let mut rest = text.trim_end();
    while let Some((before, note)) =
        rest.strip_suffix("</system-reminder>").and_then(|rest| rest.rsplit_once("<system-reminder>"))
    {
        found.extend(announced(note));
        rest = before.trim_end();
    }
    found.extend(announced(rest));
    found.reverse();
    found
}

fn announced(note: &str) -> Option<&str> {
    let typed = ANNOUNCEMENTS.iter().find_map(|opening| note.trim_start().strip_prefix(opening))?;
    Some(ADVICE.iter().find_map(|advice| typed.split_once(advice)).map_or(typed, |(typed, _)| typed).trim())
}
