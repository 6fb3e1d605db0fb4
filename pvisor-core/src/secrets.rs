//! Tells which of the variables that a host passes in hold secrets.

use std::{ffi::OsStr, path::Path};

use bundle::Recorder;

use crate::view::Env;

/// A word of a name says "secret" if it ends in one of the first list, or is one of the second.
const ENDINGS: &str = "TOKEN SECRET SECRETS PASSWORD PASSWD PASSPHRASE APIKEY ACCESSKEY CREDENTIAL CREDENTIALS";
const WORDS: &str = "KEY SK PASS PWD PW PAT AUTH AUTHORIZATION BEARER COOKIE JWT CREDS WEBHOOK SIG SIGNATURE";
/// A name that ends in one of these says where a secret is, or what kind it is.
const ABOUT: &str = "FILE PATH DIR SOCK NAME TYPE MODE METHOD USER USERNAME HOST URL URI ENDPOINT COMMAND HELPER ID \
    LIMIT PROVIDER DOMAIN";
/// How the tokens of well-known services begin.
const PREFIXES: &str = "ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat- sk- sk_live_ sk_test_ rk_live_ xoxb- xoxp- xapp- \
    AKIA ASIA AIza ya29. npm_ pypi- hf_ dop_v1_ eyJ pvg_";

fn is_in(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|known| known == word)
}

fn names_secret(name: &str) -> bool {
    let name = name.to_ascii_uppercase();
    let words = || name.split(|c: char| !c.is_ascii_alphabetic()).filter(|word| !word.is_empty());
    let says = |word: &str| is_in(WORDS, word) || ENDINGS.split_whitespace().any(|ending| word.ends_with(ending));
    words().any(says) && !words().next_back().is_some_and(|last| is_in(ABOUT, last)) && !name.starts_with("GIT_CONFIG_")
}

/// A word such as `postgres` or `disabled`, or a file. To mask it would garble the agent's work.
fn is_ordinary(value: &str) -> bool {
    let is_word = value.len() < 12 && value.bytes().all(|byte| byte.is_ascii_lowercase());
    let is_path = ["/", "./", "~/"].iter().any(|start| value.starts_with(start));
    is_word || (is_path && (value.contains(['.', '_', '-']) || Path::new(value).exists()))
}

fn looks_like_token(word: &str) -> bool {
    let has = |text: &str, kind: fn(&u8) -> bool| text.as_bytes().iter().any(kind);
    let is_random = |run: &str| {
        run.len() >= 20
            && [u8::is_ascii_digit, u8::is_ascii_lowercase, u8::is_ascii_uppercase].iter().all(|kind| has(run, *kind))
    };
    let parts = || word.split(['-', '_', '.']);
    let is_marked = PREFIXES.split_whitespace().any(|prefix| word.starts_with(prefix))
        || parts().any(|part| is_in("token secret password", part));
    parts().any(is_random) || (is_marked && word.len() >= 20 && has(word, u8::is_ascii_digit))
}

/// The parts of a value that are secret whatever its name: a URL's password, a named parameter, a token.
fn parts_of(value: &str) -> Vec<&str> {
    let mut found = Vec::new();
    for rest in value.split("://").skip(1) {
        let authority = rest.split(['/', ' ']).next().unwrap_or_default();
        // A long login with no password is itself the key, as in a DSN.
        let login = authority.rsplit_once('@').map(|(login, _)| login);
        found.extend(login.and_then(|it| it.split_once(':').map(|(_, word)| word).or((it.len() >= 20).then_some(it))));
    }
    let settings = value.split(['?', '&', ';', ' ', '\n']).filter_map(|setting| setting.split_once('='));
    found.extend(settings.filter(|(name, _)| names_secret(name)).map(|(_, value)| value));
    if !is_ordinary(value) {
        let words = value.split(|c: char| !c.is_ascii_alphanumeric() && !"-_.+".contains(c));
        found.extend(words.filter(|word| looks_like_token(word)));
    }
    found.retain(|part| !is_ordinary(part));
    found
}

/// The secrets in a line of prose, code or settings: a well-known token, a URL's password, a value with a telling name.
#[cfg(feature = "user-settings")]
pub(crate) fn in_line(line: &str) -> Vec<&str> {
    let is_word = |c: char| c.is_ascii_alphanumeric() || "-_.+".contains(c);
    let is_marked = |word: &&str| PREFIXES.split_whitespace().any(|prefix| word.starts_with(prefix));
    let mut found: Vec<_> =
        line.split(|c| !is_word(c)).filter(is_marked).filter(|word| looks_like_token(word)).collect();
    let logins = line.split("://").skip(1).filter_map(|rest| rest.split(['/', ' ']).next()?.rsplit_once('@'));
    found.extend(logins.filter_map(|(login, _)| Some(login.split_once(':')?.1)));
    let parts = || line.split_inclusive([':', '=']).zip(line.match_indices([':', '=']));
    for (before, (at, _)) in parts() {
        let name =
            before.trim_end_matches([':', '=', '"', '\'', ' ']).rsplit(|c| !is_word(c)).next().unwrap_or_default();
        if names_secret(name) {
            let rest = line[at + 1..].trim_start_matches(['"', '\'', ' ']);
            let rest = rest.strip_prefix("Bearer ").or(rest.strip_prefix("Basic ")).unwrap_or(rest);
            let value = rest.split(['"', '\'', '`', ' ', ',', ';', '&', '\r', '\n']).next().unwrap_or_default();
            // A name in code, such as `args.api_key`, is neither quoted nor likely to have a digit.
            let is_quoted = line[at + 1..].trim_start().starts_with(['"', '\'']);
            let is_literal = is_quoted || value.contains(|c: char| c.is_ascii_digit());
            found.extend(Some(value).filter(|value| is_literal && value.len() >= 8));
        }
    }
    found.retain(|part| !part.is_empty() && !is_ordinary(part) && !part.contains(['$', '{', '(', '<', '[']));
    found
}

