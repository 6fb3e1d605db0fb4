//! Decides which of git's settings may enter a Run. One that is not listed here stays outside, since any tool may keep
//! a token in a section of its own.

use crate::git_config::Setting;

/// What a setting's value is, and so what it takes to make it hold inside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Plain,
    /// Another settings file.
    Include,
    /// A file that git reads. The name of the usual dotfile for it has this word.
    File(&'static str),
    /// A file or a folder of certificates.
    Certificates,
    /// A shell command.
    Command,
    /// A folder that git complains about if it is missing.
    Folder,
    /// It needs the user's signing key, or their key ring.
    Signing,
}

/// Sections that only say how git behaves.
const PLAIN_SECTIONS: &str = "add advice alias am apply attr author blame branch checkout clean clone color column commit \
    commitgraph committer diff difftool fastimport feature fetch filter format fsck gc grep i18n index init interactive log \
    mailinfo mailmap merge mergetool notes pack pager pretty protocol pull push rebase repack rerere revert safe sequence \
    showbranch sparse stash status submodule tag tar transfer versionsort worktree";

/// The harmless keys of other sections.
const PLAIN_KEYS: &[(&str, &str)] = &[
    (
        "core",
        "abbrev autocrlf bigfilethreshold checkroundtripencoding checkstat commentchar commentstring commitgraph \
         compression eol filemode fsync fsyncmethod hookspath ignorecase logallrefupdates longpaths loosecompression \
         multipackindex notesref precomposeunicode preloadindex protecthfs protectntfs quotepath safecrlf symlinks \
         trustctime untrackedcache usereplacerefs warnambiguousrefs whitespace",
    ),
    ("help", "autocorrect"),
    ("http", "followredirects lowspeedlimit lowspeedtime postbuffer sslbackend sslverify sslversion version"),
    ("lfs", "concurrenttransfers fetchexclude fetchinclude locksverify setlockablereadonly skipdownloaderrors"),
    ("remote", "pushdefault prune prunetags"),
    ("user", "email name useconfigonly"),
];

/// `None` if the setting stays outside.
pub(super) fn kind(setting: &Setting) -> Option<Kind> {
    let listed = |list: &str, name: &str| list.split(' ').any(|listed| listed == name);
    let kind = match (&*setting.section, &*setting.key) {
        ("include" | "includeif", "path") => return Some(Kind::Include),
        ("core", "excludesfile") => Kind::File("ignore"),
        ("core", "attributesfile") => Kind::File("attributes"),
        ("commit", "template") => Kind::File("message"),
        ("blame", "ignorerevsfile")
        | ("diff", "orderfile")
        | ("format", "signaturefile")
        | ("fsck", "skiplist")
        | ("mailmap", "file") => Kind::File("mailmap"),
        ("http", "sslcainfo" | "sslcapath" | "proxysslcainfo") => Kind::Certificates,
        ("init", "templatedir") => Kind::Folder,
        ("core" | "sequence", "editor" | "pager")
        | ("diff", "command" | "external" | "textconv")
        | ("filter", "clean" | "process" | "smudge")
        | ("merge", "driver") => Kind::Command,
        ("gpg", _) | (_, "gpgsign" | "forcesignannotated" | "showsignature" | "signingkey" | "verifysignatures") => {
            Kind::Signing
        }
        ("format", "headers") | ("push", "pushoption") => return None,
        // A rewrite to SSH would break fetching a public repository, since no key comes along.
        ("url", "insteadof" | "pushinsteadof") => {
            let base = setting.subsection.as_deref()?;
            [&b"https://"[..], b"http://"].iter().any(|scheme| base.starts_with(scheme)).then_some(Kind::Plain)?
        }
        (section, _) if listed(PLAIN_SECTIONS, section) => Kind::Plain,
        (section, key) => {
            PLAIN_KEYS.iter().any(|(its, keys)| *its == section && listed(keys, key)).then_some(Kind::Plain)?
        }
    };
    Some(kind)
}

