//! The rules that go by a prefix or a name: for keys, tokens, passwords, email addresses and home paths.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

/// The version of these rules, which a recipe records. Raise it when they change.
pub(crate) const VERSION: u32 = 2;

/// Something to replace.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Found<'a> {
    pub(super) at: Range<usize>,
    /// The name in its placeholder.
    pub(super) kind: &'a str,
}

/// Looks at the text before a match, the match and the text after it, and gives its kind if it counts.
type Judge = fn(&str, &str, &str) -> Option<&'static str>;

/// How many bytes before a match a [`Judge`] is shown.
const LOOK_BACK: usize = 256;
/// Where a word can start, also in text that is still escaped, URL-encoded or coloured.
const START: &str = r"(?:\\[nrt]|%[0-9A-F]{2}|\[[0-9;]*m|_|(?-u:\b))";
const BEGIN: &str = r"-----BEGIN[A-Z0-9 ]* PRIVATE KEY(?: BLOCK)?-----";
const END: &str = r"-----END[A-Z0-9 ]* PRIVATE KEY(?: BLOCK)?-----";
/// What stands between the lines of a key: line breaks, quotes, line numbers, the marks of a diff.
const GAP: &str = r#"(?:[ -@|→\t\r\n]|\\+[nrt"]){1,24}"#;
const NAME: &str = concat!(
    r"(?:_KEY|(?i-u:pass(?:word|wd|phrase)|[_.-]p(?:ass|wd)|secret|token|credentials?|",
    r"(?:api|access|private|secret|auth|account|client|master|signing|encryption|license|subscription)[_-]?key",
    r"(?:[_-]?(?:base|data))?))",
);

const KEYS: &[&str] = &[
    r"sk-[A-Za-z0-9_-]{20,}",
    r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}",
    r"whsec_[A-Za-z0-9+/]{24,}=*",
    r"(?:AKIA|ASIA)[A-Z0-9]{16}(?-u:\b)",
    r"AIza[A-Za-z0-9_-]{35}",
    r"GOCSPX-[A-Za-z0-9_-]{20,}",
    r"SG\.[A-Za-z0-9_-]{16,}\.[A-Za-z0-9_-]{16,}",
    r"(?:gsk_|xai-|pplx-|r8_|lin_api_)[A-Za-z0-9]{32,}",
    r"AGE-SECRET-KEY-1[A-Z0-9]{50,}",
];

const TOKENS: &[&str] = &[
    r"gh[pousr]_[A-Za-z0-9]{30,}",
    r"github_pat_[A-Za-z0-9_]{40,}",
    r"gl(?:pat|rt|dt|ptt)-[A-Za-z0-9_-]{20,}",
    r"(?:xox[abeprs]|xapp)-[A-Za-z0-9-]{16,}",
    r"hooks\.slack\.com/services/[A-Za-z0-9/]{24,}",
    r"(?:hf|npm|shpat|do[opr]_v1)_[A-Za-z0-9]{30,}",
    r"dapi[0-9a-f]{32}",
    r"(?:pypi-Ag|dckr_pat_|hvs\.|ya29\.)[A-Za-z0-9_-]{24,}",
    r"eyJ[A-Za-z0-9_-]{8,}\.eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]*",
];

