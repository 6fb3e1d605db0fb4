//! Knows the parts of tool results that differ between two runs of the same work, such as wall times and random ids.
//!
//! Each pattern is tied to the words that one program prints around the value, and to their place in the result where
//! that is fixed. A bare number or id is never passed over, since it may be the very thing that the tool was asked for.

use std::{
    borrow::Cow,
    collections::{HashMap, VecDeque},
    ops::Range,
    sync::LazyLock,
};

use bundle::transcript::{Message, Part};
use regex::{Captures, Regex};

/// Each group is a value that says nothing of what the tool did.
const NOISE: &[&str] = &[
    // Codex. A count of five digits is of a truncated output, whose middle it alone stands for.
    r"\AChunk ID: ([0-9a-f]+)\n",
    r"\A(?:Chunk ID: .*\n|Exit code: .*\n|Script .*\n)?Wall time:? ([\d.]+) seconds\n",
    r"\AChunk ID: .*\nWall time: .*\nProcess .*\nOriginal token count: (\d{1,4})\n",
    r#""chunk_id": ?"([0-9a-f]+)",\s*"wall_time_seconds": ?([\d.e-]+)"#,
    r#""wall_time_seconds":[^{}]{0,80}"original_token_count": ?(\d{1,4}),"#,
    r#""metadata":\{"exit_code":-?\d+,"duration_seconds":([\d.]+)\}\}\z"#,
    // Claude Code's subagents, whose tokens count their prompts with the date and paths in them.
    r"<usage>\w+_tokens: (\d+)\ntool_uses: \d+\nduration_ms: (\d+)</usage>",
    r"<usage><\w+_tokens>(\d+)</\w+><tool_uses>\d+</tool_uses><duration_ms>(\d+)</duration_ms></usage>",
    // pytest, unittest, Cargo, Go, Jest, Vitest, Mocha, Node, npm, RSpec, Maven and Gradle, and the shell's `time`.
    r"(?m)^(=+ )?(?:\d+ [a-z]+(?:, \d+ [a-z]+)*|no tests ran) in ([\d.]+s(?: \([\d:]+\))?(?: =+)?)$",
    r"(?m)\bRan \d+ tests? in ([\d.]+)s$",
    r"(?m)(?:Finished .*target\(s\)|filtered out; finished) in ((?:\d+m )?[\d.]+s)$",
    r"(?m)(?:\b(?:ok|FAIL) *\t\S+\t|--- (?:PASS|FAIL|SKIP): \S+ \()([\d.]+)s\b",
    r"(?m)^ *(?:Time: +|Duration +|Start at +|[#ℹ] duration_ms |duration_ms: )([\d.:]+ ?(?:m?s\b.*)?)$",
    r"(?m)^ *(?:[✓✔✕✖] .*?|\d+ passing)((?: \([\d.]+ ?m?s\))?)$",
    r"(?m)\b(?:(?:added|removed|changed|audited) \d+ packages?|up to date) in (\d+m?s)$",
    r"(?m)^Finished in ([\d.]+) seconds \(files took ([\d.]+) seconds",
    r"(?m)(?:^\[INFO\] (?:Total time|Finished at): +|^BUILD (?:SUCCESSFUL|FAILED) in )(\d.*)$",
    r"(?m)\b(?:real|user|sys)\t(\d+m[\d.,]+)s$",
    // `ls -l` shows when the Run wrote a file.
    r"(?m)\b[dl]?[rwxsStT-]{2,9}[.+@]? +\d+ \S+ +\S+ +\d+ ([A-Z][a-z]{2} +\d+ \d\d:\d\d) ",
];

