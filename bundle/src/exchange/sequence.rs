//! Lists that repeat earlier lists, stored in space proportional to what is new.
//!
//! Every item that is spelt out or named becomes a numbered node, which remembers the node before it.
//! A stretch that was seen before is then its last node and its length, however long it is, and
//! wherever in the list it now stands.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::Exchange;
use crate::{Digest, Error, Record, Result};

/// Stands before the first item of every list.
const START: u64 = 0;

/// A few bytes can name a long stretch, so a foreign journal could otherwise ask for any amount of memory.
const MAX_ITEMS: u64 = 1 << 22;

/// A list, in terms of the same field of earlier exchanges. A [`Decoder`] reads it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sequence<T> {
    /// The number of the first node that this list makes.
    first: u64,
    spans: Vec<Span<T>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Span<T> {
    /// A new node with a new item.
    New(T),
    /// A new node with the item of this node.
    Again(u64),
    /// The nodes that lead up to the first number, as many as the second.
    Seen(u64, u64),
}

/// Writes [`Sequence`]s. It keeps digests only, never items.
#[derive(Debug, Default)]
#[doc(hidden)]
pub struct Encoder {
    last: u64,
    /// The node that spelt each item out.
    origins: HashMap<Digest, u64>,
    successors: HashMap<(u64, Digest), u64>,
}

impl Encoder {
    /// An encoder that has written nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Encodes the list whose items have these digests. `item` is asked, by position, for each new one.
    pub fn encode<T>(&mut self, digests: &[Digest], mut item: impl FnMut(usize) -> T) -> Sequence<T> {
        let mut sequence = Sequence { first: self.last + 1, spans: Vec::new() };
        let (mut current, mut earlier, mut noted) = (START, HashSet::<Digest>::new(), 0);
        for (at, &digest) in digests.iter().enumerate() {
            if let Some(&node) = self.successors.get(&(current, digest)) {
                match sequence.spans.last_mut() {
                    Some(Span::Seen(last, count)) => (*last, *count) = (node, *count + 1),
                    _ => sequence.spans.push(Span::Seen(node, 1)),
                }
                current = node;
                continue;
            }
            let origin = self.origins.get(&digest).copied();
            let leads_on =
                |node: &u64| digests.get(at + 1).is_some_and(|&next| self.successors.contains_key(&(*node, next)));
            if let Some(node) = origin.filter(leads_on) {
                // A list that repeats itself would jump back at every repeat, in every later list too.
                earlier.extend(&digests[std::mem::replace(&mut noted, at)..at]);
                if !earlier.contains(&digest) {
                    sequence.spans.push(Span::Seen(node, 1));
                    current = node;
                    continue;
                }
            }
            self.last += 1;
            self.successors.insert((current, digest), self.last);
            current = self.last;
            sequence.spans.push(origin.map(Span::Again).unwrap_or_else(|| {
                self.origins.insert(digest, current);
                Span::New(item(at))
            }));
        }
        sequence
    }

    /// How many nodes it remembers.
    pub fn remembered(&self) -> usize {
        self.successors.len()
    }

    /// Makes later lists independent of all earlier ones, as they must be if one of those was not stored.
    pub fn forget(&mut self) {
        *self = Self { last: self.last, ..Self::default() };
    }
}

/// Reads the [`Sequence`]s of one Attempt, in the order of its journal.
#[derive(Debug)]
pub struct Decoder<T> {
    /// Each node's predecessor and item.
    nodes: HashMap<u64, (u64, Arc<T>)>,
}

impl<T> Default for Decoder<T> {
    fn default() -> Self {
        Self { nodes: HashMap::new() }
    }
}

impl<T> Decoder<T> {
    /// A decoder that has read nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// The whole list. It is an error if it refers to a list that this decoder has not read, and the
    /// items that it spells out are then kept for later lists all the same.
    pub fn decode(&mut self, sequence: Sequence<T>) -> Result<Vec<Arc<T>>> {
        let outline = self.outline(sequence)?;
        self.items(&outline)
    }