/// In each pattern, the group that takes part in a match is the secret.
static RULES: LazyLock<Vec<(Regex, Judge)>> = LazyLock::new(|| {
    let line = r"[A-Za-z0-9+/]{24,}=*";
    let value = r#""((?:[^"\\\n]|\\[^"\n])+)\\*"|'([^'\n]+)'|([^\s"'`,;\\]+)"#;
    let rules: [(String, Judge); 18] = [
        (format!("({BEGIN}(?:[^-]|-{{1,4}}[^-])*-?{END})"), private_key),
        // Output that was cut short shows one end of a key only.
        (format!("({BEGIN}(?:{GAP}{line})+)"), private_key),
        (format!("((?:{line}{GAP})+(?:[A-Za-z0-9+/=]+{GAP})?{END})"), private_key),
        // As git writes a person.
        (
            r#"(?:Author|Commit|Committer|From|Tagger|-[Bb]y): +([^\s<>\[\\][^\n<>\\]{0,60}?) <[^\s<>]+@|user\.name(?:=["']?| ["'])(\w[\w .-]*\w)"#.into(),
            |_, _, _| Some("name"),
        ),
        (
            r"(?i-u:bearer|authorization[[:punct:] ]{1,6}(?:basic|token)) +([A-Za-z0-9._~+/-]{8,}=*)".into(),
            |_, token, _| (is_random(token) && !is_stand_in(token)).then_some("token"),
        ),
        (
            r#"://[^\s/:@"']*:([^\s/"']+)@[A-Za-z0-9\[]|curl [^\n|]*?(?:-u|--user) +["']?[^\s:"']+:([^\s"']+)"#.into(),
            |_, word, _| (!is_stand_in(word)).then_some("password"),
        ),
        (
            r"[?&](?:key|sig|signature|X-Amz-Signature|X-Goog-Signature)=([A-Za-z0-9%_+/=-]{16,})".into(),
            |_, token, _| is_random(token).then_some("token"),
        ),
        (format!(r#"[?&][a-z_]*{NAME}=([^\s"'`&\\]+)"#), assigned),
        (format!(r#"{NAME}\\*["']?\]?[ \t]*(?:=>|:=|[=:])[ \t]*\\*(?:{value})"#), assigned),
        (format!(r"<[A-Za-z_-]*{NAME}>([^<\s]+)</"), |before, value, _| {
            named(before.rsplit('<').next()?.trim_end_matches('>'), value)
        }),
        // The name is text too: PHP's `define`, a setter's arguments, an entry of Kubernetes' `env`.
        (
            format!(r#"{NAME}(?:\\*["'][ \t]*,[ \t]*\\*["']|\\*["']?,?(?:\s|\\+n)+\\*["']?value\\*["']?:[ \t]*\\*["']?)([^\s"'\\]+)"#),
            paired,
        ),
        (r"(?-u:\b)(?i-u:pwd)=([^\s;/$][^\s;]*);".into(), |_, word, _| named("password", word)),
        (
            r#"(?i-u:auth)(?: ?= ?)?\(\\*["'][^"'\n]*["'], ?\\*["']([^"'\\\n]+)"#.into(),
            |_, word, _| named("password", word),
        ),
        (r#"mysql(?:dump|admin)? [^\n|]*? -p["']?([^\s"']+)"#.into(), |_, word, _| named("password", word)),
        (format!(r"--[a-z-]*{NAME} +(?:{value})"), assigned),
        (format!(r#"(?:{NAME}|(?-u:\b)key) is:? +["'`]?([^\s"'`\\]*[^\s"'`\\.,;:)])"#), told),
        (format!(r"{START}([A-Za-z0-9][A-Za-z0-9._+'-]*(?:@|%40)(?:[A-Za-z0-9-]+\.)+[A-Za-z]{{2,}})"), email),
        (r":\\+Users\\+(\w+ \w+)\\|(?:/home/|/Users/|:\\+Users\\+)([\w.-]*\w)|/-(?:home|Users)-(\w+)".into(), home),
    ];
    rules.into_iter().map(|(pattern, judge)| (Regex::new(&pattern).expect("the rule is valid"), judge)).collect()
});

pub(super) fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the rule is valid")
}

/// The text just before `at`.
pub(super) fn look_back(text: &str, at: usize) -> &str {
    &text[text.floor_char_boundary(at.saturating_sub(LOOK_BACK))..at]
}

/// Adds the keys and tokens that have a common prefix. These rules are looser about a key's length than its
/// [vendor's](super::vendors), and so find one that was cut short.
pub(super) fn find_prefixed(text: &str, found: &mut Vec<Found<'_>>) {
    static PREFIXED: LazyLock<[(Regex, &str); 2]> = LazyLock::new(|| {
        [(KEYS, "key"), (TOKENS, "token")]
            .map(|(forms, kind)| (pattern(&format!("{START}({})", forms.join("|"))), kind))
    });
    for (rule, kind) in PREFIXED.iter().filter(|(rule, _)| text.len() > 16 && rule.is_match(text)) {
        let secrets = rule.captures_iter(text).filter_map(|groups| groups.get(1));
        found.extend(secrets.filter(|it| is_random(it.as_str())).map(|it| Found { at: it.range(), kind }));
    }
}

/// Adds what the rules find in `text`. The finds may overlap.
pub(super) fn find(text: &str, found: &mut Vec<Found<'_>>) {
    find_prefixed(text, found);
    for (pattern, judge) in RULES.iter().filter(|(pattern, _)| text.len() > 5 && pattern.is_match(text)) {
        for secret in pattern.captures_iter(text).filter_map(|groups| groups.iter().skip(1).flatten().next()) {
            let mut at = secret.range();
            let before = look_back(text, at.start);
            // In a query string, the next parameter is no part of the value.
            if let Some(end) = secret.as_str().find('&').filter(|_| is_parameter(before)) {
                at.end = at.start + end;
            }
            let kind = judge(before, &text[at.clone()], &text[at.end..]).filter(|_| !at.is_empty());
            found.extend(kind.map(|kind| Found { at, kind }));
        }
    }
}

/// The kind of secret that a JSON member is, judged by its name.
pub(super) fn member(name: &str, value: &str) -> Option<&'static str> {
    static SECRET: LazyLock<Regex> = LazyLock::new(|| Regex::new(&format!("{NAME}$")).expect("the rule is valid"));
    SECRET.is_match(name).then(|| named(name, value)).flatten()
}

/// Whether a value is so unlike ordinary text that it can be replaced wherever else it stands.
pub(super) fn is_telling(kind: &str, value: &str) -> bool {
    let is_word = value.len() < 16 && value.chars().all(|c| c.is_alphabetic() || c == '_' || c == ' ');
    matches!(kind, "key" | "token" | "password" | "secret") && (8..=4096).contains(&value.len()) && !is_word
}

/// Whether a kind is of what tells who a person is, and opens nothing.
pub(super) fn is_personal(kind: &str) -> bool {
    matches!(kind, "email" | "user" | "name")
}

/// Whether a user's or a person's name that was found elsewhere stands for them at `at`. It may also be a
/// word, such as `mark`, so a single one counts only where systems print a user.
pub(super) fn is_naming(text: &str, at: &Range<usize>) -> bool {
    static BEFORE: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r#"(?:(?i-u:user(?:name)?|logname|owner|login|author)["']?[ \t]*[=:][ \t]*["']?|[0-9]\(|~|[-r][-w][-xsStT][.+@]? +[0-9]+ +(?:\S+ +)?|chown (?:-R )?(?:\S+:)?|(?:home|Users)[-_])$"#,
        )
    });
    let (name, before, after) = (&text[at.clone()], look_back(text, at.start), &text[at.end..]);
    let is_whole = !before.ends_with(char::is_alphanumeric) && !after.starts_with(char::is_alphanumeric);
    let is_line = (before.is_empty() || before.ends_with('\n')) && after.starts_with(['\r', '\n']);
    let is_no_word = name.contains(|c: char| !c.is_alphabetic());
    is_whole && (is_no_word || is_line || after.starts_with('@') || BEFORE.is_match(before))
}

/// Whether a name is that of an account which many machines have.
pub(super) fn is_common_account(name: &str) -> bool {
    let common = "user root admin agent app ubuntu runner node dev test git guest vscode ec2-user sandbox claude codex";
    name.len() < 3 || common.split(' ').any(|it| name.eq_ignore_ascii_case(it))
}

fn is_parameter(before: &str) -> bool {
    let above = before.strip_suffix('=').map(|name| name.trim_end_matches(|c: char| c.is_alphanumeric() || c == '_'));
    above.is_some_and(|above| above.ends_with(['?', '&']))
}

/// Whether text looks drawn at random, and not like words.
pub(super) fn is_random(text: &str) -> bool {
    let count = |test: fn(&u8) -> bool| text.bytes().filter(test).count();
    let (digits, upper, lower) =
        (count(u8::is_ascii_digit), count(u8::is_ascii_uppercase), count(u8::is_ascii_lowercase));
    digits > 1 || (upper > 2 && lower > 2) || (upper > 12 && !text.contains(['_', '-']))
}

/// Whether a value only stands for a secret: a variable, a mask, an instruction or a placeholder.
pub(super) fn is_stand_in(value: &str) -> bool {
    static STAND_IN: LazyLock<Regex> = LazyLock::new(|| {
        let forms = r"\$[a-z_]+|%[a-z_]+%|%s|<.*>|\[.*\]|\{.*";
        let words = "none|null|nil|true|false|string|undefined|required|pass|password|secret|token";
        let parts = r"^\$[{(]|^your[ _-]|[*•]{3}|x{6}|\.{3}|…|redacted|placeholder";
        Regex::new(&format!("(?i)^(?:{forms}|{words})$|{parts}")).expect("the rule is valid")
    });
    STAND_IN.is_match(value)
}

fn private_key(_: &str, key: &str, _: &str) -> Option<&'static str> {
    let mut words = key.split(|c: char| !c.is_ascii_alphanumeric() && c != '+' && c != '/');
    words.any(|word| word.len() >= 24 && is_random(word)).then_some("private-key")
}

fn named(name: &str, value: &str) -> Option<&'static str> {
    let name = name.to_ascii_lowercase();
    let ends = |words: &[&str]| words.iter().any(|word| name.ends_with(word));
    if is_stand_in(value) || ["/", "~/", "./"].iter().any(|root| value.starts_with(root) && value.contains(['.', '_']))
    {
        return None;
    }
    if ends(&["password", "passwd", "passphrase", "pass", "pwd"]) {
        let is_sentence =
            value.contains(' ') && !ends(&["passphrase"]) && !value.contains(|c: char| c.is_ascii_digit());
        return (value.len() >= 6 && !is_sentence && !value.contains('\n')).then_some("password");
    }
    let is_cursor = ["page", "next", "continuation"].iter().any(|word| name.contains(word));
    let kind = match () {
        () if ends(&["token"]) => "token",
        () if name.contains("key") => "key",
        () => "secret",
    };
    (value.len() >= 8 && is_random(value) && !is_cursor && !value.contains(char::is_whitespace)).then_some(kind)
}

/// `name = value`, where the value may as well be code.
fn assigned(before: &str, value: &str, after: &str) -> Option<&'static str> {
    let is_name = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    let head = before.trim_end_matches(|c: char| !c.is_ascii_alphanumeric());
    let (name, operator) = (&head[head.trim_end_matches(is_name).len()..], &before[head.len()..]);
    let is_quoted = operator.ends_with(['"', '\'']);
    // As in a shell, an env file or a connection string.
    let is_listed = operator == "=" && head[..head.len() - name.len()].ends_with(';');
    let is_setting =
        name.starts_with("--") || is_listed || (operator == "=" && !name.contains(|c: char| c.is_ascii_lowercase()));
    let is_code = match value.find(|c: char| !c.is_ascii_alphanumeric() && c != '_') {
        Some(at) if value[at..].starts_with(['(', '[', '<']) => true,
        Some(at) if value[at..].starts_with(['.', ':']) => !is_random(&value[..at]),
        _ => !value.contains(|c: char| c.is_ascii_digit() || "!@#$%^*+/".contains(c)),
    };
    let is_flag = value.starts_with("--") || value.starts_with('=');
    // As in YAML or an INI file. In code, such a word is a type, or a variable that is named for what it holds.
    let lower = value.to_ascii_lowercase();
    let is_named_so =
        ["pass", "pwd", "secret", "str", "text", "cred", "hash", "field"].iter().any(|it| lower.contains(it));
    let ends_line = after.trim_start_matches([' ', '\t']).chars().next().is_none_or(|next| "\r\n#\"".contains(next));
    let starts_line =
        head[..head.len() - name.len()].rsplit(['\n', '"']).next().is_some_and(|it| !it.contains(char::is_alphabetic));
    let is_words = value.chars().all(|c| c.is_alphabetic() || c == '-' || (c == '_' && is_random(value)))
        && (!is_named_so || value.len() > 15 && value == lower);
    let is_entry = starts_line && ends_line && is_words;
    named(name, value).filter(|_| is_quoted || (!is_flag && (is_setting || is_entry || !is_code)))
}

