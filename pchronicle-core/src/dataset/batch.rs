//! Building Arrow batches row by row, and reading them by column name.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryViewBuilder, BooleanArray, BooleanBuilder, Float64Array, Float64Builder,
    Int64Array, Int64Builder, RecordBatch, StringViewArray, StringViewBuilder, TimestampMicrosecondArray,
    TimestampMicrosecondBuilder,
};
use arrow::datatypes::SchemaRef;
use bundle::Timestamp;

use super::error::{Error, Result};
use super::table::{Columns, Kind, schema_of};
use crate::model::Usage;

enum Builder {
    Text(StringViewBuilder),
    Bytes(BinaryViewBuilder),
    Count(Int64Builder),
    Number(Float64Builder),
    Flag(BooleanBuilder),
    Time(TimestampMicrosecondBuilder),
}

/// Rows on their way into a batch. Values are given in the order of the table's columns.
pub(crate) struct Rows {
    schema: SchemaRef,
    builders: Vec<Builder>,
    values: usize,
    next: usize,
    text_bytes: usize,
}

macro_rules! push {
    ($rows:ident, $kind:ident, $value:expr) => {{
        match &mut $rows.builders[$rows.next] {
            Builder::$kind(builder) => builder.append_option($value),
            _ => unreachable!("wrong type for {}", $rows.schema.field($rows.next)),
        }
        $rows.values += 1;
        $rows.next = if $rows.next + 1 == $rows.builders.len() { 0 } else { $rows.next + 1 };
        $rows
    }};
}

impl Rows {
    pub(crate) fn new(columns: Columns) -> Self {
        const BLOCK: u32 = 64 << 10;
        let builder = |(_, kind): &(&str, Kind)| match kind {
            Kind::Name | Kind::Text => Builder::Text(StringViewBuilder::new().with_fixed_block_size(BLOCK)),
            Kind::Bytes => Builder::Bytes(BinaryViewBuilder::new().with_fixed_block_size(BLOCK)),
            Kind::Count => Builder::Count(Int64Builder::new()),
            Kind::Number => Builder::Number(Float64Builder::new()),
            Kind::Flag => Builder::Flag(BooleanBuilder::new()),
            Kind::Time => Builder::Time(TimestampMicrosecondBuilder::new().with_timezone("UTC")),
        };
        let builders = columns.iter().map(builder).collect();
        Self { schema: schema_of(columns), builders, values: 0, next: 0, text_bytes: 0 }
    }

    pub(crate) fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// About how much memory the rows take.
    pub(crate) fn bytes_held(&self) -> usize {
        self.text_bytes + 16 * self.values
    }

    pub(crate) fn text<'a>(&mut self, value: impl Into<Option<&'a str>>) -> &mut Self {
        let value = value.into();
        self.text_bytes += value.map_or(0, str::len);
        push!(self, Text, value)
    }

    pub(crate) fn bytes(&mut self, value: &[u8]) -> &mut Self {
        self.text_bytes += value.len();
        push!(self, Bytes, Some(value))
    }

    pub(crate) fn int(&mut self, value: impl Into<Option<i64>>) -> &mut Self {
        push!(self, Count, value.into())
    }

    pub(crate) fn count(&mut self, value: impl Into<Option<u64>>) -> &mut Self {
        self.int(value.into().map(signed))
    }

    pub(crate) fn number(&mut self, value: Option<f64>) -> &mut Self {
        push!(self, Number, value)
    }

    pub(crate) fn flag(&mut self, value: impl Into<Option<bool>>) -> &mut Self {
        push!(self, Flag, value.into())
    }

    pub(crate) fn time(&mut self, value: impl Into<Option<Timestamp>>) -> &mut Self {
        push!(self, Time, value.into().map(|time| time.unix_micros()))
    }

    /// The four columns from `prompt_tokens` to `cost_usd`.
    pub(crate) fn usage(&mut self, usage: &Usage) -> &mut Self {
        self.count(usage.prompt_tokens).count(usage.completion_tokens).count(usage.cached_tokens);
        self.number(usage.cost_usd)
    }

    pub(crate) fn take(&mut self) -> Result<RecordBatch> {
        let finish = |builder: &mut Builder| -> ArrayRef {
            match builder {
                Builder::Text(builder) => Arc::new(builder.finish()),
                Builder::Bytes(builder) => Arc::new(builder.finish()),
                Builder::Count(builder) => Arc::new(builder.finish()),
                Builder::Number(builder) => Arc::new(builder.finish()),
                Builder::Flag(builder) => Arc::new(builder.finish()),
                Builder::Time(builder) => Arc::new(builder.finish()),
            }
        };
        (self.values, self.text_bytes) = (0, 0);
        let columns = self.builders.iter_mut().map(finish).collect();
        RecordBatch::try_new(Arc::clone(&self.schema), columns).map_err(Error::internal)
    }
}