    /// Reads a list without putting it together, in time proportional to what is new in it.
    #[doc(hidden)]
    pub fn outline(&mut self, sequence: Sequence<T>) -> Result<Outline> {
        let (mut stretches, mut current, mut next, mut fault) = (Vec::new(), START, sequence.first, None);
        for span in sequence.spans {
            let item = match span {
                Span::New(item) => Some(Arc::new(item)),
                Span::Again(node) => {
                    let item = self.nodes.get(&node).map(|(_, item)| Arc::clone(item));
                    fault = fault.or_else(|| item.is_none().then(|| missing(node)));
                    item
                }
                Span::Seen(last, count) => {
                    fault = fault.or_else(|| (!self.nodes.contains_key(&last)).then(|| missing(last)));
                    stretches.push((last, count));
                    current = last;
                    continue;
                }
            };
            self.nodes.extend(item.map(|item| (next, (current, item))));
            stretches.push((next, 1));
            (current, next) = (next, next.wrapping_add(1));
        }
        let length = stretches.iter().fold(0, |length: u64, (_, count)| length.saturating_add(*count));
        fault = fault.or_else(|| (length > MAX_ITEMS).then(|| invalid(format!("it has over {MAX_ITEMS} items"))));
        fault.map_or(Ok(Outline { stretches, length: length as usize }), Err)
    }

    /// The items of a list that this decoder has outlined.
    #[doc(hidden)]
    pub fn items(&self, outline: &Outline) -> Result<Vec<Arc<T>>> {
        let mut items = self.backwards(outline).map(|item| item.cloned()).collect::<Result<Vec<_>>>()?;
        items.reverse();
        Ok(items)
    }

    /// The same items from the last to the first, each found when it is asked for.
    #[doc(hidden)]
    pub fn backwards<'a>(&'a self, outline: &'a Outline) -> impl Iterator<Item = Result<&'a Arc<T>>> + Clone {
        outline.stretches.iter().rev().flat_map(|&(last, count)| {
            (0..count).scan(last, |node, _| {
                let found = self.nodes.get(node).ok_or_else(|| missing(*node));
                Some(found.map(|(before, item)| {
                    *node = *before;
                    item
                }))
            })
        })
    }
}

/// Where a [`Decoder`] keeps the items of one list.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct Outline {
    /// The last node and the length of each stretch.
    stretches: Vec<(u64, u64)>,
    length: usize,
}

impl Outline {
    /// How many items the list has.
    pub fn length(&self) -> usize {
        self.length
    }
}

fn missing(node: u64) -> Error {
    invalid(format!("it refers to item {node}, which is in an event that is missing"))
}

fn invalid(cause: String) -> Error {
    Error::InvalidRecord { kind: Exchange::KIND.to_owned(), cause }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn encode(encoder: &mut Encoder, list: &[u32]) -> Sequence<u32> {
        let digests: Vec<_> = list.iter().map(|item| Digest::of(&item.to_le_bytes())).collect();
        encoder.encode(&digests, |at| list[at])
    }

    /// The most spans that any of the lists needs.
    fn round_trip(lists: impl IntoIterator<Item = Vec<u32>>) -> usize {
        let (mut encoder, mut decoder, mut most) = (Encoder::new(), Decoder::new(), 0);
        for list in lists {
            let sequence = encode(&mut encoder, &list);
            most = most.max(sequence.spans.len());
            assert_eq!(decoder.decode(sequence).unwrap().iter().map(|item| **item).collect::<Vec<_>>(), list);
        }
        most
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn any_lists_come_back(lists in vec(vec(0..5u32, 0..12), 0..12)) {
            round_trip(lists);
        }
    }

    #[test]
    fn a_turn_takes_the_same_space_however_long_the_history() {
        let turns = || (1..200u32).map(|turn| turn * 2);
        assert!(round_trip(turns().map(|end| (0..end).collect())) <= 3, "growing");
        assert!(round_trip(turns().map(|end| (0..end).map(|item| item % 2).collect())) <= 3, "repeating");
        assert!(round_trip(turns().map(|end| [1000 + end].into_iter().chain(0..end).collect())) <= 4, "new opening");
        assert!(round_trip(turns().map(|end| (end.saturating_sub(50)..end).collect())) <= 3, "sliding");
        let both = |end| [(0..end).collect(), (1000..1000 + end).collect()];
        assert!(round_trip(turns().flat_map(both)) <= 3, "interleaved");
    }

    #[test]
    fn a_missing_list_is_an_error_until_the_encoder_forgets_it() {
        let (mut encoder, mut decoder) = (Encoder::new(), Decoder::new());
        encode(&mut encoder, &[1, 2]);
        assert!(decoder.decode(encode(&mut encoder, &[1, 2, 3])).unwrap_err().to_string().contains("missing"));
        encoder.forget();
        assert_eq!(decoder.decode(encode(&mut encoder, &[1, 2, 3, 4])).unwrap().len(), 4);
    }
}
