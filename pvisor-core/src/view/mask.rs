//! Takes the secrets out of a file's contents for a Run, and puts them back into what the Run made of it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::git::rules;
use crate::git_config::{self, Piece, Setting};

/// Ends each line from which something was taken.
const MARK: &str = "kept outside the Run";

/// How a file is shown without its secrets.
///
/// ```
/// use pvisor_core::driver::Mask;
///
/// let original = b"[remote \"origin\"]\n\turl = https://sam:s3cret@example.com/app.git\n";
/// let shown = Mask::GitSettings.apply(original);
/// assert!(!String::from_utf8_lossy(&shown).contains("s3cret"));
/// assert_eq!(Mask::GitSettings.restore(original, &shown), original);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Mask {
    /// It is empty.
    Empty,
    /// It is one of git's settings files, and has no credentials.
    GitSettings,
    /// It has a setting on each line, as in INI, TOML or YAML, and none that is a credential.
    Settings,
    /// Its URLs have no logins.
    Logins,
    /// It is JSON, and none of its strings is a credential.
    Json,
}

/// A part of the original, and what is shown in its place.
type Swap = (Range<usize>, Vec<u8>);

impl Mask {
    /// What the Run sees of `original`.
    pub fn apply(self, original: &[u8]) -> Vec<u8> {
        let (mut shown, mut at) = (Vec::new(), 0);
        for (range, substitute) in self.swaps(original) {
            shown.extend(&original[at..range.start]);
            shown.extend(substitute);
            at = range.end;
        }
        shown.extend(&original[at..]);
        shown
    }

    /// `changed`, which the Run made from what it saw of `original`, with the secrets back in their places.
    ///
    /// In settings, a secret whose place is gone comes back as a comment. So it is neither lost, nor sent to a new host.
    pub fn restore(self, original: &[u8], changed: &[u8]) -> Vec<u8> {
        let (mut restored, mut rest, mut homeless) = (Vec::new(), changed, Vec::new());
        for (range, substitute) in self.swaps(original).into_iter().filter(|_| self != Self::Empty) {
            let secret = &original[range];
            if let Some(at) = find(rest, &substitute) {
                restored.extend([&rest[..at], secret].concat());
                rest = &rest[at + substitute.len()..];
            } else if let Some(at) = find(&restored, &substitute) {
                restored.splice(at..at + substitute.len(), secret.iter().copied());
            } else if !matches!(self, Self::Logins | Self::Json) && find(changed, secret).is_none() {
                homeless.push(secret);
            }
        }
        restored.extend(rest);
        for line in homeless.into_iter().flat_map(|secret| secret.split(|&byte| byte == b'\n')) {
            restored.extend(restored.last().filter(|&&last| last != b'\n').map(|_| b'\n'));
            restored.extend([b"# ", line, b"\n"].concat());
        }
        restored
    }

    /// Whether it takes anything out of `original`.
    pub(super) fn changes(self, original: &[u8]) -> bool {
        !self.swaps(original).is_empty()
    }

    fn swaps(self, original: &[u8]) -> Vec<Swap> {
        match self {
            Self::Empty => Vec::from_iter((!original.is_empty()).then(|| (0..original.len(), Vec::new()))),
            // Git gives up on a broken file, but anything else can still read it.
            Self::GitSettings => in_git_settings(original).unwrap_or_else(|| in_lines(original, without_credential)),
            Self::Settings => in_lines(original, without_credential),
            Self::Json => in_json(original),
            Self::Logins if find(original, b"://").is_none() => Vec::new(),
            Self::Logins => in_lines(original, without_logins),
        }
    }
}

fn find(text: &[u8], part: &[u8]) -> Option<usize> {
    text.windows(part.len().max(1)).position(|window| window.first() == part.first() && window == part)
}