/// Whether a setting is a credential by its name, or seems to have one in its value or its subsection.
pub(in crate::view) fn is_credential(setting: &Setting) -> bool {
    const IN_KEY: &[&str] = &["apikey", "api-key", "cookie", "extraheader", "passw", "secret", "token"];
    if matches!(&*setting.key, "email" | "name" | "signingkey")
        && matches!(&*setting.section, "user" | "author" | "committer")
    {
        return false;
    }
    // The names of aliases and formats are the user's own words.
    let is_named_so = !matches!(&*setting.section, "alias" | "pretty" | "pager")
        && (IN_KEY.iter().any(|word| setting.key.contains(word)) || setting.key.ends_with("pass"));
    is_named_so || holds_secret(setting.text()) || setting.subsection.as_deref().is_some_and(holds_secret)
}

/// The URL without the name and password before its host. Over SSH, a name alone is no secret.
pub(in crate::view) fn without_login(url: &[u8]) -> Option<Vec<u8>> {
    let (scheme, rest) = std::str::from_utf8(url).ok()?.split_once("://")?;
    let (login, _) = rest.split(['/', ' ']).next()?.rsplit_once('@')?;
    (login.contains(':') || !scheme.ends_with("ssh")).then(|| format!("{scheme}://{}", &rest[login.len() + 1..]).into())
}

/// Whether a word starts as the tokens of a well-known service do.
pub(in crate::view) fn has_token(text: &str) -> bool {
    const PREFIXES: &[&str] =
        &["ghp_", "gho_", "ghs_", "ghu_", "github_pat_", "glpat-", "hf_", "sk-", "xoxb-", "xoxp-"];
    let is_token = |word: &str| word.len() >= 12 && PREFIXES.iter().any(|prefix| word.starts_with(prefix));
    text.split(|letter: char| !letter.is_ascii_alphanumeric() && !"_-".contains(letter)).any(is_token)
}

pub(in crate::view) fn holds_secret(text: &[u8]) -> bool {
    const MARKS: &[&str] = &[
        "authorization:",
        "bearer ",
        "_key=",
        "apikey=",
        "-key:",
        "pass:",
        "--passphrase",
        "passwd=",
        "password=",
        "--password ",
        "secret=",
        "sshpass ",
        "token=",
        "token:",
        "--token ",
    ];
    let text = String::from_utf8_lossy(text);
    let lower = text.to_ascii_lowercase();
    let is_random = |word: &str| {
        let digits = word.bytes().filter(u8::is_ascii_digit).count();
        // The empty tree's name is in many aliases.
        word.len() >= 24 && (3..word.len()).contains(&digits) && word != "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
    };
    let logs_in = |pair: &[&str]| match pair[0] {
        "-u" | "--user" => pair[1].contains(':') && lower.contains("curl"),
        "-k" | "-K" => lower.contains("openssl"),
        _ => false,
    };
    let words: Vec<&str> = text.split_whitespace().collect();
    // Folders are named by hashes too, as in Nix's store.
    let mut outside_paths =
        words.iter().filter(|word| !word.trim_start_matches(['"', '\'', '!']).starts_with(['/', '~']));
    MARKS.iter().any(|mark| lower.contains(mark))
        || words.iter().any(|word| without_login(word.as_bytes()).is_some())
        || words.windows(2).any(logs_in)
        || has_token(&text)
        || outside_paths.any(|word| word.split(|letter: char| !letter.is_ascii_alphanumeric()).any(is_random))
}

/// Whether a URL, or a pattern for URLs, has a password or a token before its host. A short name there is an account.
pub(in crate::view) fn has_password(pattern: &[u8]) -> bool {
    let pattern = String::from_utf8_lossy(pattern);
    let login = pattern.split_once("://").and_then(|(_, rest)| rest.split('/').next()?.rsplit_once('@'));
    login.is_some_and(|(login, _)| login.contains(':') || login.len() >= 20 || holds_secret(login.as_bytes()))
}
