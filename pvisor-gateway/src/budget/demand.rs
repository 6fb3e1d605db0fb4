//! The size of a call, as far as its request shows it.

use super::Charge;
use crate::{api::Request, price::Rates};

/// No model is taken to read more than this, of what a request does not show.
const LONGEST_INPUT: u64 = 1 << 20;
/// What providers add to a prompt that has tools.
const TOOL_PREAMBLE: u64 = 512;
/// About what an image takes, whatever its size in bytes.
const MEDIA_TOKENS: u64 = 2000;
/// The most that an image is taken to cost.
const LARGEST_IMAGE: u64 = 50_000;

/// What a call may need.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Demand {
    /// The most that its input can be.
    pub(crate) input_bound: u64,
    /// What its input probably is.
    pub(crate) input_guess: u64,
    /// It is all text, so an error of the guess says something about the next one.
    pub(super) is_plain: bool,
    pub(crate) cap: Option<u64>,
    pub(crate) lowest_cap: u64,
    pub(crate) copies: u64,
    pub(crate) rates: Rates,
}

impl Demand {
    /// `stored` is the size of the history that the provider keeps, if that is known.
    pub(crate) fn of(request: &Request, stored: u64) -> Self {
        // A token is at least one byte, and a message's JSON is longer than the tokens that frame it.
        let shown = request.text.len() as u64 + if request.tools().is_some() { TOOL_PREAMBLE } else { 0 };
        let media = request.media();
        let hides_input = media.files > 0 || request.hides_input();
        let unseen = if hides_input { LONGEST_INPUT } else { LONGEST_INPUT.min(media.images * LARGEST_IMAGE) };
        let text = guess_tokens(request.text.len().saturating_sub(media.bytes));
        Self {
            input_bound: shown + unseen,
            input_guess: (text + (media.images + media.files) * MEDIA_TOKENS).saturating_add(stored),
            is_plain: unseen == 0,
            cap: request.cap(),
            lowest_cap: request.lowest_cap(),
            copies: request.copies,
            rates: Rates::default(),
        }
    }

    pub(super) fn charge(&self, input: u64, cap: u64) -> Charge {
        let output = cap.saturating_mul(self.copies);
        Charge { tokens: input.saturating_add(output), usd: self.rates.cost(input, output) }
    }

    /// The highest cap that fits into `left` beside `input`.
    pub(super) fn room(&self, left: Charge, input: u64) -> Option<u64> {
        let (tokens, usd) = (left.tokens.checked_sub(input)?, left.usd - self.rates.cost(input, 0));
        let affordable = if self.rates.output > 0.0 { (usd / self.rates.output + 1e-6) as u64 } else { u64::MAX };
        (usd >= 0.0).then(|| tokens.min(affordable) / self.copies.max(1))
    }
}

/// A token for every three bytes, which is more than prose or code takes.
pub(crate) fn guess_tokens(bytes: usize) -> u64 {
    bytes.div_ceil(3) as u64
}
