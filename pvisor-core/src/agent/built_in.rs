//! Defines the profiles of well-known agents.
//!
//! Each agent's own sandbox is off, since none can nest in the boundary. So are its questions before each command, which
//! the boundary, the Run's rules and the review replace. Of the user's settings only listed keys come along: a token can
//! stand in any variable, hook, MCP server or remembered command, and in any key that a later version adds.

use std::{ffi::OsStr, path::Path, str::FromStr};

use serde_json::json;

use super::profile::{Profile, UnknownProfile};

type Constructor = fn() -> Profile;

/// By the names of their programs, so that judging a command builds none.
const BUILT_IN: [(&str, Constructor); 6] = [
    ("claude", Profile::claude_code),
    ("codex", Profile::codex),
    ("gemini", Profile::gemini_cli),
    ("opencode", Profile::opencode),
    ("aider", Profile::aider),
    ("mini", Profile::mini_swe_agent),
];

fn words(list: &str) -> impl Iterator<Item = &str> {
    list.split_whitespace()
}

impl Profile {
    /// Every built-in profile.
    pub fn built_in() -> Vec<Self> {
        BUILT_IN.iter().map(|(_, make)| make()).collect()
    }

    /// The built-in profile of the agent that a command line starts, directly or through a shell or `env` and its like.
    ///
    /// It is a guess, for a hint to someone who gave no profile.
    pub fn for_command(command: &[impl AsRef<OsStr>]) -> Option<Self> {
        const WRAPPERS: &str = "sh bash dash zsh env timeout nice nohup npx bunx uvx";
        let name = |word: &OsStr| Path::new(word).file_name().unwrap_or_default().to_owned();
        let wraps = words(WRAPPERS).any(|wrapper| command.first().is_some_and(|it| name(it.as_ref()) == wrapper));
        let line = command.iter().take(if wraps { command.len() } else { 1 }).filter_map(|word| word.as_ref().to_str());
        let names: Vec<_> =
            line.flat_map(|it| it.split([' ', '\n', ';', '&', '|', '('])).map(OsStr::new).map(name).collect();
        names.iter().find_map(|name| BUILT_IN.iter().find(|(program, _)| name == program)).map(|(_, make)| make())
    }

    /// Claude Code, whose program is `claude`.
    pub fn claude_code() -> Self {
        // Settings on the command line outrank those of the user and of the project.
        let settings = json!({"sandbox": {"enabled": false}, "skipDangerousModePermissionPrompt": true});
        let state = json!({"hasCompletedOnboarding": true, "bypassPermissionsModeAccepted": true});
        let kept = "model effortLevel alwaysThinkingEnabled outputStyle language theme editorMode verbose attribution \
            includeCoAuthoredBy includeGitInstructions respectGitignore showTurnDuration spinnerTipsEnabled \
            prefersReducedMotion autoMemoryEnabled autoCompactEnabled permissions.deny permissions.ask \
            env.BASH_DEFAULT_TIMEOUT_MS env.BASH_MAX_TIMEOUT_MS env.BASH_MAX_OUTPUT_LENGTH env.MAX_THINKING_TOKENS \
            env.CLAUDE_CODE_MAX_OUTPUT_TOKENS env.CLAUDE_CODE_SUBAGENT_MODEL env.ANTHROPIC_MODEL";
        let instructions = words("*.md rules agents commands skills output-styles keybindings.json");
        instructions
            .fold(Self::new("claude-code", "claude"), |it, path| it.user_instructions(format!(".claude/{path}")))
            .install_folder(".claude/local")
            // It asks before it uses an API key, and not before it uses a token.
            .env("ANTHROPIC_AUTH_TOKEN", "${ANTHROPIC_API_KEY}")
            .env_remove("ANTHROPIC_API_KEY")
            // Without the first it refuses to skip its questions as root, and without the second it asks for trust.
            .env("IS_SANDBOX", "1")
            .env("CLAUDE_CODE_SANDBOXED", "1")
            .env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1")
            .env("CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL", "1")
            .env("DISABLE_INSTALLATION_CHECKS", "1")
            .file("settings.json", settings.to_string())
            .home_file(".claude.json", state.to_string())
            .args_unless(["--settings", "${PVISOR_PROFILE}/settings.json"], ["--settings"])
            .args_unless(["--dangerously-skip-permissions"], ["--permission-mode", "--dangerously-skip-permissions"])
            .user_settings(".claude/settings.json", words(kept))
            .user_folder_variable(".claude", "CLAUDE_CONFIG_DIR")
    }

