//! Where keys and tokens are kept.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
};

use super::{Env, Mask, host::read};

const IN_HOME: &[&str] = &[
    ".aws",
    ".azure",
    ".cache/huggingface/stored_tokens",
    ".cache/huggingface/token",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".claude/.credentials.json",
    ".codex/auth.json",
    ".config/gcloud",
    ".config/gh",
    ".config/git/credentials",
    ".config/pypoetry/auth.toml",
    ".docker/config.json",
    ".gem/credentials",
    ".gemini/oauth_creds.json",
    ".git-credentials",
    ".gnupg",
    ".gradle/gradle.properties",
    ".kube",
    ".local/share/keyrings",
    ".local/share/uv/credentials",
    ".m2/settings.xml",
    ".netrc",
    ".npmrc",
    ".password-store",
    ".pgpass",
    ".pypirc",
    ".ssh",
    ".terraform.d/credentials.tfrc.json",
    ".vault-token",
    ".yarnrc.yml",
];

/// A host that runs as root owns these, so dropping its capabilities does not close them.
const IN_SYSTEM: &[&str] = &[
    "/etc/gshadow",
    "/etc/gshadow-",
    "/etc/krb5.keytab",
    "/etc/kubernetes",
    "/etc/letsencrypt",
    "/etc/NetworkManager/system-connections",
    "/etc/pki/tls/private",
    "/etc/shadow",
    "/etc/shadow-",
    "/etc/ssh",
    "/etc/ssl/private",
    "/etc/wireguard",
    "/etc/apt/auth.conf",
    "/etc/apt/auth.conf.d",
];

/// The real paths of the key stores that exist and that the host could read.
pub(super) fn find<'a>(homes: impl Iterator<Item = &'a PathBuf>, env: &Env) -> Vec<PathBuf> {
    let mut homes: Vec<&PathBuf> = homes.collect();
    homes.dedup();
    let in_homes = homes.into_iter().flat_map(|home| IN_HOME.iter().map(|store| home.join(store)));
    let in_cargo = env
        .get(OsStr::new("CARGO_HOME"))
        .into_iter()
        .flat_map(|cargo| ["credentials", "credentials.toml"].map(|store| Path::new(cargo).join(store)));
    in_homes
        .chain(in_cargo)
        .chain(IN_SYSTEM.iter().map(PathBuf::from))
        .filter(|store| rustix::fs::access(store, rustix::fs::Access::READ_OK).is_ok())
        .filter_map(|store| store.canonicalize().ok())
        // People turn a key store off by linking it to /dev/null.
        .filter(|store| store.is_file() || store.is_dir())
        .collect()
}

/// Whether it is one of the key stores that are also settings files, and has no credential.
pub(super) fn is_mere_settings(store: &Path) -> bool {
    let is_settings = [".npmrc", ".pypirc", ".yarnrc.yml"].iter().any(|name| store.ends_with(name));
    is_settings && read(store).is_some_and(|contents| !Mask::Settings.changes(&contents))
}

/// Whether a path is named as a key store or lies in one, in whichever home.
pub(super) fn is_in_one(path: &Path) -> bool {
    path.ancestors().any(|above| IN_HOME.iter().chain(IN_SYSTEM).any(|store| above.ends_with(store)))
}
