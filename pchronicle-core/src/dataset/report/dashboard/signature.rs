//! An error with its variable parts taken out, so that its repeats look alike.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use crate::dataset::markdown::visible;
use crate::dataset::report::page::one_line;
use crate::json::Json;

/// How much of each end of a result is searched.
const REACH: usize = 8192;

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

pub(super) fn signature(result: &str) -> String {
    let unwrapped = unwrapped(result);
    let result = unwrapped.as_deref().unwrap_or(result);
    let head = result.floor_char_boundary(REACH);
    let tail = result.ceil_char_boundary(result.len().saturating_sub(REACH)).max(head);
    let text = [&result[..head], &result[tail..]].join(if tail > head { "\n" } else { "" });
    let line = one_line(&generalized(&one_line(telling_line(&visible(&text)), 1000)), 200);
    if line.is_empty() { "(no output)".into() } else { line }
}

/// The message in a result that is a JSON object.
fn unwrapped(result: &str) -> Option<String> {
    let json = Json::parse(Some(result.trim()).filter(|text| text.starts_with('{'))?).ok()?;
    let tree = json.tree();
    let places = tree.root().pick(["error", "stderr", "message", "output", "stdout"]);
    let texts = places.into_iter().filter_map(|place| place.get("message").or(place).as_str());
    texts.into_iter().find(|text| !text.trim().is_empty()).map(str::to_owned)
}

fn telling_line(text: &str) -> &str {
    // What harnesses put round any output.
    static FRAME: LazyLock<Regex> = LazyLock::new(|| {
        pattern(concat!(
            r"(?i-u)^(?:chunk id:|wall time:|original token count:|total output lines:|output:$|traceback \()|",
            r"^(?:error: *)?[(\[]?(?:process |command )?(?:exit(?:ed with)? (?:code|status)):? *-?\d+[)\]]?$|^[-=_*~^ ]*$",
        ))
    });
    static EXCEPTION: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"(?-u)^(?:E +)?[\w.]*[a-zA-Z](?:Error|Exception)(?::|$)"));
    static STATED: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"(?i-u)\b(?:error|fatal)(?:\[\w+\]| \w+\d)?:|panicked at"));
    static HINTED: LazyLock<Regex> = LazyLock::new(|| {
        pattern(concat!(
            r"(?i-u)\b(?:error|err!|fail(?:ed|ure)?|denied|refused|not found|no such|cannot|could not|unable|",
            r"timed out|invalid|segmentation fault|killed)\b",
        ))
    });
    let all = || {
        text.lines()
            .map(|line| line.trim().trim_start_matches("<tool_use_error>").trim_end_matches("</tool_use_error>"))
    };
    let lines = || all().filter(|line| !FRAME.is_match(line));
    // A chain of exceptions ends with the one that got out, while a compiler's first error causes the rest.
    let found = lines().rfind(|line| EXCEPTION.is_match(line));
    let found = found.or_else(|| lines().find(|line| STATED.is_match(line)));
    let found = found.or_else(|| lines().find(|line| HINTED.is_match(line))).or_else(|| lines().next_back());
    found.or_else(|| all().find(|line| line.to_ascii_lowercase().contains("exit"))).unwrap_or_default()
}

