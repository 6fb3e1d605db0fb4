//! Knows each spelling of a token count, and which counts include which.

use super::{JsonView, sum};
use crate::transcript::Usage;

/// What a member of a usage object counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Count {
    /// The input, with its cached tokens.
    Prompt,
    /// The input, which leaves out [`ReadBeside`](Self::ReadBeside) and [`WrittenBeside`](Self::WrittenBeside).
    Input,
    /// The part of the prompt that no cache had.
    Uncached,
    /// Results of the provider's tools, which it reads on top of the prompt.
    ToolInput,
    ReadBeside,
    WrittenBeside,
    ReadWithin,
    WrittenWithin,
    WrittenShort,
    WrittenLong,
    Output,
    /// Reasoning, as a part of the output.
    Reasoning,
    /// Reasoning, on top of the output.
    Thoughts,
    Total,
}

use Count::*;

enum Member {
    Number(Count),
    /// An object of further counts.
    Details,
    /// opencode's `cache`, with `read` and `write`.
    Cache,
}

fn member(key: &str) -> Option<Member> {
    // One spelling for snake case and camel case.
    let (mut plain, mut length) = ([0; 32], 0);
    for byte in key.bytes().filter(|byte| *byte != b'_') {
        *plain.get_mut(length)? = byte.to_ascii_lowercase();
        length += 1;
    }
    Some(Member::Number(match &plain[..length] {
        b"prompttokens" | b"prompttokencount" => Prompt,
        b"inputtokens" | b"input" => Input,
        b"promptcachemisstokens" => Uncached,
        b"tooluseprompttokencount" | b"tool" | b"citationtokens" => ToolInput,
        b"cachereadinputtokens" | b"cacheread" => ReadBeside,
        b"cachecreationinputtokens" | b"cachewrite" => WrittenBeside,
        // Bedrock's, and Codex's for the same tokens as a part of the input.
        b"cachewriteinputtokens" if key.contains('_') => WrittenWithin,
        b"cachewriteinputtokens" => WrittenBeside,
        b"cachedtokens" | b"cachedinputtokens" | b"cachedcontenttokencount" | b"cached" => ReadWithin,
        b"promptcachehittokens" | b"numcachedtokens" | b"cachereadtokens" => ReadWithin,
        b"cachewritetokens" | b"cachecreationtokens" => WrittenWithin,
        b"ephemeral5minputtokens" | b"ttl30mtokens" => WrittenShort,
        b"ephemeral1hinputtokens" | b"ttl12htokens" => WrittenLong,
        b"completiontokens" | b"outputtokens" | b"candidatestokencount" | b"responsetokencount" | b"output" => Output,
        b"reasoningtokens" | b"thinkingtokens" | b"reasoningoutputtokens" | b"reasoning" => Reasoning,
        b"thoughtstokencount" | b"thoughts" => Thoughts,
        b"totaltokens" | b"totaltokencount" | b"total" => Total,
        b"cache" => return Some(Member::Cache),
        b"cachecreation" => return Some(Member::Details),
        name if name.ends_with(b"tokensdetails") || name.ends_with(b"tokendetails") => return Some(Member::Details),
        _ => return None,
    }))
}

/// The counts of a usage object, as they are given.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Counts {
    given: [Option<u64>; Total as usize + 1],
    /// Gemini leaves out a count that is zero.
    omits_zeros: bool,
}

impl Counts {
    /// `other` is given each member that is no count.
    pub(super) fn read<'a, J: JsonView<'a>>(usage: J, mut other: impl FnMut(&str, J)) -> Self {
        let mut counts = Self::default();
        usage.for_each_member(|key, value| match member(key) {
            Some(Member::Number(count)) => {
                counts.omits_zeros |= key.ends_with("ount");
                counts.note(count, value);
            }
            Some(Member::Details) => counts.read_details(value, 2),
            Some(Member::Cache) => value.for_each_member(|key, value| match key {
                "read" => counts.note(ReadBeside, value),
                "write" => counts.note(WrittenBeside, value),
                _ => {}
            }),
            None => other(key, value),
        });
        counts
    }