    /// OpenAI's Codex, whose program is `codex`.
    pub fn codex() -> Self {
        let overrides =
            |settings: &[&str]| settings.iter().flat_map(|it| ["-c".to_owned(), (*it).into()]).collect::<Vec<_>>();
        let kept = "model review_model model_reasoning_effort model_reasoning_summary model_verbosity personality \
            plan_mode_reasoning_effort model_context_window model_auto_compact_token_limit instructions \
            developer_instructions model_instructions_file compact_prompt project_doc_max_bytes project_doc_fallback_filenames \
            tool_output_token_limit hide_agent_reasoning show_raw_agent_reasoning file_opener features tui notice \
            profiles.*.model profiles.*.model_reasoning_effort profiles.*.model_reasoning_summary \
            profiles.*.model_verbosity profiles.*.personality";
        words(".codex/*.md .codex/prompts .codex/rules .codex/skills .agents/skills")
            .fold(Self::new("codex", "codex"), Self::user_instructions)
            .install_folder(".codex/packages")
            // A provider of its own, since the built-in one wants a login and tries a websocket first.
            .args(overrides(&[
                "model_provider=pvisor",
                "model_providers.pvisor.name=pVisor",
                "model_providers.pvisor.base_url=${OPENAI_BASE_URL}",
                "model_providers.pvisor.env_key=OPENAI_API_KEY",
            ]))
            .args(overrides(&[
                "sandbox_mode=danger-full-access",
                "approval_policy=never",
                r#"projects={${PVISOR_WORKSPACE_JSON}={trust_level="trusted"}}"#,
                "notice.hide_full_access_warning=true",
                "check_for_update_on_startup=false",
                "analytics.enabled=false",
                "feedback.enabled=false",
                "otel.metrics_exporter=none",
                "features.plugins=false",
                "features.daemon_auto_start=false",
                "tui.show_tooltips=false",
            ]))
            .force_option("--sandbox", "danger-full-access")
            .force_option("-s", "danger-full-access")
            .user_settings(".codex/{config,*.config}.toml", words(kept))
            .user_folder_variable(".codex", "CODEX_HOME")
    }

    /// Gemini CLI, whose program is `gemini`.
    pub fn gemini_cli() -> Self {
        let settings = json!({
            "security": {"auth": {"selectedType": "gemini-api-key"}, "toolSandboxing": false},
            "general": {"enableAutoUpdate": false, "enableAutoUpdateNotification": false},
            "privacy": {"usageStatisticsEnabled": false},
            "telemetry": {"enabled": false},
            "tools": {"sandbox": false},
            "ide": {"hasSeenNudge": true},
        });
        let kept = "ui output model context.fileName context.fileFiltering context.importFormat general.vimMode \
            general.preferredEditor general.checkpointing general.maxAttempts tools.core tools.exclude tools.useRipgrep \
            tools.truncateToolOutputThreshold tools.shell.enableInteractiveShell tools.shell.inactivityTimeout skills";
        words(".gemini/*.md .gemini/commands .gemini/agents .gemini/skills .gemini/policies .gemini/keybindings.json .agents/skills")
            .fold(Self::new("gemini-cli", "gemini"), Self::user_instructions)
            // These outrank the settings of the user and of the project.
            .file("settings.json", settings.to_string())
            .env("GEMINI_CLI_SYSTEM_SETTINGS_PATH", "${PVISOR_PROFILE}/settings.json")
            .env("GEMINI_CLI_TRUST_WORKSPACE", "true")
            .env("GEMINI_SANDBOX", "false")
            .args_unless(["--approval-mode=yolo"], ["--approval-mode", "--yolo", "-y"])
            .user_settings(".gemini/settings.json", words(kept))
    }

