//! The credentials of known providers, by the maintained rules of the crate `redact-secret`.

use std::sync::LazyLock;

use redact_secret::{BuiltInRegistry, DefaultPolicy, WholeInputLimits};

use super::secrets::{Found, is_stand_in};

/// Its rules that go by a name or a syntax. Ours for those also tell a secret from code, and say what kind it is.
const GENERAL: [&str; 4] = ["generic-token", "bearer-token", "connection-string", "private-key"];

/// Adds the credentials in `text`.
pub(super) fn find(text: &str, found: &mut Vec<Found<'_>>) {
    static RULES: LazyLock<(BuiltInRegistry, WholeInputLimits)> = LazyLock::new(|| {
        let limits = WholeInputLimits::new(usize::MAX, usize::MAX).expect("the limits are not 0");
        (BuiltInRegistry::with_built_in().expect("the rules are valid"), limits)
    });
    if text.len() < 16 {
        return;
    }
    let Ok(findings) = RULES.0.scan_with_limits(text, &DefaultPolicy, &RULES.1) else {
        // What could not be searched is not passed on.
        return found.push(Found { at: 0..text.len(), kind: "secret" });
    };
    for finding in findings {
        let (at, name) = (finding.range().start()..finding.range().end(), finding.type_name());
        let is_curl = finding.detector().starts_with("curl");
        if !GENERAL.contains(&finding.detector()) && !is_curl && !is_stand_in(&text[at.clone()]) {
            let kind = ["token", "key", "password"].into_iter().find(|kind| name.contains(kind));
            found.push(Found { at, kind: kind.unwrap_or("secret") });
        }
    }
}
