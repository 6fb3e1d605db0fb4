//! Checking the names that a client asks its server for.

use super::Connection;
use crate::{
    Host,
    inspect::{Asked, Inspector, Malformed},
    ledger::Miss,
    lock,
    relay::Filter,
    session::printable,
};

/// Holds a client to the name that was allowed, or the client of an address to the names that are not denied.
pub(super) struct NameCheck<'a> {
    connection: &'a Connection,
    inspector: Inspector,
    pub(super) refusal: Option<Miss>,
}

impl<'a> NameCheck<'a> {
    pub(super) fn new(connection: &'a Connection) -> Self {
        let inspector = if connection.inspected { Inspector::Undecided } else { Inspector::Opaque };
        Self { connection, inspector, refusal: None }
    }

    /// Clients of `localhost` come by address, under whatever name.
    fn is_by_name(&self) -> bool {
        self.connection.entry.host.name().is_some_and(|name| name != "localhost")
    }

    fn check(&self, Asked { field, name }: Asked) -> Option<Miss> {
        let Connection { entry, session, .. } = self.connection;
        if entry.host.name() == Some(&name) {
            return None;
        }
        let asked = name.parse::<Host>().ok();
        let rule = if self.is_by_name() {
            (asked.as_ref() != Some(&entry.host)).then(|| format!("the {field} differs from {}", entry.host))?
        } else {
            lock(&entry.state).asked = asked.clone();
            entry.objection(&session.shared.policy())?
        };
        let host = asked.map_or_else(|| printable(&name), |host| host.to_string());
        Some(Miss { host, ..entry.miss(rule, None) })
    }
}

impl Filter for NameCheck<'_> {
    fn pass(&mut self, bytes: &mut Vec<u8>) -> bool {
        let Connection { entry, session, .. } = self.connection;
        match self.inspector.feed(bytes) {
            Ok(asked) => self.refusal = asked.into_iter().find_map(|asked| self.check(asked)),
            Err(_) if !self.is_by_name() && session.shared.policy().denied().is_empty() => {
                self.inspector = Inspector::Opaque
            }
            Err(Malformed(what)) => {
                self.refusal = Some(entry.miss(format!("the name cannot be checked in {what}"), None))
            }
        }
        self.refusal.is_none()
    }

    fn skippable(&self) -> u64 {
        self.inspector.skippable()
    }

    fn skip(&mut self, bytes: u64) {
        self.inspector.skip(bytes);
    }
}