/// Has a value masked, and the tokens in it, since a tool may print one line of a key. False if it is too short.
pub(crate) fn register_value(recorder: &Recorder, value: &str) -> bool {
    let credentials = value.strip_prefix("Bearer ").or(value.strip_prefix("Basic "));
    let lines = value.lines().filter(|line| line.len() >= 40 && !line.contains(' '));
    parts_of(value).into_iter().chain(credentials).chain(lines).for_each(|part| _ = recorder.add_secret(part));
    recorder.add_secret(value.trim())
}

/// The secrets in a variable, or `None` if there seems to be none. One that is too ordinary to be masked is left out.
fn secrets_in<'a>(name: &OsStr, value: &'a str) -> Option<Vec<&'a str>> {
    if (names_secret(&name.to_string_lossy()) && !value.is_empty() && name != "PWD")
        || value.contains("PRIVATE KEY-----")
    {
        return Some([value].into_iter().filter(|value| value.len() >= 8 && !is_ordinary(value)).collect());
    }
    Some(parts_of(value)).filter(|parts| !parts.is_empty())
}

/// Has the secrets of a variable masked. It says whether they now are, or `None` if there seems to be none.
pub(crate) fn register(recorder: &Recorder, name: &OsStr, value: &OsStr) -> Option<bool> {
    let value = value.to_string_lossy();
    let registered = secrets_in(name, &value)?.into_iter().map(|secret| register_value(recorder, secret));
    Some(registered.reduce(|one, other| one && other).unwrap_or(false))
}

/// Masks the task, which is the journal's first record and so is written before any secret is registered.
pub(crate) fn mask_task(task: &mut String, env: &Env) {
    for (name, value) in env {
        for secret in secrets_in(name, &value.to_string_lossy()).into_iter().flatten().filter(|it| it.len() >= 8) {
            *task = task.replace(secret, &"*".repeat(secret.len()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn printed(name: &str, value: &str) -> String {
        let folder = tempfile::tempdir().unwrap();
        let recorder = Recorder::create(folder.path().join("bundle"), bundle::Identity::new()).unwrap();
        register(&recorder, name.as_ref(), value.as_ref());
        String::from_utf8(recorder.mask(value.as_bytes()).into_owned()).unwrap()
    }

    #[test]
    fn a_secret_is_known_by_its_name_or_its_form() {
        for (name, value) in [
            ("GH_TOKEN", "made-up-0123"),
            ("PGPASSWORD", "correct horse"),
            ("npm_config__authToken", "0123456789abcdef"),
            ("AWS_SECRET_ACCESS_KEY", "/madeUp0123/madeUp0123"),
            ("STRIPE_SK", "madeup773a9f0c1d2e3b"),
            ("FORGE", "ghp_madeup0123456789madeup"),
            ("DEPLOY", "q7Lm2Xw9Rt4Zb8Kc1Vn6Hs3"),
        ] {
            assert_eq!(printed(name, value), "*".repeat(value.len()), "{name}");
        }
        assert_eq!(
            printed("SENTRY_DSN", "https://0123456789abcdef0123@a.test/1"),
            "https://********************@a.test/1"
        );
        assert_eq!(printed("DATABASE_URL", "postgres://app:made-up-1@db/app"), "postgres://app:*********@db/app");
        assert_eq!(
            printed("FEED", "https://a.test/?page=12345678&api_key=made-up-1"),
            "https://a.test/?page=12345678&api_key=*********"
        );
    }

    #[test]
    fn ordinary_values_are_left_alone() {
        for (name, value) in [
            ("PATH", "/nix/store/q7Lm2Xw9Rt4Zb8Kc1Vn6Hs3-bin:/usr/bin"),
            ("TERM", "xterm-256color"),
            ("USE_TOKEN", "1"),
            ("MAX_TOKENS", "100000000"),
            ("MODEL", "claude-sonnet-4-5-20250929"),
            ("GITHUB_SHA", "0123456789abcdef0123456789abcdef01234567"),
            ("GIT_AUTHOR_NAME", "Dana Example"),
            ("GIT_CONFIG_KEY_0", "safe.directory"),
            ("SSH_AUTH_SOCK", "/run/agent"),
            ("GOOGLE_APPLICATION_CREDENTIALS", "/srv/account.json"),
            ("POSTGRES_PASSWORD", "postgres"),
            ("TOKEN_URL", "https://login.test/token"),
        ] {
            assert_eq!(printed(name, value), value, "{name}");
        }
    }
}
