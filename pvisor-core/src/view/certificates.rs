//! Gives a Run the certificate authorities that the user's tools trust, and no key that is kept with them.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::{
    Env, View,
    host::{User, read},
};

/// Variables that name a file of certificates, or folders of such files.
const VARIABLES: &[&str] = &[
    "AWS_CA_BUNDLE",
    "BUNDLE_SSL_CA_CERT",
    "CARGO_HTTP_CAINFO",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
    "CODEX_CA_CERTIFICATE",
    "COMPOSER_CAFILE",
    "CONDA_SSL_VERIFY",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_PROXY_SSL_CAINFO",
    "GIT_SSL_CAINFO",
    "GIT_SSL_CAPATH",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HEX_CACERTS_PATH",
    "HTTPLIB2_CA_CERTS",
    "NIX_SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "NPM_CONFIG_CAFILE",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
    "YARN_CAFILE",
    "YARN_HTTPS_CA_FILE_PATH",
    "npm_config_cafile",
];

/// Variables that tell a tool to trust the system's authorities.
const SWITCHES: &[&str] = &["DENO_TLS_CA_STORE", "NODE_USE_SYSTEM_CA", "UV_NATIVE_TLS", "UV_SYSTEM_CERTS"];

/// Where Debian, Fedora, openSUSE and Alpine keep the system's authorities.
const SYSTEM_BUNDLES: &[&str] = &[
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// How many files of one folder are read.
const MOST_FILES: usize = 2000;

/// The certificate authorities that this process's user trusts, each in PEM and each once.
///
/// They are the system's, and those that [`Run::host_toolchains`](crate::Run::host_toolchains) finds through variables
/// such as `SSL_CERT_FILE` and the settings of npm, pip, Cargo, conda and curl. This reads the environment. A Gateway
/// calls its upstream from outside the boundary, so behind a company's proxy its `HttpUpstream` must `trust` them.
pub fn host_certificates() -> Vec<Vec<u8>> {
    trusted_by(User(&std::env::vars_os().collect()))
}

fn trusted_by(user: User<'_>) -> Vec<Vec<u8>> {
    let named = named(user, |path| Some(path.to_owned()));
    let mut paths: BTreeSet<PathBuf> = named.values().flat_map(std::env::split_paths).collect();
    paths.extend(SYSTEM_BUNDLES.iter().map(PathBuf::from).find(|bundle| bundle.exists()));
    let files = paths.iter().flat_map(|path| files_at(path)).filter_map(|file| read(&file));
    files.flat_map(|file| certificates(&file)).collect::<BTreeSet<_>>().into_iter().collect()
}

/// The variables that name authorities. The files that name some too can hold tokens, so each becomes a variable.
fn named(user: User<'_>, source: impl Fn(&Path) -> Option<PathBuf>) -> BTreeMap<&'static str, OsString> {
    let mut found: BTreeMap<_, _> =
        VARIABLES.iter().filter_map(|name| Some((*name, user.variable(name)?.to_owned()))).collect();
    let in_home = |name: &str| user.home().map(|home| home.join(name));
    let own = |name: &str| user.variable(name).map(PathBuf::from);
    let in_config = |name: &str| user.folder("XDG_CONFIG_HOME", ".config").map(|folder| folder.join(name));
    let in_cargo = |name: &str| user.folder("CARGO_HOME", ".cargo").map(|folder| folder.join(name));
    let npmrc = own("NPM_CONFIG_USERCONFIG").or_else(|| own("npm_config_userconfig")).or_else(|| in_home(".npmrc"));
    let settings: [(_, &[&str], &[_]); 6] = [
        ("NPM_CONFIG_CAFILE", &["cafile"], &[npmrc]),
        ("PIP_CERT", &["cert"], &[own("PIP_CONFIG_FILE"), in_config("pip/pip.conf"), in_home(".pip/pip.conf")]),
        ("CARGO_HTTP_CAINFO", &["cainfo", "http.cainfo"], &[in_cargo("config"), in_cargo("config.toml")]),
        ("CONDA_SSL_VERIFY", &["ssl_verify"], &[own("CONDARC"), in_home(".condarc")]),
        ("CURL_CA_BUNDLE", &["cacert", "--cacert"], &[in_home(".curlrc"), in_config("curlrc")]),
        ("YARN_HTTPS_CA_FILE_PATH", &["httpsCaFilePath"], &[in_home(".yarnrc.yml")]),
    ];
    for (variable, keys, files) in settings {
        if !found.keys().any(|set| set.eq_ignore_ascii_case(variable)) {
            let mut files = files.iter().flatten().filter_map(|file| read(&source(file)?));
            let path = files.find_map(|file| path_in(&file, keys)).and_then(|path| user.expand(&path));
            found.extend(path.map(|path| (variable, path.into())));
        }
    }
    found
}

/// The last value of one of `keys`, in a file whose lines are `key = value`, `key: value` or `key value`.
fn path_in(file: &[u8], keys: &[&str]) -> Option<PathBuf> {
    let text = String::from_utf8_lossy(file);
    let value = text.rsplit(['\n', '\r']).find_map(|line| {
        let (key, value) = line.trim_start_matches(['\u{feff}', ' ', '\t']).split_once(['=', ':', ' ', '\t'])?;
        keys.iter()
            .any(|known| known.eq_ignore_ascii_case(key))
            .then(|| value.trim_start_matches(['=', ':', ' ', '\t']))
    })?;
    let path = match value.strip_prefix(['"', '\'']) {
        Some(quoted) => quoted.split(&value[..1]).next()?,
        None => value.split(" #").next()?.split(" ;").next()?.trim_end(),
    };
    Some(path.replace("${HOME}", "~").into())
}

/// The file itself, or the entries of the folder.
fn files_at(path: &Path) -> Vec<PathBuf> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flatten().take(MOST_FILES).map(|entry| entry.path()).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

/// Each certificate of a PEM file. Keys, and whatever else it holds, are left behind.
fn certificates(file: &[u8]) -> Vec<Vec<u8>> {
    let (mut found, mut open) = (Vec::new(), None::<Vec<u8>>);
    let is_mark = |line: &[u8], mark: &[u8]| {
        let label = line.strip_prefix(mark).and_then(|rest| rest.strip_suffix(b"CERTIFICATE-----"));
        matches!(label, Some(b"" | b"TRUSTED " | b"X509 "))
    };
    for line in file.split(|byte| matches!(byte, b'\n' | b'\r')) {
        let line = line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(line).trim_ascii();
        if is_mark(line, b"-----BEGIN ") {
            open = Some([line, b"\n"].concat());
        } else if is_mark(line, b"-----END ") {
            found.extend(open.take().map(|block| [&block, line, b"\n"].concat()));
        } else if line.starts_with(b"-") {
            open = None;
        } else if let Some(block) = open.as_mut().filter(|_| !line.is_empty()) {
            block.extend(line);
            block.push(b'\n');
        }
    }
    found
}

impl View {
    /// Lends what the user's variables and settings name, and sets the variables in `env`.
    pub(super) fn lend_authorities(&mut self, user: User<'_>, env: &mut Env) {
        for name in SWITCHES {
            user.variable(name).into_iter().for_each(|value| _ = env.entry(name.into()).or_insert(value.into()));
        }
        let source = |file: &Path| self.source(file).filter(|real| !self.is_writable(real));
        let mut lent = BTreeMap::new();
        for (name, value) in named(user, source) {
            let is_list = name == "SSL_CERT_DIR";
            let paths = if is_list { std::env::split_paths(&value).collect() } else { vec![PathBuf::from(value)] };
            let inside = paths.into_iter().filter_map(|path| {
                let path = user.expand(&path).or_else(|| std::path::absolute(path).ok())?;
                lent.entry(path).or_insert_with_key(|path| self.lend_certificates(path)).clone()
            });
            let inside: Vec<Vec<u8>> = inside.map(|path| path.as_os_str().as_bytes().to_vec()).collect();
            if !inside.is_empty() {
                env.entry(name.into()).or_insert(OsStr::from_bytes(&inside.join(&b':')).into());
            }
        }
    }

    /// Makes the certificates of a file or a folder readable inside, and says where.
    pub(super) fn lend_certificates(&mut self, path: &Path) -> Option<PathBuf> {
        let real = path.canonicalize().ok()?;
        if self.shows_as_spelt(path) && (self.has_real_paths || !self.is_staged(&real)) {
            return Some(path.to_owned());
        }
        self.source(path)?;
        let mut copies = Vec::new();
        for file in files_at(path) {
            let Some(contents) = self.source(&file).and_then(|real| read(&real)) else { continue };
            let kept = certificates(&contents).concat();
            copies.extend((!kept.is_empty()).then_some((file, kept)));
        }
        let place = match self.has_real_paths && self.is_vacant(path) {
            true => path.to_owned(),
            false => self.home.join(self.spare_name(path)?),
        };
        let lent = (!copies.is_empty()).then(|| place.clone());
        for (file, kept) in copies {
            let name = file.strip_prefix(path).ok()?;
            self.files.push((place.components().chain(name.components()).collect(), kept));
        }
        lent
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_authorities_are_listed_once_each_and_without_their_keys() {
        let home = tempfile::tempdir().unwrap();
        let [one, two] =
            ["one.test", "two.test"].map(|name| rcgen::generate_simple_self_signed([name.into()]).unwrap());
        std::fs::write(home.path().join("one"), one.signing_key.serialize_pem() + &one.cert.pem()).unwrap();
        std::fs::write(home.path().join("two"), one.cert.pem() + &two.cert.pem()).unwrap();
        std::fs::write(home.path().join(".npmrc"), "fund=false\rCAFILE = \"~/two\"\r").unwrap();
        let env =
            Env::from([("HOME".into(), home.path().into()), ("SSL_CERT_FILE".into(), home.path().join("one").into())]);
        let (mut own, system) = (trusted_by(User(&env)), trusted_by(User(&Env::new())));
        own.retain(|pem| !system.contains(pem));
        let mut expected = [one, two].map(|made| made.cert.pem().into_bytes());
        expected.sort();
        assert_eq!(own, expected);
    }
}
