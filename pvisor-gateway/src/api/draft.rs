//! A reply while it arrives.

use std::collections::BTreeMap;

use bundle::{
    transcript::{Message, Part, Role},
    usage::UsageReport,
};

use super::error_message;
use crate::json::Json;

/// All that the price of a call depends on.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Bill {
    pub(crate) report: UsageReport,
    /// The service tier or speed, unless it is the standard one.
    pub(crate) tier: Option<String>,
    /// The reply says which tier served it, which need not be the one that was asked for.
    pub(crate) tier_is_stated: bool,
    /// The usage came with the reply's end, and is not a running total.
    pub(crate) is_final: bool,
    /// The only count of the output so far is the one with which the stream opened.
    pub(crate) has_opening_count: bool,
    /// Uses of tools that the provider runs.
    pub(crate) uses: BTreeMap<String, u64>,
}

/// The name of a tier that has prices of its own.
pub(super) fn special_tier(tier: Json<'_>) -> Option<String> {
    tier.name().filter(|name| !matches!(name.as_str(), "auto" | "default" | "standard" | "standard_only" | "on_demand"))
}

#[derive(Debug, Default)]
pub(crate) struct Draft {
    pub(crate) id: Option<String>,
    /// The ids of its items, by which a later request can name them.
    pub(crate) item_ids: Vec<String>,
    pub(crate) model: Option<String>,
    pub(crate) error: Option<String>,
    /// The API's end marker has come.
    pub(crate) ended: bool,
    pub(crate) bill: Bill,
    pub(crate) choices: BTreeMap<u64, Choice>,
}

/// A part's place in its message.
pub(super) type Slot = (u64, u64);

#[derive(Debug, Default)]
pub(crate) struct Choice {
    pub(crate) stop_reason: Option<String>,
    pub(super) parts: BTreeMap<Slot, Part>,
    /// Where the call that a stream labels with each index is.
    pub(super) calls: BTreeMap<u64, Slot>,
    /// Input that is arriving for the call in a slot, and replaces what the call began with.
    pub(super) inputs: BTreeMap<Slot, String>,
}

impl Draft {
    pub(crate) fn has_tool_call(&self) -> bool {
        self.choices.values().flat_map(|choice| choice.parts.values()).any(|part| matches!(part, Part::ToolCall { .. }))
    }

    pub(super) fn choice(&mut self, index: u64) -> &mut Choice {
        self.choices.entry(index).or_default()
    }

    pub(super) fn identify(&mut self, id: Json<'_>, model: Json<'_>) {
        self.id = self.id.take().or_else(|| id.name());
        self.model = self.model.take().or_else(|| model.name());
    }

    pub(super) fn served_at(&mut self, tier: Json<'_>) {
        if tier.exists() {
            (self.bill.tier, self.bill.tier_is_stated) = (special_tier(tier), true);
        }
    }

    pub(super) fn fail(&mut self, error: Json<'_>) {
        if error.exists() {
            self.error.get_or_insert_with(|| error_message(error));
        }
    }
}

impl Choice {
    pub(super) fn append_text(&mut self, slot: Slot, more: &str) {
        self.append(slot, more, || Part::text(""));
    }

    pub(super) fn append_reasoning(&mut self, slot: Slot, more: &str) {
        self.append(slot, more, || Part::reasoning(""));
    }

    fn append(&mut self, slot: Slot, more: &str, empty: impl FnOnce() -> Part) {
        if !more.is_empty()
            && let Part::Text { text, .. } | Part::Reasoning { text, .. } = self.parts.entry(slot).or_insert_with(empty)
        {
            text.push_str(more);
        }
    }

    pub(super) fn append_input(&mut self, slot: Slot, more: &str) {
        self.inputs.entry(slot).or_default().push_str(more);
    }

    /// The first free slot after all those of a group.
    pub(super) fn next_slot(&self, group: u64) -> Slot {
        let last = self.parts.range((group, 0)..=(group, u64::MAX)).next_back();
        (group, last.map_or(0, |(slot, _)| slot.1.saturating_add(1)))
    }

    pub(super) fn push(&mut self, group: u64, part: Part) -> Slot {
        let slot = self.next_slot(group);
        self.parts.insert(slot, part);
        slot
    }

    /// Puts `parts` in place of all that a group held.
    pub(super) fn replace(&mut self, group: u64, parts: Vec<Part>) {
        self.parts.extract_if((group, 0)..=(group, u64::MAX), |_, _| true).for_each(drop);
        self.inputs.remove(&(group, 0));
        self.parts.extend((0..).map(|at| (group, at)).zip(parts));
    }

    pub(crate) fn into_message(mut self) -> Message {
        for (slot, input) in self.inputs.into_iter().filter(|(_, input)| !input.is_empty()) {
            match self.parts.get_mut(&slot) {
                Some(Part::ToolCall { arguments, .. }) => *arguments = input,
                Some(Part::Other { data: serde_json::Value::Object(block), .. }) => {
                    block.insert("input".to_owned(), Json::new(&input).value());
                }
                _ => {}
            }
        }
        let said = |part: &Part| !matches!(part, Part::Text { text, .. } if text.is_empty());
        Message::new(Role::Assistant, self.parts.into_values().filter(said).collect())
    }
}
