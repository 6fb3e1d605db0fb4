//! The host's own HTTP proxy.

use std::{fmt, io, net::IpAddr};

use base64::{Engine, prelude::BASE64_STANDARD};
use percent_encoding::percent_decode_str;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use url::Url;

use crate::{Error, Host, NetworkRule, Result, inspect::http::MOST_HEADERS};

const LONGEST_REPLY: usize = 16 * 1024;

/// An HTTP proxy through which the host reaches the outside, by CONNECT. Its address and password
/// never enter the boundary. The host's loopback is always dialled directly.
#[derive(Clone)]
pub struct UpstreamProxy {
    authority: String,
    /// A whole header line, or nothing.
    authorization: String,
    bypass: Vec<NetworkRule>,
    pub(crate) resolves_names: bool,
}

impl fmt::Debug for UpstreamProxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UpstreamProxy").field("authority", &self.authority).finish_non_exhaustive()
    }
}

impl UpstreamProxy {
    /// The proxy at `[http://][user:password@]host[:port]`.
    pub fn new(url: &str) -> Result<Self> {
        let url = if url.contains("://") { Url::parse(url) } else { Url::parse(&format!("http://{url}")) };
        let url = url.map_err(|cause| Error::ProxyUrl { cause: cause.to_string() })?;
        let ("http", Some(host)) = (url.scheme(), url.host_str()) else {
            let cause = format!("only http:// proxies are supported, not {}://", url.scheme());
            return Err(Error::ProxyUrl { cause });
        };
        let credentials = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let encoded = BASE64_STANDARD.encode(percent_decode_str(&credentials).collect::<Vec<u8>>());
        Ok(Self {
            authority: format!("{host}:{}", url.port().unwrap_or(80)),
            authorization: if credentials == ":" {
                String::new()
            } else {
                format!("Proxy-Authorization: Basic {encoded}\r\n")
            },
            bypass: Vec::new(),
            resolves_names: false,
        })
    }

    /// The proxy that the host's `https_proxy`, `http_proxy` or `all_proxy` names, in either case,
    /// with the exceptions of `no_proxy`.
    pub fn from_env() -> Result<Option<Self>> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let set = |name: &str| variable(name).filter(|value| !value.trim().is_empty());
        let either_case = |name: &str| set(name).or_else(|| set(&name.to_uppercase()));
        let Some(url) = ["https_proxy", "http_proxy", "all_proxy"].into_iter().find_map(either_case) else {
            return Ok(None);
        };
        let mut proxy = Self::new(url.trim())?;
        for entry in either_case("no_proxy").unwrap_or_default().split([',', ' ']).filter(|entry| !entry.is_empty()) {
            // There a name includes its subdomains, with or without a leading dot.
            let entry = entry.trim_start_matches("*.").trim_start_matches('.');
            proxy = proxy.bypass(entry)?;
            proxy.bypass.extend(format!("*.{entry}").parse::<NetworkRule>());
        }
        Ok(Some(proxy))
    }

    /// Dials what a [`NetworkRule`] matches directly. This allows nothing.
    pub fn bypass(mut self, rule: impl AsRef<str>) -> Result<Self> {
        self.bypass.push(rule.as_ref().parse()?);
        Ok(self)
    }

    /// Hands the proxy names instead of checked addresses, for a host that cannot resolve outside
    /// names or a proxy that filters by name. Rules about addresses then do not hold for names
    /// without a pin, and the Evidence says so.
    #[must_use]
    pub fn resolves_names(mut self) -> Self {
        self.resolves_names = true;
        self
    }

    /// Whether a connection to `host`, at `address` if that is known, goes through the proxy.
    pub(crate) fn carries(&self, host: &Host, address: Option<IpAddr>, port: u16) -> bool {
        let bypassed = |host: &Host| self.bypass.iter().any(|rule| rule.matches(host, port));
        !bypassed(host) && address.is_none_or(|address| !address.is_loopback() && !bypassed(&address.into()))
    }

    /// Opens a tunnel, and returns it with the server's bytes that came with the proxy's reply.
    pub(crate) async fn tunnel(&self, host: &Host, port: u16) -> io::Result<(TcpStream, Vec<u8>)> {
        let opened = self.request(&host.with_port(port)).await;
        opened.map_err(|cause| io::Error::new(cause.kind(), format!("the upstream proxy: {cause}")))
    }

    async fn request(&self, target: &str) -> io::Result<(TcpStream, Vec<u8>)> {
        let mut stream = TcpStream::connect(&self.authority).await?;
        let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{}\r\n", self.authorization);
        stream.write_all(request.as_bytes()).await?;
        let mut reply = Vec::with_capacity(1024);
        while reply.len() < LONGEST_REPLY && stream.read_buf(&mut reply).await? > 0 {
            let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
            let mut response = httparse::Response::new(&mut headers);
            if let httparse::Status::Complete(length) = response.parse(&reply).map_err(io::Error::other)? {
                return match response.code.unwrap_or_default() {
                    200..300 => Ok((stream, reply[length..].to_vec())),
                    code => Err(io::Error::other(format!("it answered CONNECT with status {code}"))),
                };
            }
        }
        Err(io::Error::other("it gave no complete answer to CONNECT"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_variables_say_what_goes_through_the_proxy() {
        let proxy = UpstreamProxy::from_variables(|name| match name {
            "HTTPS_PROXY" => Some("proxy.test:3128".to_owned()),
            "no_proxy" => Some("localhost, .corp.test,10.0.0.0/8,::1".to_owned()),
            _ => None,
        });
        let proxy = proxy.unwrap().unwrap();
        let carries = |host: &str, address: &str| proxy.carries(&host.parse().unwrap(), address.parse().ok(), 443);
        assert_eq!(proxy.authority, "proxy.test:3128");
        assert!(carries("a.test", "192.0.2.1") && carries("notcorp.test", ""));
        assert!(!carries("corp.test", "") && !carries("git.corp.test", "192.0.2.1"));
        assert!(!carries("a.test", "10.1.2.3") && !carries("a.test", "127.0.0.1"));
        assert!(UpstreamProxy::from_variables(|_| Some(String::new())).unwrap().is_none());
    }
}