/// A name and a value side by side, where the two may as well be names in a list.
fn paired(before: &str, value: &str, _: &str) -> Option<&'static str> {
    let is_name = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    let name = before.rsplit(|c| !is_name(c)).find(|word| word.len() > 1 && *word != "value")?;
    // A form numbers its fields, as in `new_password1`.
    let field = value.strip_suffix(|c: char| c.is_ascii_digit()).unwrap_or(value);
    let is_a_name = value.chars().all(|c| c.is_ascii_alphabetic() || c == '_') || member(field, "made-up-01").is_some();
    named(name, value).filter(|_| before.contains("value") || !is_a_name)
}

/// `the password is value`, where the value may as well be the next word of a sentence.
fn told(before: &str, value: &str, _: &str) -> Option<&'static str> {
    let name = before.rsplit_once(" is")?.0.rsplit(' ').next()?;
    let is_mixed =
        value.contains(|c: char| c.is_ascii_digit() || "!@#$%^&*".contains(c)) && value.contains(char::is_alphabetic);
    let is_word = value.ends_with("ed") || value.ends_with("-bit") || value.contains(['(', '[']);
    named(name, value).filter(|_| is_mixed && !is_word)
}

fn email(before: &str, address: &str, after: &str) -> Option<&'static str> {
    const FILES: [&str; 10] = ["png", "jpg", "jpeg", "gif", "svg", "webp", "js", "css", "json", "service"];
    let ending = address.rsplit('.').next().unwrap_or_default();
    let word = &before[before.trim_end_matches(|c: char| !c.is_whitespace() && c != '/' && c != '"').len()..];
    let is_in_host = before[..before.len() - word.len()].ends_with("://") && !word.contains(['?', '#', ',', '|', ';']);
    let is_login = is_in_host || address.starts_with("git@");
    let is_decorator = before.ends_with('\\') && address.find('@') == Some(1);
    (!FILES.contains(&ending) && !is_login && !is_decorator && !after.starts_with('(')).then_some("email")
}

