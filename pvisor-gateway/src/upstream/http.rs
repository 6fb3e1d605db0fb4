//! A provider over HTTPS or HTTP.

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use bundle::exchange::Api;
use http::{HeaderMap, HeaderName, HeaderValue, Response, Uri, header};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use secrecy::{ExposeSecret, SecretString};

use super::{Call, Upstream, pool::Pool};
use crate::{Body, BoxError, Error, Result};

/// A server that speaks any of the four APIs. Clones share their connections.
#[derive(Clone)]
pub struct HttpUpstream {
    origin: Uri,
    host: HeaderValue,
    /// What goes before each path.
    prefix: String,
    /// The URL's path, if the client's `/v1` is to be left out.
    full_path: String,
    unversioned: bool,
    /// Whether the prefix has a version in it.
    has_own_version: bool,
    key: Option<SecretString>,
    key_header: Option<HeaderName>,
    headers: HeaderMap,
    roots: RootCertStore,
    pool: Arc<OnceLock<Arc<Pool>>>,
}

impl HttpUpstream {
    /// `url` is an origin, perhaps with a path that goes before each API's own, such as
    /// `https://api.anthropic.com` or `https://openrouter.ai/api/v1`. A last `/v1` makes no difference.
    ///
    /// A path with a version of its own, such as `/api/paas/v4` or `/v1beta/openai`, takes the place of OpenAI's `/v1`.
    pub fn new(url: &str) -> Result<Self> {
        let invalid = |cause: &str| Error::InvalidUrl { cause: cause.to_owned() };
        let url = url.trim();
        if !url.split_once("://").is_some_and(|(scheme, _)| matches!(&*scheme.to_ascii_lowercase(), "http" | "https")) {
            return Err(invalid("it must start with http:// or https://"));
        }
        let origin: Uri = url.parse().map_err(|cause: http::uri::InvalidUri| invalid(&cause.to_string()))?;
        let authority = origin.authority().filter(|authority| !authority.host().is_empty());
        let authority = authority.ok_or_else(|| invalid("it has no host"))?;
        if authority.as_str().contains('@') || origin.query().is_some() {
            return Err(invalid("it has a password or a query; give the key separately"));
        }
        if authority.port_u16().is_none() && authority.as_str() != authority.host() {
            return Err(invalid("its port is not a number up to 65535"));
        }
        let path = origin.path().trim_end_matches('/');
        if ["/chat/completions", "/v1/messages", "/v1/responses"].iter().any(|endpoint| path.ends_with(endpoint)) {
            return Err(invalid("it names one endpoint; end it at /v1"));
        }
        let last = path.rsplit_once('/').filter(|(_, last)| ["v1", "v1beta", "v1alpha"].contains(last));
        let is_version = |part: &str| {
            part.strip_prefix('v').is_some_and(|rest| {
                let stage = rest.trim_start_matches(|c: char| c.is_ascii_digit());
                stage.len() < rest.len()
                    && (stage.is_empty() || ["alpha", "beta", "."].iter().any(|it| stage.starts_with(it)))
            })
        };
        Ok(Self {
            has_own_version: !path.ends_with("/v1") && path.split('/').any(is_version),
            host: authority.as_str().parse().map_err(|_| invalid("its host is not valid"))?,
            prefix: last.map_or(path, |(prefix, _)| prefix).to_owned(),
            full_path: path.to_owned(),
            unversioned: false,
            key: None,
            key_header: None,
            headers: HeaderMap::new(),
            roots: RootCertStore::empty(),
            pool: Arc::default(),
            origin,
        })
    }

    /// The real key, which goes into the header that each API prescribes. White space around it is dropped,
    /// and an empty one is none. No `Debug` output or error shows it.
    #[must_use]
    pub fn key(self, key: impl Into<String>) -> Self {
        let key = SecretString::from(key.into());
        Self { key: Some(key.expose_secret().trim()).filter(|key| !key.is_empty()).map(Into::into), ..self }
    }

    /// Sends the key in this header for every API: Azure's `api-key`, or `authorization` for a Bearer token.
    pub fn key_header(self, name: &str) -> Result<Self> {
        Ok(Self { key_header: Some(name.parse().map_err(|cause| Error::setting("the key's header", cause))?), ..self })
    }

    /// Sets a header on every call, in place of the client's. It is not treated as a secret.
    pub fn header(mut self, name: &str, value: &str) -> Result<Self> {
        let what = || format!("the header `{name}`");
        let name: HeaderName = name.parse().map_err(|cause| Error::setting(what(), cause))?;
        self.headers.insert(name, value.parse().map_err(|cause| Error::setting(what(), cause))?);
        Ok(self)
    }

    /// Puts the URL's path in place of the client's `/v1`, for a server that has no version in its paths.
    #[must_use]
    pub fn unversioned(self) -> Self {
        Self { unversioned: true, ..self }
    }

    /// Also trusts these certificate authorities, in PEM. Mozilla's are built in.
    pub fn trust(mut self, pem: &[u8]) -> Result<Self> {
        let before = self.roots.len();
        for certificate in CertificateDer::pem_slice_iter(pem) {
            let certificate = certificate.map_err(|cause| Error::setting("a certificate", cause))?;
            self.roots.add(certificate).map_err(|cause| Error::setting("a certificate", cause))?;
        }
        if self.roots.len() == before {
            return Err(Error::setting("the PEM", "it holds no certificate"));
        }
        Ok(Self { pool: Arc::default(), ..self })
    }

    fn authorize(&self, api: Api, headers: &mut HeaderMap) -> Result<(), BoxError> {
        let Some(key) = self.key.as_ref().map(ExposeSecret::expose_secret) else {
            return Ok(());
        };
        let name = self.key_header.clone().unwrap_or(match api {
            Api::Anthropic => HeaderName::from_static("x-api-key"),
            Api::Gemini => HeaderName::from_static("x-goog-api-key"),
            _ => header::AUTHORIZATION,
        });
        let value = if name == header::AUTHORIZATION { format!("Bearer {key}").try_into() } else { key.try_into() };
        let mut value: HeaderValue = value.map_err(|_| "its key has a character that no header can hold")?;
        value.set_sensitive(true);
        headers.insert(name, value);
        Ok(())
    }
}

#[async_trait]
impl Upstream for HttpUpstream {
    async fn send(&self, call: Call) -> Result<Response<Body>, BoxError> {
        let mut request = call.request;
        let unversioned = self.unversioned || (self.has_own_version && matches!(call.api, Api::Chat | Api::Responses));
        if unversioned || !self.prefix.is_empty() {
            let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
            let target = match target[1..].find('/').filter(|_| unversioned) {
                Some(version) => format!("{}{}", self.full_path, &target[version + 1..]),
                None => format!("{}{target}", self.prefix),
            };
            *request.uri_mut() = target.parse()?;
        }
        let headers = request.headers_mut();
        headers.insert(header::HOST, self.host.clone());
        headers.extend(self.headers.clone());
        self.authorize(call.api, headers)?;
        let pool = match self.pool.get() {
            Some(pool) => pool,
            None => {
                let pool = Pool::new(self.origin.clone(), self.roots.clone())?;
                self.pool.get_or_init(|| pool)
            }
        };
        pool.send(request).await
    }

    fn secrets(&self) -> Vec<String> {
        self.key.iter().map(|key| key.expose_secret().to_owned()).collect()
    }
}

impl std::fmt::Debug for HttpUpstream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HttpUpstream").field("host", &self.host).field("key", &self.key).finish_non_exhaustive()
    }
}