/// Each group is a name that a later reply may quote.
const IDS: &[&str] = &[
    // Codex.
    r"\A(?:Chunk ID: .*\n)?Wall time: .*\nProcess running with session ID (\d+)\n",
    r"\AScript running with cell ID (\d+)\n",
    r#""wall_time_seconds": ?[\d.e-]+,\s*"session_id": ?(\d+)"#,
    r#"\A\{"(?:agent_id":"([0-9a-f-]{36})|task_name":"[^"]*)"(?:,"nickname":"([^"]+)")?\}\z"#,
    // Claude Code.
    r"(?m)^agentId: ([0-9a-f]+) \(",
    r"\ACommand [^\n]*background[^\n]* ID: (\w+)",
    r"/([0-9a-f-]{36})/(?:tasks/(\w+)\.output|tool-results/(\w+)\.\w+)",
    // Gemini CLI.
    r"(?m)^Process Group PGID: (\d+)(?:\n</\w+>)?\z",
    r"(?m)^Background PIDs: (\d+)(?:, (\d+))?(?:, (\d+))?(?:, (\d+))?\nProcess Group PGID",
    r"/tool-outputs/(session-[0-9a-f-]{36})/(\w+)\.txt",
    // opencode.
    r#"\A(?:<task id="|task_id: )(ses_\w+)"#,
    r"/opencode/tool-output/(tool_\w+)",
    // Processes, what `mktemp` and Python's `tempfile` make, and a new commit, whose hash holds its time.
    r"(?i)\bpid[:= ] ?(\d+)\b",
    r"/tmp/(?:tmp\.([A-Za-z0-9]{10})|(tmp[a-z0-9_]{8}))\b",
    r"(?m)^\[\S+ (?:\(root-commit\) )?([0-9a-f]{7,40})\] ",
];

/// How git shows a commit, in full and on one line. These count only once the replay has made a commit itself.
const COMMITS: [&str; 2] =
    [r"(?m)(?:\bcommit |^)([0-9a-f]{40}|[0-9a-f]{64})(?:$| \()", r"(?m)^[*| ]*([0-9a-f]{7,12})(?: |$)"];
const COMMIT_DATES: &str = r"(?m)^[| ]*(?:Author|Commit)?Date: +(.*\d\d:\d\d:\d\d.*)$";

/// The days and times that a harness may put into a prompt.
const DATES: &[&str] = &[
    r"\b((?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day)\b",
    r"\b(\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d[\d:.+Z-]*)?|\d\d:\d\d:\d\d)",
    r"\b((?:\d\d? MONTH|MONTH \d\d?)(?:,? \d{4})?)\b",
];
const MONTH: &str = "(?:January|February|March|April|May|June|July|August|September|October|November|December)";

/// What the `User-Agent` of each agent begins with that reads a command's errors from a pipe of their own.
const TWO_PIPES: [&str; 2] = ["codex", "opencode"];

fn compile(patterns: &[&str]) -> Vec<Regex> {
    patterns.iter().filter_map(|pattern| Regex::new(pattern).ok()).collect()
}

static NOISE_PATTERNS: LazyLock<Vec<Regex>> = LazyLock::new(|| compile(NOISE));
static ID_PATTERNS: LazyLock<Vec<Regex>> = LazyLock::new(|| compile(IDS));
static LONE_NUMBER: LazyLock<Vec<Regex>> = LazyLock::new(|| compile(&[r"(?m)^(\d+)$"]));
static COMMIT_PATTERNS: LazyLock<Vec<Regex>> = LazyLock::new(|| compile(&COMMITS));
static COMMIT_DATE_PATTERNS: LazyLock<Vec<Regex>> = LazyLock::new(|| compile(&[COMMIT_DATES]));
static DATE_PATTERNS: LazyLock<Vec<Regex>> =
    LazyLock::new(|| DATES.iter().filter_map(|pattern| Regex::new(&pattern.replace("MONTH", MONTH)).ok()).collect());
/// Commands that make a commit, that show one, and that show it on one line.
static GIT_COMMANDS: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    compile(&[
        r"git\b[^;&|]*\b(?:commit|merge|rebase|cherry-pick|revert|am)\b",
        r"git\b[^;&|]*\b(?:log|show|rev-parse|rev-list|reflog|commit)\b",
        r"git\b[^;&|]*(?:oneline|%h|reflog|--short HEAD)",
    ])
});
static SIGNS_OF_ERRORS: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    compile(&[
        r"(?i)error|warning|fail|fatal|traceback|no such file|not found|exited with code [1-9]|compiling|ran \d+ test",
    ])
});
/// An escape in JSON, a number where an id stands, or a word.
static QUOTATION: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let before_number =
        r#"(?:session_?id|session ID|cell_id|pid|PID|kill(?: -\w+)?(?: --)?|ps -p|wait|/proc/)[\\"':= -]{0,6}"#;
    Regex::new(&format!(r"\\[nrt]|{before_number}(?<number>\d+)\b|(?<word>[A-Za-z0-9_][A-Za-z0-9_-]*)")).ok()
});

