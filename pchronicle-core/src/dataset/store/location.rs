//! Where a Dataset, or a set of Sources, is kept.

#[cfg(feature = "s3")]
mod odd_keys;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use object_store::ObjectStore;
use object_store::memory::InMemory;
use object_store::prefix::PrefixStore;

#[cfg(feature = "s3")]
use crate::dataset::error::{Error, Result};

/// Stands in a listed key for what no request can name: an empty part, `.`, `..` or a control character.
pub(crate) const ODD_KEY_MARK: &str = "\u{fffd}";

/// Where a Dataset is kept. Any path converts into one.
#[derive(Clone)]
pub struct Location(pub(crate) Place);

#[derive(Clone)]
pub(crate) enum Place {
    Folder(PathBuf),
    Objects { url: String, store: Arc<dyn ObjectStore>, prefix: object_store::path::Path },
}

impl Location {
    /// A new place in this process's memory, which lasts as long as its clones do. A Dataset there
    /// answers SQL on files, and writes nothing to disk.
    pub fn memory() -> Self {
        let url = format!("memory://{}", uuid::Uuid::now_v7().simple());
        Self::object_store(url, Arc::new(InMemory::new()), "")
    }

    /// The objects under `prefix` in any object store.
    ///
    /// `url` names the store's root, such as `gs://bucket`, and must be the same in every process.
    /// To hold a Dataset, the store must honour [`PutMode::Create`](object_store::PutMode::Create).
    pub fn object_store(url: impl Into<String>, store: Arc<dyn ObjectStore>, prefix: &str) -> Self {
        let url = url.into().trim_end_matches('/').to_owned();
        let prefix = object_store::path::Path::parse(prefix).unwrap_or_else(|_| prefix.into());
        Self(Place::Objects { url, store, prefix })
    }

    /// The objects under `s3://bucket/prefix`, in S3 or a store that is compatible with it.
    /// It needs the feature `s3`.
    #[cfg(feature = "s3")]
    pub fn s3(url: &str, access: &S3Access) -> Result<Self> {
        let invalid = |reason: String| Error::invalid("S3 location", reason);
        let rest = url.strip_prefix("s3://").unwrap_or_default();
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        if bucket.is_empty() {
            return Err(invalid(format!("{url:?} is not like s3://bucket/prefix")));
        }
        // With both keys given, the client never looks for credentials elsewhere.
        let mut builder = object_store::aws::AmazonS3Builder::new()
            .with_http_connector(odd_keys::Connector)
            .with_bucket_name(bucket)
            .with_access_key_id(&access.key_id)
            .with_secret_access_key(&access.secret)
            .with_region(&access.region);
        if let Some(token) = &access.token {
            builder = builder.with_token(token);
        }
        if let Some(endpoint) = &access.endpoint {
            let parsed = url::Url::parse(endpoint).ok();
            let Some(parsed) = parsed.filter(|url| matches!(url.scheme(), "http" | "https")) else {
                return Err(invalid(format!("the endpoint {endpoint:?} is not an HTTP URL")));
            };
            builder = builder.with_endpoint(endpoint).with_allow_http(parsed.scheme() == "http");
        }
        let store = builder.build().map_err(|error| invalid(error.to_string()))?;
        Ok(Self::object_store(format!("s3://{bucket}"), Arc::new(store), prefix))
    }
}

/// The part of `store` that lies under `prefix`.
pub(crate) fn under(store: &Arc<dyn ObjectStore>, prefix: &object_store::path::Path) -> Arc<dyn ObjectStore> {
    Arc::new(PrefixStore::new(Arc::clone(store), prefix.clone()))
}

impl<P: AsRef<Path>> From<P> for Location {
    fn from(folder: P) -> Self {
        Self(Place::Folder(folder.as_ref().to_owned()))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Place::Folder(folder) => folder.display().fmt(f),
            Place::Objects { url, prefix, .. } if prefix.as_ref().is_empty() => url.fmt(f),
            Place::Objects { url, prefix, .. } => write!(f, "{url}/{prefix}"),
        }
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The keys and the address of an S3-compatible service. It needs the feature `s3`.
///
/// Keys are always explicit: no instance metadata service is ever asked. For other ways to get
/// credentials, build the store yourself and pass it to [`Location::object_store`].
#[cfg(feature = "s3")]
#[derive(Clone)]
pub struct S3Access {
    key_id: String,
    secret: String,
    token: Option<String>,
    region: String,
    endpoint: Option<String>,
}

#[cfg(feature = "s3")]
impl S3Access {
    /// Access to AWS's `us-east-1` with this pair of keys.
    pub fn new(key_id: impl Into<String>, secret: impl Into<String>) -> Self {
        let (key_id, secret) = (key_id.into(), secret.into());
        Self { key_id, secret, token: None, region: "us-east-1".into(), endpoint: None }
    }

    /// Reads `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`, which must be set, and
    /// `AWS_SESSION_TOKEN`, `AWS_REGION` and `AWS_ENDPOINT_URL`, which may be.
    pub fn from_env() -> Result<Self> {
        let get = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let need = |name: &str| get(name).ok_or_else(|| Error::invalid("S3 access", format!("{name} is not set")));
        let mut access = Self::new(need("AWS_ACCESS_KEY_ID")?, need("AWS_SECRET_ACCESS_KEY")?);
        access.token = get("AWS_SESSION_TOKEN");
        access.endpoint = get("AWS_ENDPOINT_URL").or_else(|| get("AWS_ENDPOINT"));
        let region = get("AWS_REGION").or_else(|| get("AWS_DEFAULT_REGION"));
        access.region = region.unwrap_or(access.region);
        Ok(access)
    }

    /// Sets the session token of temporary keys.
    #[must_use]
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.token = Some(token.into());
        self
    }

    /// Sets the region.
    #[must_use]
    pub fn region(mut self, region: impl Into<String>) -> Self {
        self.region = region.into();
        self
    }

    /// Uses the service at this URL in place of AWS.
    #[must_use]
    pub fn endpoint(mut self, url: impl Into<String>) -> Self {
        self.endpoint = Some(url.into());
        self
    }
}

#[cfg(feature = "s3")]
impl fmt::Debug for S3Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("S3Access")
            .field("region", &self.region)
            .field("endpoint", &self.endpoint)
            .finish_non_exhaustive()
    }
}