/// The match is the user's name alone, so the rest of the path stays of use.
fn home(before: &str, name: &str, _: &str) -> Option<&'static str> {
    let above = before.strip_suffix("/home/").or(before.strip_suffix("/Users/"));
    let is_root = |above: &str| {
        let known = ["/var", "/usr", "/export", "/Data", "/c", "/mnt", r"\n", r"\t", "-I", "-L"];
        let is_known = known.iter().any(|end| above.ends_with(end));
        let is_coloured = above.strip_suffix('m').is_some_and(|code| code.ends_with(|c: char| c.is_ascii_digit()));
        is_known || is_coloured || !above.ends_with(|c: char| c.is_alphanumeric() || c == '.')
    };
    let is_shared = ["Shared", "Public", "Default", "linuxbrew"].contains(&name);
    (above.is_none_or(is_root) && !is_shared).then_some("user")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn finds(text: &str) -> Vec<(&'static str, &str)> {
        let mut found = Vec::new();
        find(text, &mut found);
        found.dedup_by(|one, other| one.at == other.at);
        found.into_iter().map(|found| (found.kind, &text[found.at])).collect()
    }

    #[test]
    fn a_secret_is_found_with_nothing_round_it() {
        let (random, key) = ("q7Zr4Tx9Lm2Vb8Nc", format!("sk-{}", "a1B2".repeat(8)));
        for (before, kind, secret, after) in [
            (r"line\n", "key", key.as_str(), r"\n"),
            ("\x1b[1m", "key", &key, "\x1b[0m"),
            ("Authorization: Bearer ", "token", random, "'"),
            ("postgres://app:", "password", "p@ss9word", "@db.example.com/app"),
            ("define('DB_PASSWORD', '", "password", "hunter22", "');"),
            ("- name: DB_PASSWORD\n  value: ", "password", "hunter22", "\n"),
            ("Pwd=", "password", "hunter22", ";"),
            ("get(url, auth=(\"bob\", \"", "password", "hunter22", "\"))"),
            ("curl -s -u admin:", "password", "hunter22", " https://example.com"),
            ("https://example.com/?access_token=", "token", random, "&page=2"),
            ("https://example.com?email=", "email", "sam@corp.test", ""),
            ("https://example.com,", "email", "sam@corp.test", ""),
            ("export DB_PASSWORD=", "password", "swordfish", "\n"),
            (r#"{\"client_secret\": \""#, "secret", random, r#"\"}"#),
            ("  api_key: ", "key", random, ""),
            ("login --password ", "password", "tr0ub4dor&3", " --verbose"),
            ("The password is ", "password", "tr0ub4dor", ". Log in."),
            ("mysql -u root -p", "password", "hunter22", " app"),
            ("<apiKey>", "key", random, "</apiKey>"),
            ("SERVICE_KEY=", "key", random, ""),
            ("Author: <", "email", "o'neil+x@mail.example.org", ">"),
            (r"to\n", "email", "a.b@example.org", "."),
            ("cd /home/", "user", "zoë", "/src"),
            (r"C:\\Users\\", "user", "Sam Roe", r"\\src"),
            (".claude/projects/-Users-", "user", "sam", "-src"),
        ] {
            assert_eq!(finds(&format!("{before}{secret}{after}")), [(kind, secret)], "{before}");
        }
    }

    #[test]
    fn code_and_stand_ins_are_left_alone() {
        for text in [
            "password = self.fields.get('password')",
            "password = ReadOnlyPasswordHashField(label=x)",
            "login(password=password, token=access_token)",
            "field_order = ['old_password', 'new_password1', 'new_password2']",
            "token: Option<String>, secret: SecretString",
            "The password is required, and the token is base64-encoded.",
            "if token == expected_token2:",
            "API_KEY=$OPENAI_API_KEY DB_PASSWORD=${PASSWORD} TOKEN=<your-token>",
            r#"{"next_page_token": "q7Zr4Tx9Lm2Vb8Nc", "password": "********", "max_tokens": 12345678}"#,
            "task-runner-with-a-very-long-name-2026 and sk-learn-is-a-library-for-python",
            r"git@github.com:org/repo logo@2x.png react@18.2.0 x\n@pytest.mark.slow",
            "https://example.com/home/index and ./home/page and /Users/Shared/x",
            "starts_with('-----BEGIN PRIVATE KEY-----') && ends_with('-----END PRIVATE KEY-----')",
            "[key-1] password=[password-2] /home/[user-1]/src",
        ] {
            assert_eq!(finds(text), [], "{text}");
        }
    }
}