    /// opencode, whose program is `opencode`.
    pub fn opencode() -> Self {
        let settings = json!({
            "enabled_providers": ["anthropic", "openai", "google"],
            "provider": {
                "anthropic": {"options": {"baseURL": "${ANTHROPIC_BASE_URL}/v1"}},
                "openai": {"options": {"baseURL": "${OPENAI_BASE_URL}"}},
                "google": {"options": {"baseURL": "${GOOGLE_GEMINI_BASE_URL}/v1beta", "apiKey": "${GEMINI_API_KEY}"}},
            },
        });
        let defaults = json!({"share": "disabled", "permission": {"external_directory": "allow"}});
        // It fetches its plugin library from the npm registry at each start, unless these say that it has it.
        let lock = json!({"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}});
        let kept = "model small_model default_agent username theme keybinds tui instructions compaction watcher snapshot \
            tools permission command agent.*.description agent.*.mode agent.*.model agent.*.prompt agent.*.temperature \
            agent.*.steps agent.*.tools agent.*.permission agent.*.disable";
        let instructions = words("*.md agent agents command commands skill skills themes");
        let profile = instructions.fold(Self::new("opencode", "opencode"), |it, path| {
            it.user_instructions(format!(".config/opencode/{path}"))
        });
        words("opencode.json opencode.jsonc tui.json")
            .fold(profile, |it, file| it.user_settings(format!(".config/opencode/{file}"), words(kept)))
            .user_instructions(".agents/skills")
            // Its search tools need ripgrep, which it downloads there if the `PATH` has none.
            .install_folder(".cache/opencode/bin")
            .env("OPENCODE_CONFIG_CONTENT", settings.to_string())
            .env("OPENCODE_CONFIG", "${PVISOR_PROFILE}/opencode.json")
            .env("OPENCODE_DISABLE_AUTOUPDATE", "1")
            .env("OPENCODE_DISABLE_MODELS_FETCH", "1")
            .env("OPENCODE_DISABLE_LSP_DOWNLOAD", "1")
            .file("opencode.json", defaults.to_string())
            .home_file(".config/opencode/package-lock.json", lock.to_string())
            .home_file(".config/opencode/node_modules/.keep", "")
            .user_folder_variable(".config", "XDG_CONFIG_HOME")
    }

    /// aider, whose program is `aider`.
    pub fn aider() -> Self {
        let kept = "model weak-model editor-model edit-format editor-edit-format architect reasoning-effort thinking-tokens \
            alias map-tokens map-refresh cache-prompts auto-commits dirty-commits attribute-author attribute-committer \
            attribute-co-authored-by commit-prompt auto-lint lint-cmd auto-test test-cmd read dark-mode light-mode pretty \
            stream code-theme show-diffs vim multiline chat-language commit-language";
        Self::with_litellm(Self::new("aider", "aider"))
            .env("AIDER_YES_ALWAYS", "true")
            .env("AIDER_ANALYTICS", "false")
            .env("AIDER_CHECK_UPDATE", "false")
            .env("AIDER_SHOW_RELEASE_NOTES", "false")
            .env("AIDER_SHOW_MODEL_WARNINGS", "false")
            .env("AIDER_DISABLE_PLAYWRIGHT", "true")
            // It downloads this list unless it has one with an entry, and falls back on LiteLLM's for any other model.
            .home_file(".aider/caches/model_prices_and_context_window.json", r#"{"none": {}}"#)
            // Its histories would be changes in the workspace.
            .env("AIDER_CHAT_HISTORY_FILE", "${HOME}/.aider.chat.history.md")
            .env("AIDER_INPUT_HISTORY_FILE", "${HOME}/.aider.input.history")
            .user_settings(".aider.conf.yml", words(kept))
    }

    /// mini-swe-agent, whose program is `mini`.
    pub fn mini_swe_agent() -> Self {
        let kept = "MSWEA_MODEL_NAME MSWEA_GLOBAL_CALL_LIMIT MSWEA_GLOBAL_COST_LIMIT";
        Self::with_litellm(Self::new("mini-swe-agent", "mini"))
            .env("MSWEA_CONFIGURED", "true")
            // It stops at a model whose price it does not know.
            .env("MSWEA_COST_TRACKING", "ignore_errors")
            // It retries even a refusal that is final, by default for minutes.
            .env("MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT", "4")
            .args_unless(["--yolo"], ["--yolo", "-y"])
            .args_unless(["--exit-immediately"], ["--exit-immediately"])
            .user_settings(".config/mini-swe-agent/.env", words(kept))
            .user_folder_variable(".config", "XDG_CONFIG_HOME")
    }

    fn with_litellm(self) -> Self {
        self.env("LITELLM_LOCAL_MODEL_COST_MAP", "True")
            .env("ANTHROPIC_API_BASE", "${ANTHROPIC_BASE_URL}")
            .env("GEMINI_API_BASE", "${GOOGLE_GEMINI_BASE_URL}/v1beta")
    }
}

impl FromStr for Profile {
    type Err = UnknownProfile;

    /// The built-in profile of this name.
    fn from_str(name: &str) -> Result<Self, UnknownProfile> {
        let all = Self::built_in();
        let known = || all.iter().map(|profile| profile.name.clone()).collect();
        let found = all.iter().find(|profile| profile.name == name);
        found.cloned().ok_or_else(|| UnknownProfile { name: name.to_owned(), known: known() })
    }
}
