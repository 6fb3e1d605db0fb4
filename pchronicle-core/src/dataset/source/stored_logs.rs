//! Presents the logs in an agent's database as the items of a Source.

use std::io::{self, Read};

use super::{Source, SourceItem};
use crate::format::LogStore;

pub(crate) struct StoredLogs {
    path: String,
    store: Result<Box<dyn LogStore>, String>,
    items: Vec<SourceItem>,
}

impl StoredLogs {
    /// Lists the database at `path`. If that fails, its one item is the database itself, which is then set aside.
    pub(crate) fn new(path: String, store: io::Result<Box<dyn LogStore>>) -> Self {
        let listed = store.and_then(|store| {
            let item = |name: &String| Ok(SourceItem::new(format!("{path}/{name}")).version(store.version(name)?));
            Ok((store.names()?.iter().map(item).collect::<io::Result<_>>()?, store))
        });
        match listed {
            Ok((items, store)) => Self { path, store: Ok(store), items },
            Err(error) => Self { items: vec![SourceItem::new(&path)], path, store: Err(error.to_string()) },
        }
    }

    pub(crate) fn items(&self) -> &[SourceItem] {
        &self.items
    }

    fn locate<'a>(&self, item: &'a SourceItem) -> io::Result<(&dyn LogStore, &'a str)> {
        let store = self.store.as_deref().map_err(|cause| io::Error::other(cause.as_str()))?;
        let name = item.path.strip_prefix(&self.path).and_then(|name| name.strip_prefix('/'));
        Ok((store, name.ok_or(io::ErrorKind::NotFound)?))
    }
}

impl Source for StoredLogs {
    fn name(&self) -> String {
        self.path.clone()
    }

    fn list(&self) -> io::Result<Vec<SourceItem>> {
        Ok(self.items.clone())
    }

    fn open(&self, item: &SourceItem) -> io::Result<Box<dyn Read + Send + '_>> {
        let (store, name) = self.locate(item)?;
        Ok(Box::new(io::Cursor::new(store.read(name)?)))
    }

    fn version(&self, item: &SourceItem) -> io::Result<Option<String>> {
        let (store, name) = self.locate(item)?;
        store.version(name).map(Some)
    }
}
