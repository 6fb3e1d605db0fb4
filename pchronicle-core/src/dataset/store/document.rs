//! The envelope of every JSON file in a Dataset: a format version, a checksum and the body.

use bundle::Digest;
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::Store;
use crate::dataset::error::{Error, Result};

pub(crate) const FORMAT: &str = "pchronicle-dataset";
const VERSION: u64 = 2;

#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    format: &'a str,
    version: u64,
    /// Of the body's bytes, as they stand in the file.
    blake3: Digest,
    #[serde(borrow)]
    body: &'a RawValue,
}

pub(crate) fn encode(body: &impl Serialize) -> Result<Bytes> {
    let body = serde_json::value::to_raw_value(body).map_err(Error::internal)?;
    let blake3 = Digest::of(body.get().as_bytes());
    let envelope = Envelope { format: FORMAT, version: VERSION, blake3, body: &body };
    let mut bytes = serde_json::to_vec(&envelope).map_err(Error::internal)?;
    bytes.push(b'\n');
    Ok(bytes.into())
}

pub(crate) fn decode<T: DeserializeOwned>(path: &str, bytes: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    let damaged = |error| Error::damaged(path, error);
    // The version is read alone, since a later one may lay everything else out differently.
    let Versioned { version: found } = serde_json::from_slice(bytes).map_err(damaged)?;
    if found > VERSION {
        return Err(Error::NewerVersion { path: path.into(), found, supported: VERSION });
    }
    let envelope: Envelope = serde_json::from_slice(bytes).map_err(damaged)?;
    if envelope.format != FORMAT || found == 0 {
        return Err(Error::damaged(path, "it is not a file of a Dataset"));
    }
    if envelope.blake3 != Digest::of(envelope.body.get().as_bytes()) {
        return Err(Error::damaged(path, "it does not match its checksum"));
    }
    serde_json::from_str(envelope.body.get()).map_err(damaged)
}

impl Store {
    /// Reads a JSON file under `data/`, which a commit promised.
    pub(crate) fn document<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let bytes = self.get(path)?.ok_or_else(|| Error::missing(path))?;
        let body = decode(path, &bytes)?;
        if super::seal::name_hash(&bytes) != super::seal::promised_hash(path) {
            return Err(Error::damaged(path, "it does not match the hash in its name"));
        }
        Ok(body)
    }
}
