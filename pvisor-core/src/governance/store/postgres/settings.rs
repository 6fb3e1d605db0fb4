//! A connection string, with the TLS settings that tokio-postgres leaves to its user.

use std::{net::IpAddr, sync::Arc};

use percent_encoding::percent_decode_str;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio_postgres::{
    Config,
    config::{Host, SslMode},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::explain;
use crate::governance::{GovernanceError, Result};

/// Where a server is, and whom to trust to vouch for it.
#[derive(Clone)]
pub(in crate::governance) struct Settings {
    pub(super) config: Config,
    pub(super) tls: MakeRustlsConnect,
}

fn invalid(cause: impl ToString) -> GovernanceError {
    GovernanceError::invalid("the connection string", cause)
}

/// The settings that are read here.
#[derive(Default)]
struct Tls {
    mode: Option<String>,
    root: Option<String>,
}

impl Tls {
    /// Returns whether the setting is one of these.
    fn take(&mut self, key: &str, value: String) -> bool {
        match key {
            "sslmode" => self.mode = Some(value),
            "sslrootcert" => self.root = Some(value),
            _ => return false,
        }
        true
    }

    /// Returns the URL without these settings.
    fn take_from_url(&mut self, url: &str) -> String {
        // As for tokio-postgres, a `?` before the first `@` is part of the password.
        let host = url.find('@').unwrap_or(0);
        let Some(mark) = url[host..].find('?').map(|at| host + at) else { return url.to_owned() };
        let is_ours = |pair: &&str| {
            pair.split_once('=')
                .is_some_and(|(key, value)| self.take(key, percent_decode_str(value).decode_utf8_lossy().into_owned()))
        };
        let (_, rest): (Vec<_>, Vec<_>) = url[mark + 1..].split('&').partition(is_ours);
        format!("{}?{}", &url[..mark], rest.join("&"))
    }

    /// Returns a list of `key=value` without these settings. What is malformed stays, for tokio-postgres to name.
    fn take_from_list(&mut self, mut list: &str) -> String {
        let mut kept = String::new();
        while let Some((key, after)) = list.split_once('=')
            && let Some((value, rest)) = first_value(after.trim_start())
        {
            if !self.take(key.trim(), value) {
                kept.push_str(&list[..list.len() - rest.len()]);
            }
            list = rest;
        }
        kept + list
    }
}

/// A word or a text in single quotes, where a backslash escapes, and what follows it.
fn first_value(text: &str) -> Option<(String, &str)> {
    let (is_quoted, mut value) = (text.starts_with('\''), String::new());
    let mut letters = text.char_indices().skip(is_quoted.into());
    while let Some((at, letter)) = letters.next() {
        match letter {
            '\\' => value.extend(letters.next().map(|(_, escaped)| escaped)),
            '\'' if is_quoted => return Some((value, &text[at + 1..])),
            _ if letter.is_whitespace() && !is_quoted => return Some((value, &text[at..])),
            _ => value.push(letter),
        }
    }
    (!is_quoted).then_some((value, ""))
}

fn is_local(config: &Config) -> bool {
    let is_local = |host: &Host| match host {
        Host::Tcp(name) => name == "localhost" || name.parse().is_ok_and(|address: IpAddr| address.is_loopback()),
        Host::Unix(_) => true,
    };
    config.get_hosts().iter().all(is_local) && config.get_hostaddrs().iter().all(IpAddr::is_loopback)
}

fn roots(file: Option<&str>) -> Result<RootCertStore> {
    let Some(file) = file.filter(|file| *file != "system") else {
        return Ok(webpki_roots::TLS_SERVER_ROOTS.iter().cloned().collect());
    };
    let unusable = |cause: &dyn ToString| invalid(format!("sslrootcert {file:?}: {}", cause.to_string()));
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_file_iter(file).map_err(|cause| unusable(&cause))? {
        roots.add(certificate.map_err(|cause| unusable(&cause))?).map_err(|cause| unusable(&cause))?;
    }
    if roots.is_empty() { Err(unusable(&"it holds no certificate in PEM")) } else { Ok(roots) }
}

impl Settings {
    /// Wherever TLS is used, the server's chain and name are checked, and there is no falling back to plain text.
    pub(in crate::governance::store) fn parse(text: &str) -> Result<Self> {
        let is_url = text.starts_with("postgres://") || text.starts_with("postgresql://");
        let mut tls = Tls::default();
        let rest = if is_url { tls.take_from_url(text) } else { tls.take_from_list(text) };
        let mut config: Config = rest.parse().map_err(|cause| invalid(explain(&cause)))?;
        let encrypts = match tls.mode.as_deref() {
            Some("require" | "verify-ca" | "verify-full") => true,
            None | Some("prefer") => tls.root.is_some() || !is_local(&config),
            Some("disable") if tls.root.is_none() => false,
            Some("disable") => return Err(invalid("it has an sslrootcert, and sslmode=disable")),
            Some(_) => return Err(invalid("sslmode is one of disable, prefer, require, verify-ca and verify-full")),
        };
        if encrypts && config.get_hosts().iter().any(|host| matches!(host, Host::Unix(_))) {
            return Err(invalid("it needs TLS, which Postgres does not speak on a socket"));
        }
        if config.get_hosts().is_empty() {
            // The certificate is held against the host.
            for address in config.get_hostaddrs().to_vec() {
                config.host(address.to_string());
            }
        }
        config.ssl_mode(if encrypts { SslMode::Require } else { SslMode::Disable });
        // The host's other dependencies may switch on a second provider, and then there is no default.
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but needs only a C compiler")]
        let client = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let client = client.with_safe_default_protocol_versions().map_err(invalid)?;
        let mut client = client.with_root_certificates(roots(tls.root.as_deref())?).with_no_client_auth();
        // A server insists on it under `sslnegotiation=direct`.
        client.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(Self { config, tls: MakeRustlsConnect::new(client) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(text: &str) -> Config {
        Settings::parse(text).unwrap().config
    }

    #[test]
    fn only_this_machine_is_spoken_to_in_plain_text_unasked() {
        for text in ["host=/run/postgresql", "host=localhost,::1", "hostaddr=127.0.0.1", "host=db.test sslmode=disable"]
        {
            assert_eq!(config(text).get_ssl_mode(), SslMode::Disable, "{text}");
        }
        for text in [
            "host=localhost,db.test",
            "host=localhost hostaddr=192.0.2.1",
            "host=localhost sslrootcert=system",
            "postgres://db.test/a?sslmode=prefer",
            "postgres://localhost?sslmode=verify-full&user=a",
        ] {
            assert_eq!(config(text).get_ssl_mode(), SslMode::Require, "{text}");
        }
    }

    #[test]
    fn a_password_that_looks_like_a_setting_stays_a_password() {
        for (text, password) in [
            (r"host=db.test sslmode = 'require' password='a\' sslmode=disable' user=u", "a' sslmode=disable"),
            (r"password=a\ sslmode=disable host=db.test user=u", "a sslmode=disable"),
            ("postgres://u:a?sslmode=disable&@db.test/a?sslmode=require", "a?sslmode=disable&"),
        ] {
            let config = config(text);
            let found = (config.get_password(), config.get_user(), config.get_ssl_mode());
            assert_eq!(found, (Some(password.as_bytes()), Some("u"), SslMode::Require), "{text}");
        }
    }
}
