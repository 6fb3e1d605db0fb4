//! Paths below a root, which cannot name anything outside it.

use std::{
    cmp::Ordering,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Any bytes. They are stored as a string if they are UTF-8, and else as an array of numbers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Bytes(pub(crate) Vec<u8>);

impl Bytes {
    pub(crate) fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }
}

impl From<&Path> for Bytes {
    fn from(path: &Path) -> Self {
        Self(path.as_os_str().as_bytes().to_vec())
    }
}

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match std::str::from_utf8(&self.0) {
            Ok(text) => serializer.serialize_str(text),
            Err(_) => self.0.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Stored {
            Text(String),
            Raw(Vec<u8>),
        }
        Ok(Self(match Stored::deserialize(deserializer)? {
            Stored::Text(text) => text.into_bytes(),
            Stored::Raw(bytes) => bytes,
        }))
    }
}

/// Names joined by `/`, none of them empty, `.` or `..`. The empty path is the root.
///
/// Paths sort name by name, so that what lies below one follows it directly.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub(crate) struct RelPath(Bytes);

impl RelPath {
    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        let plain = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&0);
        (bytes.is_empty() || bytes.split(|&byte| byte == b'/').all(plain)).then(|| Self(Bytes(bytes.to_vec())))
    }

    /// The part of `path` that lies below `root`.
    pub(crate) fn below(root: &Path, path: &Path) -> Option<Self> {
        Self::parse(path.strip_prefix(root).ok()?.components().collect::<PathBuf>().as_os_str().as_bytes())
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.0.0
    }

    pub(crate) fn as_path(&self) -> &Path {
        self.0.as_path()
    }

    pub(crate) fn is_root(&self) -> bool {
        self.bytes().is_empty()
    }

    pub(crate) fn names(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.bytes().split(|&byte| byte == b'/').filter(|name| !name.is_empty())
    }

    /// The last name, which for the root is `.`.
    pub(crate) fn name(&self) -> &OsStr {
        OsStr::from_bytes(self.names().next_back().unwrap_or(b"."))
    }

    pub(crate) fn parent(&self) -> Option<Self> {
        let end = self.bytes().iter().rposition(|&byte| byte == b'/').unwrap_or(0);
        (!self.is_root()).then(|| Self(Bytes(self.bytes()[..end].to_vec())))
    }

    /// Appends names that come from a listing, from another `RelPath` or from this program.
    pub(crate) fn join(&self, names: impl AsRef<OsStr>) -> Self {
        let names = names.as_ref().as_bytes();
        let separator: &[u8] = if self.is_root() || names.is_empty() { b"" } else { b"/" };
        Self(Bytes([self.bytes(), separator, names].concat()))
    }

    /// Goes up to the ancestor whose path has so many bytes.
    pub(crate) fn truncate(&mut self, length: usize) {
        self.0.0.truncate(length);
    }

    /// What follows `ancestor`, if this is `ancestor` or lies below it.
    pub(crate) fn after(&self, ancestor: &Self) -> Option<&OsStr> {
        let rest = self.bytes().strip_prefix(ancestor.bytes())?;
        if ancestor.is_root() || rest.is_empty() { Some(rest) } else { rest.strip_prefix(b"/") }.map(OsStr::from_bytes)
    }
}

impl Ord for RelPath {
    fn cmp(&self, other: &Self) -> Ordering {
        let (ours, theirs) = (self.bytes(), other.bytes());
        let rank = |byte: u8| if byte == b'/' { 0 } else { byte };
        // The long start that deep paths share is passed over in large steps.
        let steps = ours.chunks_exact(128).zip(theirs.chunks_exact(128)).take_while(|(one, other)| one == other);
        let shared = 128 * steps.count();
        match ours[shared..].iter().zip(&theirs[shared..]).find(|(one, other)| one != other) {
            Some((&one, &other)) => rank(one).cmp(&rank(other)),
            None => ours.len().cmp(&theirs.len()),
        }
    }
}

impl PartialOrd for RelPath {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<'de> Deserialize<'de> for RelPath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = Bytes::deserialize(deserializer)?;
        Self::parse(&bytes.0)
            .ok_or_else(|| de::Error::custom(format_args!("{:?} does not stay below its root", bytes.as_path())))
    }
}

/// A path in one of a stage's roots, which are numbered from the workspace's 0.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Key {
    pub(crate) root: usize,
    pub(crate) path: RelPath,
}

impl Key {
    pub(crate) fn new(root: usize, path: RelPath) -> Self {
        Self { root, path }
    }

    pub(crate) fn parent(&self) -> Option<Self> {
        Some(Self::new(self.root, self.path.parent()?))
    }

    /// The parent, its parent, and so on up to the root.
    pub(crate) fn ancestors(&self) -> impl Iterator<Item = Self> + use<> {
        std::iter::successors(self.parent(), Self::parent)
    }

    pub(crate) fn join(&self, names: impl AsRef<OsStr>) -> Self {
        Self::new(self.root, self.path.join(names))
    }

    /// Whether this is `ancestor` or lies below it.
    pub(crate) fn is_within(&self, ancestor: &Self) -> bool {
        self.root == ancestor.root && self.path.after(&ancestor.path).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_that_escape_do_not_parse() {
        for path in ["/etc", "../x", "a/../..", "a//b", "a/", ".", "a\0b"] {
            assert!(serde_json::from_value::<RelPath>(path.into()).is_err(), "{path:?}");
        }
    }

    #[test]
    fn what_lies_below_a_path_sorts_right_after_it() {
        let mut paths = ["a.txt", "a/b", "a", "a b", ""].map(|path| RelPath::parse(path.as_bytes()).unwrap());
        paths.sort();
        assert_eq!(paths.each_ref().map(|path| path.as_path().to_str().unwrap()), ["", "a", "a/b", "a b", "a.txt"]);
    }
}
