//! Secrets that are known by their place in a credential file, a header or a command.

use std::sync::LazyLock;

use regex::Regex;

use super::secrets::{Found, is_random, is_stand_in, pattern};

/// In each pattern, the group that takes part in a match is the secret.
const PLACES: [(&str, &str); 12] = [
    // .netrc, on one line or on several.
    (
        "password",
        r#"(?:machine\s+\S+|default)\s+(?:login\s+\S+\s+(?:[0-9]+[→\t]\s*)?password|password)[ \t]+(?:"([^"\n]+)"|([^\s"\\]+))"#,
    ),
    ("password", r"(?m)^[ \t0-9→+-]*(?:requirepass|masterauth|password)[ \t]+(\S*[0-9!@#$%^&*]\S*)\r?$"),
    // .pgpass
    (
        "password",
        r"(?m)(?:^|[\s→'\x22])(?:[A-Za-z0-9_./-]+|\*):(?:[0-9]{4,5}|\*):(?:[A-Za-z][A-Za-z0-9_-]*|\*):(?:[A-Za-z][A-Za-z0-9_.@-]*|\*):([^\s'\x22]{4,})(?:\r?$|['\x22])",
    ),
    // Docker's and Composer's configuration, .npmrc and .yarnrc.yml.
    ("password", r#"(?:"auth\\*"|_auth|npmAuthIdent)[ \t]*[:=][ \t]*\\*"?([A-Za-z0-9+/]{12,}=*)"#),
    // .htpasswd and /etc/shadow, whose hashes can be cracked.
    ("password", r"(\$(?:1|2[aby]|5|6|y|apr1|argon2id?)\$[A-Za-z0-9./$=,+]{20,}|\{SHA\}[A-Za-z0-9+/]{27}=)"),
    ("password", r"(?i-u:identified (?:with \w+ )?by|(?:with|encrypted|login) password) +'([^'\n]+)'"),
    (
        "password",
        r#"(?:sshpass|(?:docker|podman|helm registry) login[^\n|]*?) -p ?["']?([^\s"']+)|redis-cli[^\n|]*? -a ["']?([^\s"']+)"#,
    ),
    // wpa_supplicant and NetworkManager.
    ("password", r#"(?m)^[ \t]*psk="?([^"\r\n]{8,})"#),
    // Maven's and NuGet's settings.
    ("password", r#"(?i-u:(?:key|name)="[a-z._]*password" +value)="([^"]+)""#),
    // The CSV of AWS's console.
    ("key", r"(?:AKIA|ASIA)[A-Z0-9]{16}[,:\t ]([A-Za-z0-9+/]{40})"),
    // .git-credentials, with a token in place of the user.
    ("token", r"https?://([A-Za-z0-9_-]{20,})(?::x-oauth-basic|:)?@"),
    // A cookie jar of curl's.
    ("token", r"\t(?:TRUE|FALSE)\t[0-9]+\t[^\t\n]+\t(\S{12,})"),
];

/// Adds the secrets in `text`. `name` is that of the JSON member which holds it.
pub(super) fn find(name: Option<&str>, text: &str, found: &mut Vec<Found<'_>>) {
    static RULES: LazyLock<[(&str, Regex); PLACES.len()]> =
        LazyLock::new(|| PLACES.map(|(kind, it)| (kind, pattern(it))));
    static HEADER: LazyLock<Regex> = LazyLock::new(|| pattern(r#"(?i-u:cookie\\*["']?:|--cookie) *\\*["']?([^\n]+)"#));
    static COOKIE: LazyLock<Regex> = LazyLock::new(|| pattern(r#"(?:^|; *)([A-Za-z0-9_.-]+)="?([^\s;"'\\]{12,})"#));
    if text.len() < 12 {
        return;
    }
    for (kind, rule) in RULES.iter().filter(|(_, rule)| rule.is_match(text)) {
        let secrets = rule.captures_iter(text).filter_map(|groups| groups.iter().skip(1).flatten().next());
        found.extend(secrets.filter(|it| !is_stand_in(it.as_str())).map(|it| Found { at: it.range(), kind }));
    }
    let name = name.unwrap_or_default().to_ascii_lowercase();
    if name == "auth" && is_random(text) && !text.contains(' ') && !is_stand_in(text) {
        found.push(Found { at: 0..text.len(), kind: "password" });
    }
    let headers = HEADER.captures_iter(text).filter_map(|groups| Some(groups.get(1)?.range()));
    for header in headers.chain(name.ends_with("cookie").then_some(0..text.len())) {
        for cookie in COOKIE.captures_iter(&text[header.clone()]) {
            let is_attribute = ["domain", "path", "expires"].iter().any(|it| cookie[1].eq_ignore_ascii_case(it));
            let value = cookie.get(2).filter(|it| !is_attribute && is_random(it.as_str()) && !is_stand_in(it.as_str()));
            found.extend(
                value.map(|it| Found { at: header.start + it.start()..header.start + it.end(), kind: "token" }),
            );
        }
    }
}

/// The name for the results of a call that prints a secret, such as `cat token.txt` or `gh auth token`.
pub(super) const PRINTED: &str = "printed secret";

/// Whether the JSON arguments of a call ask for a secret.
pub(super) fn prints_secret(arguments: &str) -> bool {
    static ASKS: LazyLock<Regex> = LazyLock::new(|| {
        pattern(concat!(
            r#"(?i-u)\b(?:cat|head|tail|echo|printenv|printf|type|auth|get|read|show|gcloud|vault|\w*path"\s*:)"#,
            r#"(?u:[^\n|;&]*?)(?:token|secret|passw(?:or)?d|credential|[_./-]key|apikey)s?(?:\.txt)?(?:[\s"'}|;)\\]|$)"#,
        ))
    });
    ASKS.is_match(arguments)
}

/// Adds each line that is one word and no file's name, in the short result of a call that [prints a secret](prints_secret).
pub(super) fn find_printed(text: &str, found: &mut Vec<Found<'_>>) {
    static LINE: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?m)^(?: *[0-9]+[→\t])?([!-~]{8,})\r?$"));
    static OTHER: LazyLock<Regex> = LazyLock::new(|| pattern(r"^[/~<{\[(]|^\w+=[^=]|\.[a-z]{1,4}$|[:;,]$|://"));
    let lines = text.lines().take(13).count();
    for word in LINE.captures_iter(text).filter_map(|groups| groups.get(1)).take_while(|_| lines <= 12) {
        let is_telling = word.as_str().contains(char::is_numeric) || is_random(word.as_str()) || word.len() > 15;
        if is_telling
            && word.as_str().contains(char::is_alphabetic)
            && !OTHER.is_match(word.as_str())
            && !is_stand_in(word.as_str())
        {
            found.push(Found { at: word.range(), kind: "secret" });
        }
    }
}