fn in_git_settings(original: &[u8]) -> Option<Vec<Swap>> {
    let swap = |(range, piece): (Range<usize>, Piece)| {
        let substitute = match piece {
            Piece::Comment => {
                rules::holds_secret(&original[range.clone()]).then(|| format!("# a comment is {MARK}"))?
            }
            Piece::Header(section, subsection) => {
                is_secret_name(&section, subsection.as_deref()).then(|| format!("[{section} \"{MARK}\"]"))?
            }
            Piece::Setting(setting) if is_secret_name(&setting.section, setting.subsection.as_deref()) => {
                format!("# {} is {MARK}", setting.key)
            }
            Piece::Setting(setting) => {
                let setting = Setting { subsection: None, ..setting };
                let bare = rules::without_login(setting.text()).or_else(|| setting.value.clone());
                let bare = Setting { value: bare, ..setting.clone() };
                // A branch's name or a path may well look random.
                let is_plain = matches!(&*bare.section, "branch" | "extensions")
                    || matches!(&*bare.key, "fetch" | "push" | "worktree" | "hookspath");
                if !is_plain && rules::is_credential(&bare) {
                    format!("# {} is {MARK}", setting.key)
                } else if bare != setting && rules::has_password(setting.text()) {
                    let line = git_config::line(&bare);
                    format!("{} # its login is {MARK}", String::from_utf8_lossy(&line))
                } else if rules::holds_secret(trailing_comment(&original[range.clone()], &setting)) {
                    format!("{} # a comment is {MARK}", String::from_utf8_lossy(&git_config::line(&bare)))
                } else {
                    return None;
                }
            }
        };
        Some((range, substitute.into_bytes()))
    };
    Some(git_config::pieces(original).ok()?.into_iter().filter_map(swap).collect())
}

/// Whether a section is named after a URL with a login, as for `insteadOf`.
fn is_secret_name(section: &str, subsection: Option<&[u8]>) -> bool {
    section != "branch" && subsection.is_some_and(rules::has_password)
}

fn trailing_comment<'a>(text: &'a [u8], setting: &Setting) -> &'a [u8] {
    let is_sign = |byte: &u8| b"#;".contains(byte);
    let in_value = setting.text().iter().filter(|byte| is_sign(byte)).count();
    text.splitn(in_value + 2, is_sign).nth(in_value + 1).unwrap_or_default()
}

/// It reads only the strings, so a file with comments or a mistake is masked like any other.
fn in_json(original: &[u8]) -> Vec<Swap> {
    let (mut swaps, mut at, mut is_announced) = (Vec::new(), 0, false);
    while let Some(gap) = original[at..].iter().position(|&byte| byte == b'"') {
        let start = at + gap + 1;
        let mut end = start;
        while let Some(&byte) = original.get(end).filter(|byte| !b"\"\n".contains(byte)) {
            end = original.len().min(end + 1 + usize::from(byte == b'\\'));
        }
        at = original.len().min(end + 1);
        let text = String::from_utf8_lossy(&original[start..end]);
        let is_name = original[at..].trim_ascii_start().starts_with(b":");
        let is_secret_name = |name: &str| {
            (names_secret(name) || name.ends_with("_KEY") || name.ends_with("_PAT")) && !name.ends_with("Helper")
        };
        // A number is a limit, as for `MAX_THINKING_TOKENS`.
        let is_value = |text: &str| !text.contains("${") && !text.bytes().all(|byte| byte.is_ascii_digit());
        let is_assigned = text.split_once('=').is_some_and(|(name, value)| is_secret_name(name) && is_value(value));
        if !is_name {
            let is_secret = (is_announced && is_value(&text)) || rules::has_token(&text);
            let clean = if is_secret { None } else { without_logins(&text) };
            let clean = clean.or_else(|| (is_secret || is_assigned).then(|| MARK.to_owned()));
            swaps.extend(clean.map(|clean| (start..end, clean.into_bytes())));
        }
        // A secret follows its name, or an option such as `--api-key`.
        is_announced = (is_name || (text.starts_with("--") && !text.contains('='))) && is_secret_name(&text);
    }
    swaps
}

fn in_lines(original: &[u8], clean: fn(&str) -> Option<String>) -> Vec<Swap> {
    let mut at = 0;
    let swap = |line: &[u8]| {
        let start = at;
        at += line.len() + 1;
        let line = line.trim_ascii_end();
        // Without its zeros, a line in UTF-16 is judged like any other.
        Some((start..start + line.len(), clean(&String::from_utf8_lossy(line).replace('\0', ""))?.into_bytes()))
    };
    original.split(|&byte| byte == b'\n').filter_map(swap).collect()
}

/// `None` if no URL in the line has a login, or one of conda's tokens in its path.
fn without_logins(line: &str) -> Option<String> {
    let mut pieces = line.split("://");
    let mut clean = pieces.next()?.to_owned();
    for piece in pieces {
        let end = piece.find(|letter: char| letter.is_whitespace() || "\"'".contains(letter)).unwrap_or(piece.len());
        let (url, after) = piece.split_at(end);
        let (authority, path) = url.split_at(url.find('/').unwrap_or(url.len()));
        let is_account = clean.ends_with("ssh") && !authority.split('@').next().unwrap_or_default().contains(':');
        let host = authority.rsplit('@').next().filter(|_| !is_account).unwrap_or(authority);
        let path = path.strip_prefix("/t/").and_then(|rest| rest.find('/').map(|at| &rest[at..])).unwrap_or(path);
        let path = path.split_once('?').filter(|(_, query)| names_secret(query)).map_or(path, |(path, _)| path);
        clean.extend(["://", host, path, after]);
    }
    (clean != line).then_some(clean)
}