/// A result with the command's output on lines of its own. Some agents wrap it in JSON, and Gemini CLI labels it.
fn unwrapped(text: &str) -> Cow<'_, str> {
    match text {
        _ if text.starts_with("{\"") => text.replace("\\n", "\n").replace("\\t", "\t").into(),
        _ if text.contains("\nProcess Group PGID: ") => text.replacen("Output: ", "Output:\n", 1).into(),
        _ => text.into(),
    }
}

/// Where the groups of `patterns` are, pattern by pattern.
fn groups(patterns: &[Regex], text: &str) -> Vec<Vec<Range<usize>>> {
    let spans = |found: Captures<'_>| found.iter().skip(1).flatten().map(|group| group.range()).collect::<Vec<_>>();
    patterns.iter().map(|pattern| pattern.captures_iter(text).flat_map(spans).collect()).collect()
}

/// Whether both texts interleave the same two sequences of lines.
fn is_reshuffle(recorded: &str, fresh: &str) -> bool {
    let mut places = HashMap::<_, VecDeque<_>>::new();
    recorded.lines().zip(1usize..).for_each(|(line, at)| places.entry(line).or_default().push_back(at));
    // The last place of each sequence. A line joins the later one if it can, which leaves the most room.
    let mut ends = [0, 0];
    let fits = |line| {
        let at = places.get_mut(line)?.pop_front()?;
        *ends.iter_mut().find(|end| **end < at)? = at;
        Some(())
    };
    recorded.len() == fresh.len() && fresh.lines().map(fits).all(|fit| fit.is_some())
}

/// How the results of one reply are read.
#[derive(Clone, Copy, Default)]
pub(super) struct Reading {
    /// How often its commands print the number of a process and nothing else.
    echoed_pids: usize,
    /// The agent reads a command's output and its errors from two pipes, and joins them as they happen to come.
    has_two_pipes: bool,
    /// Its commands write to the second on purpose.
    writes_errors: bool,
    /// This reply or an earlier one has made a commit, whose hash and date are those of its Run.
    pub(super) has_committed: bool,
    /// How many of the forms in [`COMMITS`] its commands may show that commit in.
    commit_forms: usize,
    /// It is a prompt, and no result.
    is_prompt: bool,
}

impl Reading {
    pub(super) fn of_prompt() -> Self {
        Self { is_prompt: true, ..Self::default() }
    }

    pub(super) fn of(reply: &Message, user_agent: Option<&str>, has_committed: bool) -> Self {
        // Some agents take their commands from the text.
        let commands: Vec<_> = reply.tool_calls().map(|call| call.arguments).collect();
        let commands = if commands.is_empty() { reply.plain_text() } else { commands.join(";") };
        let runs =
            |at: usize| commands.contains("git") && GIT_COMMANDS.get(at).is_some_and(|it| it.is_match(&commands));
        let has_committed = has_committed || runs(0);
        let echoes = |arguments: &str| arguments.matches("echo $!").chain(arguments.matches("echo $$")).count();
        Self {
            has_committed,
            commit_forms: if has_committed && runs(1) { 1 + usize::from(runs(2)) } else { 0 },
            is_prompt: false,
            echoed_pids: reply.tool_calls().map(|call| echoes(call.arguments)).sum(),
            has_two_pipes: user_agent.is_some_and(|agent| TWO_PIPES.iter().any(|name| agent.starts_with(name))),
            writes_errors: reply
                .tool_calls()
                .any(|call| call.arguments.contains(">&2") || call.arguments.contains("stderr")),
        }
    }

    /// Whether two blanked results are equal, or only join a command's output and its errors in another order.
    pub(super) fn is_same(self, recorded: &str, fresh: &str) -> bool {
        let has_errors = || self.writes_errors || SIGNS_OF_ERRORS.iter().any(|sign| sign.is_match(recorded));
        recorded == fresh || (self.has_two_pipes && has_errors() && is_reshuffle(recorded, fresh))
    }

    fn ids(self, text: &str) -> Vec<Vec<Range<usize>>> {
        let lone = (self.echoed_pids > 0).then(|| groups(&LONE_NUMBER, text)).into_iter().flatten();
        let lone = lone.filter(|numbers| numbers.len() <= self.echoed_pids);
        let commits = groups(COMMIT_PATTERNS.get(..self.commit_forms).unwrap_or_default(), text);
        groups(&ID_PATTERNS, text).into_iter().chain(commits).chain(lone).collect()
    }

