//! Names that are never resolved, with their addresses.

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};

use super::{Host, NetworkRuleError, push_new};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "BTreeMap<String, Vec<IpAddr>>")]
pub(super) struct Pins(pub(super) BTreeMap<String, Vec<IpAddr>>);

impl Pins {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add(&mut self, name: &str, address: IpAddr) -> Result<(), NetworkRuleError> {
        let host = Host::parse_within(name, name.trim())?;
        let pinned = host.name().filter(|name| *name != "localhost");
        let pinned =
            pinned.ok_or_else(|| NetworkRuleError::new(name, name, "only a name other than localhost takes a pin"))?;
        push_new(self.0.entry(pinned.to_owned()).or_default(), address.to_canonical());
        Ok(())
    }
}

impl TryFrom<BTreeMap<String, Vec<IpAddr>>> for Pins {
    type Error = NetworkRuleError;

    fn try_from(stored: BTreeMap<String, Vec<IpAddr>>) -> Result<Self, NetworkRuleError> {
        let mut pins = Self::default();
        for (name, addresses) in &stored {
            if addresses.is_empty() {
                return Err(NetworkRuleError::new(name, name, "a pin needs an address"));
            }
            addresses.iter().try_for_each(|address| pins.add(name, *address))?;
        }
        Ok(pins)
    }
}
