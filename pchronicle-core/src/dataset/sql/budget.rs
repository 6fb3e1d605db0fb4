//! What one query may still use: its memory, and whether it should go on at all.

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{Array, ArrayRef, AsArray, OffsetSizeTrait};
use arrow::datatypes::DataType;
use datafusion::common::{DataFusionError, Result, exec_err, resources_datafusion_err};
use datafusion::execution::memory_pool::{GreedyMemoryPool, MemoryLimit, MemoryPool, MemoryReservation};

use super::failure::classify;
use crate::dataset::error::Error;

/// The memory limit of a query that is given none.
pub(super) const DEFAULT_MEMORY: usize = 2 << 30;
/// The rows of a batch, unless the limit is small.
pub(super) const BATCH_ROWS: usize = 8192;

/// A memory pool whose first refusal ends the query. Some operators would otherwise carry on by
/// handing what they hold to the next, which buffers it uncounted.
#[derive(Debug)]
pub(super) struct Budget {
    pub(super) limit: usize,
    pool: GreedyMemoryPool,
    is_exceeded: AtomicBool,
    is_stopped: AtomicBool,
}

impl Budget {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, pool: GreedyMemoryPool::new(limit), is_exceeded: false.into(), is_stopped: false.into() }
    }

    /// How many rows a batch has. Operators count their memory between batches, so a small limit needs small ones.
    pub(super) fn batch_rows(&self) -> usize {
        (self.limit >> 18).clamp(64, BATCH_ROWS)
    }

    /// Nobody waits for the query any more.
    pub(super) fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
    }

    /// Fails if the query should not go on.
    pub(super) fn check(&self) -> Result<()> {
        match (self.is_exceeded.load(Relaxed), self.is_stopped.load(Relaxed)) {
            (true, _) => Err(self.exceeded()),
            (_, true) => exec_err!("the query was stopped"),
            _ => Ok(()),
        }
    }

    /// Fails if one allocation outside the pool is over the limit.
    pub(super) fn allow(&self, bytes: usize) -> Result<()> {
        if bytes > self.limit { Err(self.exceeded()) } else { self.check() }
    }

    /// Our error for one of the query's.
    pub(super) fn classify(&self, error: DataFusionError) -> Error {
        match error.find_root() {
            DataFusionError::ResourcesExhausted(_) => Error::MemoryLimit { limit: self.limit },
            _ => classify(error),
        }
    }

    fn exceeded(&self) -> DataFusionError {
        resources_datafusion_err!("the query needs more than {} bytes", self.limit)
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pool.fmt(f)
    }
}

impl MemoryPool for Budget {
    fn name(&self) -> &str {
        "budget"
    }

    fn grow(&self, reservation: &MemoryReservation, additional: usize) {
        self.pool.grow(reservation, additional);
    }

    fn shrink(&self, reservation: &MemoryReservation, shrink: usize) {
        self.pool.shrink(reservation, shrink);
    }

    fn try_grow(&self, reservation: &MemoryReservation, additional: usize) -> Result<()> {
        self.pool.try_grow(reservation, additional).inspect_err(|_| self.is_exceeded.store(true, Relaxed))
    }

    fn reserved(&self) -> usize {
        self.pool.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        self.pool.memory_limit()
    }
}

/// What a value takes beside its text: an offset, or a number.
pub(super) const VALUE_BYTES: usize = 8;

/// The bytes that each row takes once it is copied. Views count in full, though many may share their text.
pub(super) fn row_bytes<'a>(columns: impl IntoIterator<Item = &'a ArrayRef>, rows: usize) -> Vec<usize> {
    let (mut sums, mut fixed) = (vec![0; rows], 0);
    for column in columns {
        fixed += VALUE_BYTES;
        match column.data_type() {
            DataType::Utf8 => add(&mut sums, column.as_string::<i32>().offsets().lengths()),
            DataType::LargeUtf8 => add(&mut sums, column.as_string::<i64>().offsets().lengths()),
            DataType::Binary => add(&mut sums, column.as_binary::<i32>().offsets().lengths()),
            DataType::LargeBinary => add(&mut sums, column.as_binary::<i64>().offsets().lengths()),
            DataType::Utf8View => add(&mut sums, column.as_string_view().lengths().map(|bytes| bytes as usize)),
            DataType::BinaryView => add(&mut sums, column.as_binary_view().lengths().map(|bytes| bytes as usize)),
            DataType::List(_) => add(&mut sums, list_bytes::<i32>(column)),
            DataType::LargeList(_) => add(&mut sums, list_bytes::<i64>(column)),
            DataType::Struct(_) => add(&mut sums, row_bytes(column.as_struct().columns(), rows)),
            other if other.is_primitive() => {}
            _ => fixed += column.to_data().get_slice_memory_size().unwrap_or_default() / rows.max(1),
        }
    }
    add(&mut sums, std::iter::repeat(fixed));
    sums
}

fn add(sums: &mut [usize], more: impl IntoIterator<Item = usize>) {
    sums.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
}

fn list_bytes<O: OffsetSizeTrait>(column: &ArrayRef) -> Vec<usize> {
    let bytes = |items: ArrayRef| match items.data_type().primitive_width() {
        Some(width) => items.len() * width.max(VALUE_BYTES),
        None => row_bytes([&items], items.len()).iter().sum(),
    };
    column.as_list::<O>().iter().map(|items| items.map_or(0, bytes)).collect()
}