    fn read_details<'a>(&mut self, details: impl JsonView<'a>, depth: u8) {
        details.for_each_member(|key, value| match member(key) {
            Some(Member::Number(ReadWithin | ReadBeside)) => self.note(ReadWithin, value),
            Some(Member::Number(WrittenWithin | WrittenBeside)) => self.note(WrittenWithin, value),
            Some(Member::Number(count @ (WrittenShort | WrittenLong | Reasoning))) => self.note(count, value),
            Some(Member::Details) if depth > 1 => self.read_details(value, depth - 1),
            _ => {}
        });
    }

    /// A server that spells a count twice may fill only one.
    fn note<'a>(&mut self, count: Count, value: impl JsonView<'a>) {
        self.given[count as usize] = self.get(count).max(value.as_count());
    }

    fn get(&self, count: Count) -> Option<u64> {
        self.given[count as usize]
    }

    /// Takes later totals. A zero there is a filler, unless the input has moved to a cache.
    pub(super) fn update(&mut self, later: Self) {
        let is_cached_now =
            [ReadBeside, WrittenBeside].iter().any(|count| later.get(*count) > self.get(*count).or(Some(0)));
        if later.given.iter().any(|count| *count > Some(0)) {
            self.given[Total as usize] = None;
        }
        for (at, (held, given)) in self.given.iter_mut().zip(later.given).enumerate() {
            let is_filler = given == Some(0) && !(at == Input as usize && is_cached_now);
            *held = if is_filler { held.or(given) } else { given.or(*held) };
        }
        self.omits_zeros |= later.omits_zeros;
    }

    /// A total that comes with no other count.
    pub(super) fn bare_total(&self) -> u64 {
        self.get(Total).filter(|_| self.usage().is_none()).unwrap_or(0)
    }

    pub(super) fn usage(&self) -> Option<Usage> {
        let (total, by_kind) = (self.get(Total), sum(self.get(WrittenShort), self.get(WrittenLong)));
        let read = self.get(ReadBeside).max(self.get(ReadWithin));
        let written = self.get(WrittenBeside).max(self.get(WrittenWithin)).max(by_kind);
        let reasoning = self.get(Reasoning).max(self.get(Thoughts));
        let mut output = sum(self.get(Output), self.get(Thoughts)).or(self.omits_zeros.then_some(0));
        if self.get(Output).is_some() && reasoning > output {
            output = sum(output, reasoning);
        }

        let input = self.get(Prompt).max(self.get(Input)).max(self.get(Uncached).and(sum(self.get(Uncached), read)));
        let with_caches = input.and(sum(input, sum(read, written)));
        let adds_up = |prompt| total.is_some() && output.is_some() && total == sum(prompt, output);
        let is_said_beside =
            self.get(Prompt) < input.max(Some(1)) && sum(self.get(ReadBeside), self.get(WrittenBeside)) > Some(0);
        // The names say which habit a server has, and the numbers overrule them.
        let are_beside = sum(read, written) > input || adds_up(with_caches) || (is_said_beside && !adds_up(input));
        let prompt = if are_beside { with_caches } else { input };
        // No real prompt has no tokens.
        let mut prompt = prompt.and(sum(prompt, self.get(ToolInput))).filter(|prompt| *prompt > 0);
        match (total, prompt) {
            // Some servers leave thinking out of the output, and embeddings have none.
            (Some(total), Some(prompt)) => output = output.max(total.checked_sub(prompt)),
            (Some(total), None) => {
                prompt = output.filter(|it| *it > 0).and_then(|it| total.checked_sub(it)).filter(|it| *it > 0);
            }
            (None, _) => {}
        }
        (prompt.or(output) > Some(0)).then_some(Usage {
            prompt_tokens: prompt,
            completion_tokens: output,
            cached_tokens: read,
            cache_write_tokens: written,
            long_cache_write_tokens: self.get(WrittenLong),
            reasoning_tokens: reasoning,
        })
    }
}