fn names_secret(name: &str) -> bool {
    const WORDS: &[&str] = &[
        "_auth",
        "authident",
        "authorization",
        "apikey",
        "api_key",
        "api-key",
        "access_key",
        "passw",
        "secret",
        "token",
    ];
    let name = name.to_ascii_lowercase();
    WORDS.iter().any(|word| name.contains(word))
}

/// `None` if the line has no credential.
fn without_credential(line: &str) -> Option<String> {
    let bare = without_logins(line);
    let text = bare.as_deref().unwrap_or(line);
    // npm has a registry's address in front of a name, and TOML has tables within a line.
    let names =
        text.match_indices(['=', ':']).filter(|(at, _)| !text[at + 1..].trim_matches([' ', '"', '\'']).is_empty());
    let mut names = names.filter_map(|(at, _)| text[..at].trim_end().rsplit([' ', ':', '/', '{', ',']).next());
    let is_reference = text.contains("${") || text.contains("cargo:token");
    let is_secret = !is_reference && names.any(names_secret) || rules::has_token(text);
    if is_secret { Some(format!("# a credential is {MARK}")) } else { bare }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_go_and_come_back_and_the_rest_stays() {
        let files = [
            (
                Mask::GitSettings,
                "[remote \"o\"]\r\n\turl = https://me:SECRET@h.example/a.git\r\n",
                "url = https://h.example/a.git",
            ),
            (Mask::GitSettings, "\u{feff}[http]extraHeader = \"AUTHORIZATION: \\\n SECRET\"\n[a]b=c", "[a]b=c"),
            (Mask::GitSettings, "[url \"https://x:SECRET@h.example/\"]\ninsteadOf = h:\n# mine\n", "# mine"),
            (Mask::GitSettings, "[a]\n; url = https://x:SECRET@h.example\nb = c # token=SECRET", "b = c"),
            (Mask::GitSettings, "[broken\nurl = https://x:SECRET@h.example\n", "[broken"),
            (Mask::Settings, "[global]\nindex-url = https://a:SECRET@h.example/simple\n", "= https://h.example/simple"),
            (Mask::Settings, "//h.example/:_authToken=SECRET\r\nregistry=https://h.example/\r\n", "registry=https"),
            (Mask::Settings, "[registries]\nours = { index = \"x\", token = \"SECRET\" }\n[net]", "[net]"),
            (Mask::Settings, "channels:\n  - https://h.example/t/SECRET/ours\n", "  - https://h.example/ours"),
            (Mask::Logins, "0 1 T <t@example.com> 1 +0000\tpull https://SECRET@h.example/a: ok\n", "<t@example.com>"),
        ];
        for (mask, original, kept) in files {
            let shown = mask.apply(original.as_bytes());
            let text = String::from_utf8_lossy(&shown);
            assert!(!text.contains("SECRET") && text.contains(kept), "{text}");
            assert_eq!(mask.restore(original.as_bytes(), &shown), original.as_bytes());
        }
    }

    #[test]
    fn ordinary_settings_are_no_secrets() {
        let git = "[remote \"o\"]\nurl = https://sam@h.example/a\npushurl = ssh://git@h.example/a\n\
            [branch \"fix-0123456789abcdef0123456789\"]\nremote = o\n[credential]\nhelper = store\n";
        assert!(!Mask::GitSettings.changes(git.as_bytes()));
        let other =
            "always-auth=true\n//h.example/:_authToken=${NPM_TOKEN}\nglobal-credential-providers = [\"cargo:token\"]\n";
        assert!(!Mask::Settings.changes(other.as_bytes()));
    }

    #[test]
    fn a_secret_whose_place_is_gone_is_kept_as_a_comment() {
        let original = b"[remote \"o\"]\n\turl = https://me:SECRET@h.example/a\n";
        let restored = Mask::GitSettings.restore(original, b"[remote \"o\"]\n\turl = https://other.example/a");
        let expected = "[remote \"o\"]\n\turl = https://other.example/a\n# url = https://me:SECRET@h.example/a\n";
        assert_eq!(String::from_utf8_lossy(&restored), expected);
    }
}
