use crate::json::Bounds;

const RECORD_BYTES: usize = 256 << 20;

/// Bounds on hostile or accidental input. Passing one refuses the Source at once.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ReadLimits {
    pub(super) record_bytes: usize,
    pub(super) bounds: Bounds,
    pub(super) string_bytes: usize,
    pub(super) held_bytes: usize,
    pub(super) decompressed_bytes: u64,
    pub(super) diagnostics: u64,
}

impl Default for ReadLimits {
    fn default() -> Self {
        Self {
            record_bytes: RECORD_BYTES,
            bounds: Bounds::DEFAULT,
            string_bytes: RECORD_BYTES / 4,
            held_bytes: RECORD_BYTES * 4,
            decompressed_bytes: 16 << 30,
            diagnostics: 1000,
        }
    }
}

impl ReadLimits {
    /// The default limits.
    pub fn new() -> Self {
        Self::default()
    }

    /// The size of one record: a line, an item of the root array, or a whole document.
    /// 256 MiB by default, and at most 1 GiB.
    ///
    /// More than the default also raises, in proportion, the other limits on memory: 64 MiB for one string, 8,388,608
    /// keys and values in a record, of which an object is eight, and 1 GiB for what a reader
    /// [holds](super::Output::hold) across records.
    #[must_use]
    pub fn record_bytes(self, bytes: usize) -> Self {
        let scale = bytes.max(RECORD_BYTES);
        Self {
            record_bytes: bytes.min(1 << 30),
            bounds: Bounds { values: scale / (RECORD_BYTES / Bounds::DEFAULT.values), ..self.bounds },
            string_bytes: scale / 4,
            held_bytes: scale.saturating_mul(4),
            ..self
        }
    }

    /// The nesting of arrays and objects in a record. 128 by default, and at most 512.
    #[must_use]
    pub fn depth(self, depth: usize) -> Self {
        Self { bounds: Bounds { depth: depth.min(512), ..self.bounds }, ..self }
    }

    /// What a compressed Source may expand to. 16 GiB by default.
    #[must_use]
    pub fn decompressed_bytes(self, bytes: u64) -> Self {
        Self { decompressed_bytes: bytes, ..self }
    }

    /// How many diagnostics of each severity are spelt out for one Source; one more then gives the
    /// number of the rest. 1,000 by default. This limit refuses nothing.
    #[must_use]
    pub fn diagnostics(self, count: u64) -> Self {
        Self { diagnostics: count.max(1), ..self }
    }
}

/// How to read a Source.
#[derive(Debug, Clone)]
pub struct ReadOptions {
    pub(crate) format: Option<String>,
    pub(super) lossless: bool,
    pub(super) target: Option<String>,
    pub(super) limits: ReadLimits,
}

impl Default for ReadOptions {
    fn default() -> Self {
        Self { format: None, lossless: true, target: None, limits: ReadLimits::default() }
    }
}

impl ReadOptions {
    /// Detects the format, reads losslessly, and has the default limits.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads as this format, without detection.
    #[must_use]
    pub fn format(self, name: impl Into<String>) -> Self {
        Self { format: Some(name.into()), ..self }
    }

    /// Whether to keep what only a writer needs: the original records, token ids and log probabilities,
    /// and a log's bookkeeping records. On by default; turn it off to fill tables.
    #[must_use]
    pub fn lossless(self, lossless: bool) -> Self {
        Self { lossless, ..self }
    }

    /// Names the only format that the runs will be written in. Original records that it cannot use are
    /// then not kept, which saves time, and for a row corpus much memory.
    #[must_use]
    pub fn target(self, name: impl Into<String>) -> Self {
        Self { target: Some(name.into()), ..self }
    }

    /// Replaces the default limits.
    #[must_use]
    pub fn limits(self, limits: ReadLimits) -> Self {
        Self { limits, ..self }
    }
}