fn generalized(line: &str) -> String {
    static VARIABLE: LazyLock<Regex> = LazyLock::new(|| {
        pattern(concat!(
            // These numbers say what went wrong.
            r"(?P<kept>(?i-u:\b(?:http(?:/[0-9.]+)?|status|code|errno|error|signal):? -?[0-9]{1,3}\b))",
            r#"|(?P<text>(?-u:\B)(?:'[^']*'|"[^"]*"|`[^`]*`)(?-u:\B)|‘[^’]*’|“[^”]*”)"#,
            r#"|(?P<url>(?-u:\b)[a-z][a-z0-9+]*://[^\s"'<>]*[^\s"'<>.,:;)])"#,
            r"|(?P<time>[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ][0-9]{2}:[0-9:.]*[0-9](?:Z|[-+][0-9:]{4,5})?)?)",
            r"|(?P<path>(?:(?:(?-u:\b)[A-Z]:|[\w.~@-]*)(?:[/\\][\w.@+-]*[\w@+-])+/?|[\w-]{2,}\.[a-z]{1,4}(?-u:\b))(?:::?[\w\[\]-]+)*)",
            r"|(?P<word>(?-u:\b)[0-9A-Za-z_]+(?:[-.][0-9a-f]*[0-9][0-9a-z]*|-[0-9a-f]{4}(?-u:\b))*)",
        ))
    });
    let replace = |found: &Captures<'_>| {
        let whole = &found[0];
        let digits = whole.bytes().filter(u8::is_ascii_digit).count();
        // Such as E0308 or TS2345.
        let is_code = whole.len() <= 7 && !whole.contains(|c: char| !c.is_ascii_uppercase() && !c.is_ascii_digit());
        let starts_with_digit = whole.starts_with(|c: char| c.is_ascii_digit());
        let is_hex =
            whole.len() >= 7 && whole.chars().all(|c| c.is_ascii_hexdigit() || c == '-') && digits < whole.len();
        match ["text", "url", "time", "path", "word"].into_iter().find(|name| found.name(name).is_some()) {
            None => whole.to_owned(),
            Some("word") if digits == 0 || (is_code && !starts_with_digit) => whole.to_owned(),
            Some("word")
                if is_hex
                    || whole.starts_with("0x")
                    || (whole.len() >= 12 && !whole.contains('.') && digits > 2 && digits < whole.len()) =>
            {
                "<id>".into()
            }
            Some("word") if starts_with_digit => "<n>".into(),
            Some("word") => whole.split(|c: char| c.is_ascii_digit()).next().unwrap_or_default().to_owned() + "<n>",
            Some(name) => format!("<{name}>"),
        }
    };
    VARIABLE.replace_all(line, replace).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_telling_line_is_found_and_its_variable_parts_go() {
        for (result, expected) in [
            ("Exit code 1\ncat: /tmp/a-1/x.txt: No such file or directory", "cat: <path>: No such file or directory"),
            ("cat: notes.txt: No such file or directory\n(exit status: 1)", "cat: <path>: No such file or directory"),
            ("Traceback (most recent call last):\n  File \"a.py\", line 3\nKeyError: 'user'", "KeyError: <text>"),
            (
                "   Compiling a\n\x1b[31merror[E0308]\x1b[0m: mismatched types\nerror: aborting",
                "error[E0308]: mismatched types",
            ),
            ("Wall time: 0.2 seconds\nProcess exited with code 2\nOutput:\n", "Process exited with code 2"),
            ("<tool_use_error>File has not been read yet.</tool_use_error>", "File has not been read yet."),
            (r#"{"error": {"message": "HTTP 503 from https://a.test/x?y=1."}}"#, "HTTP 503 from <url>."),
            ("job 3f2a9c1e-77b0-4c1d-abcd-0123456789ab timed out after 30.5s", "job <id> timed out after <n>"),
            ("worker-12 can't reach 10.0.0.7:5432 at 2026-01-02T03:04:05Z", "worker-<n> can't reach <n>:<n> at <time>"),
            ("FAILED tests/test_a.py::test_b[1] at 0x7ffe12", "FAILED <path> at <id>"),
            (r"cannot open C:\work\a.txt in request req_8Zk2Lm90QxTr", "cannot open <path> in request <id>"),
            (" \n", "(no output)"),
        ] {
            assert_eq!(signature(result), expected);
        }
    }

    #[test]
    fn an_error_is_found_at_the_end_of_a_huge_result() {
        assert_eq!(signature(&format!("{}\nOSError: disk full", "é\n".repeat(100_000))), "OSError: disk full");
    }
}