/// Parquet readers agree on signed integers only.
pub(crate) fn signed(count: u64) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

/// One row of a batch.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    batch: &'a RecordBatch,
    at: usize,
}

pub(crate) fn rows(batch: &RecordBatch) -> impl Iterator<Item = Row<'_>> {
    (0..batch.num_rows()).map(move |at| Row { batch, at })
}

impl<'a> Row<'a> {
    /// The column, unless it is null in this row.
    fn column<A: Array + 'static>(self, name: &str) -> Option<&'a A> {
        let column = self.batch.column_by_name(name).and_then(|column| column.as_any().downcast_ref::<A>());
        debug_assert!(column.is_some(), "no column {name} of that type");
        column.filter(|column| column.is_valid(self.at))
    }

    pub(crate) fn text(self, name: &str) -> Option<&'a str> {
        // Files give views, and query results plain strings.
        match self.batch.column_by_name(name).and_then(|column| column.as_string_opt::<i32>()) {
            Some(plain) => plain.is_valid(self.at).then(|| plain.value(self.at)),
            None => Some(self.column::<StringViewArray>(name)?.value(self.at)),
        }
    }

    /// Whether its file has this column, which one of an earlier version may not.
    pub(crate) fn has(self, name: &str) -> bool {
        self.batch.column_by_name(name).is_some()
    }

    pub(crate) fn string(self, name: &str) -> Option<String> {
        self.text(name).map(str::to_owned)
    }

    pub(crate) fn bytes(self, name: &str) -> &'a [u8] {
        self.column::<arrow::array::BinaryViewArray>(name).map_or(&[], |column| column.value(self.at))
    }

    pub(crate) fn int(self, name: &str) -> Option<i64> {
        Some(self.column::<Int64Array>(name)?.value(self.at))
    }

    pub(crate) fn count(self, name: &str) -> Option<u64> {
        self.int(name)?.try_into().ok()
    }

    pub(crate) fn number(self, name: &str) -> Option<f64> {
        Some(self.column::<Float64Array>(name)?.value(self.at))
    }

    pub(crate) fn flag(self, name: &str) -> Option<bool> {
        Some(self.column::<BooleanArray>(name)?.value(self.at))
    }

    pub(crate) fn time(self, name: &str) -> Option<Timestamp> {
        Timestamp::from_unix_micros(self.column::<TimestampMicrosecondArray>(name)?.value(self.at))
    }

    pub(crate) fn usage(self) -> Usage {
        Usage {
            prompt_tokens: self.count("prompt_tokens"),
            completion_tokens: self.count("completion_tokens"),
            cached_tokens: self.count("cached_tokens"),
            cost_usd: self.number("cost_usd"),
        }
    }

    /// A column that holds an id or a digest, and is never null.
    pub(crate) fn parse<T: std::str::FromStr>(self, name: &str) -> Result<T> {
        let text = self.text(name).unwrap_or_default();
        text.parse().map_err(|_| Error::damaged(format!("column {name}"), format!("it holds {text:?}")))
    }
}

/// The batch with some of its columns replaced.
pub(crate) fn replace(batch: &RecordBatch, with: &RecordBatch) -> Result<RecordBatch> {
    let columns = batch.schema_ref().fields().iter().zip(batch.columns());
    let columns = columns.map(|(field, old)| Arc::clone(with.column_by_name(field.name()).unwrap_or(old)));
    RecordBatch::try_new(batch.schema(), columns.collect()).map_err(Error::internal)
}