    /// The text with `[...]` in the place of each volatile part.
    pub(super) fn blank(self, text: &str) -> String {
        let text = unwrapped(text);
        let mut spans: Vec<_> = groups(&NOISE_PATTERNS, &text).into_iter().chain(self.ids(&text)).flatten().collect();
        if self.commit_forms > 0 {
            spans.extend(groups(&COMMIT_DATE_PATTERNS, &text).concat());
        }
        if self.is_prompt {
            spans.extend(groups(&DATE_PATTERNS, &text).concat());
        }
        spans.sort_by_key(|span| span.start);
        let (mut blanked, mut done) = (String::with_capacity(text.len()), 0);
        for span in spans {
            if span.start >= done {
                blanked.extend([&text[done..span.start], "[...]"]);
            }
            done = done.max(span.end);
        }
        blanked + &text[done..]
    }
}

/// For each id that a tool gave out in the original, the one that it gave out in the replay.
#[derive(Default)]
pub(super) struct Renamed(HashMap<String, String>);

impl Renamed {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Pairs the ids in two results of one call.
    pub(super) fn learn(&mut self, reading: Reading, recorded: &str, fresh: &str) {
        let (recorded, fresh) = (unwrapped(recorded), unwrapped(fresh));
        let pairs = reading.ids(&recorded).into_iter().zip(reading.ids(&fresh));
        for (old, new) in
            pairs.filter(|(old, new)| old.len() == new.len()).flat_map(|(old, new)| old.into_iter().zip(new))
        {
            let (old, new) = (&recorded[old], &fresh[new]);
            // The id goes into commands and JSON as it is.
            if old != new && new.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)) {
                self.0.insert(old.to_owned(), new.to_owned());
                // A model shortens a commit's hash as git does.
                if let Some((old, new)) = old.get(..7).zip(new.get(..7)).filter(|_| old.len() >= 40) {
                    self.0.insert(old.to_owned(), new.to_owned());
                }
            } else {
                self.0.remove(old);
            }
        }
    }

    /// A recorded text, with the replay's ids. A number is taken for an id only after a word that says so.
    pub(super) fn text<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let Some(quotation) = QUOTATION.as_ref().filter(|_| !self.is_empty()) else { return text.into() };
        quotation.replace_all(text, |found: &Captures<'_>| {
            let is_distinct = |word: &regex::Match<'_>| word.len() >= 7 || word.as_str().parse::<u64>().is_err();
            let id = found.name("number").or(found.name("word").filter(is_distinct)).map(|id| id.as_str());
            match id.and_then(|id| Some((found[0].strip_suffix(id)?, self.0.get(id)?))) {
                Some((before, new)) => format!("{before}{new}"),
                None => found[0].to_owned(),
            }
        })
    }

    /// A recorded reply whose tool calls have the replay's ids, if they quote any.
    pub(super) fn reply(&self, reply: &Message) -> Option<Message> {
        let quotes = |arguments: &str| self.text(arguments) != arguments;
        reply.tool_calls().any(|call| quotes(call.arguments)).then(|| {
            let mut reply = reply.clone();
            for part in &mut reply.parts {
                if let Part::ToolCall { arguments, .. } = part {
                    *arguments = self.text(arguments).into_owned();
                }
            }
            reply
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pattern_compiles() {
        assert_eq!((NOISE_PATTERNS.len(), ID_PATTERNS.len(), LONE_NUMBER.len()), (NOISE.len(), IDS.len(), 1));
        assert_eq!(
            [&COMMIT_PATTERNS, &COMMIT_DATE_PATTERNS, &DATE_PATTERNS, &GIT_COMMANDS].map(|it| it.len()),
            [2, 1, 3, 3]
        );
        assert!(QUOTATION.is_some());
    }

    #[test]
    fn only_output_and_errors_from_two_pipes_may_change_places() {
        let reply = Message::new(bundle::transcript::Role::Assistant, Vec::new());
        let [codex, claude] = ["codex_exec/1", "claude-cli/2"].map(|agent| Reading::of(&reply, Some(agent), false));
        let recorded = "a\nb\nerror: x\nerror: y\n";
        assert!(codex.is_same(recorded, "error: x\na\nerror: y\nb\n"));
        assert!(!claude.is_same(recorded, "error: x\na\nerror: y\nb\n"));
        assert!(!codex.is_same(recorded, "error: y\nerror: x\nb\na\n"));
        assert!(!codex.is_same(recorded, "a\na\nerror: x\nerror: y\n"));
        assert!(!codex.is_same("a\nb\n", "b\na\n"));
    }
}
