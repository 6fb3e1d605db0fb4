//! A running query.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::execution::SendableRecordBatchStream;
use futures::future::BoxFuture;
use futures::{FutureExt, Stream, StreamExt};
use tokio::time::Sleep;

use super::budget::Budget;
use super::failure::classify;
use crate::dataset::error::{Error, Result};
use crate::dataset::progress::Cancel;

pub(super) struct Limits {
    deadline: Option<(Duration, Pin<Box<Sleep>>)>,
    budget: Arc<Budget>,
    cancelled: BoxFuture<'static, ()>,
}

impl Limits {
    pub(super) fn start(timeout: Option<Duration>, budget: &Arc<Budget>, cancel: &Cancel) -> Self {
        let deadline = timeout.map(|limit| (limit, Box::pin(tokio::time::sleep(limit))));
        Self { deadline, budget: Arc::clone(budget), cancelled: cancel.clone().cancelled().boxed() }
    }

    fn poll_reached(&mut self, context: &mut Context<'_>) -> Option<Error> {
        if self.cancelled.poll_unpin(context).is_ready() {
            return Some(Error::Cancelled);
        }
        let (limit, timer) = self.deadline.as_mut()?;
        // The clock is asked too, since a timer fires only when the runtime gets a turn.
        let late = timer.deadline() <= tokio::time::Instant::now() || timer.poll_unpin(context).is_ready();
        late.then_some(Error::Timeout { timeout: *limit })
    }

    pub(super) async fn guard<T>(&mut self, mut work: impl Future<Output = Result<T>> + Unpin) -> Result<T> {
        poll_fn(|context| match self.poll_reached(context) {
            Some(error) => Poll::Ready(Err(error)),
            None => work.poll_unpin(context),
        })
        .await
    }
}

impl Drop for Limits {
    fn drop(&mut self) {
        self.budget.stop();
    }
}

/// The rows of a [`Query`](crate::Query), batch by batch. Text columns are always plain `Utf8`.
/// The first error ends it, and dropping it stops the query.
#[must_use]
pub struct QueryStream {
    schema: SchemaRef,
    batches: Option<SendableRecordBatchStream>,
    limits: Limits,
}

impl QueryStream {
    pub(super) fn new(batches: SendableRecordBatchStream, limits: Limits) -> Self {
        let fields: Vec<_> = batches.schema().fields().iter().map(|field| plain(field)).collect();
        Self { schema: Arc::new(Schema::new(fields)), batches: Some(batches), limits }
    }

    /// The next batch, or `None` after the last. No batch is lost if this future is dropped.
    pub async fn next(&mut self) -> Option<Result<RecordBatch>> {
        StreamExt::next(self).await
    }

    /// The columns of the result.
    pub fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }
}

/// A view would keep whole decompressed pages alive, and not every consumer of Arrow knows views.
pub(super) fn plain(field: &Field) -> Field {
    let data_type = match field.data_type() {
        DataType::Utf8View | DataType::LargeUtf8 => DataType::Utf8,
        DataType::Dictionary(_, values) if values.is_string() => DataType::Utf8,
        DataType::BinaryView => DataType::Binary,
        other => other.clone(),
    };
    field.clone().with_data_type(data_type)
}

pub(super) fn cast_batch(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let columns = batch.columns().iter().zip(schema.fields());
    let columns = columns.map(|(column, field)| cast(column, field.data_type()));
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    columns
        .collect::<Result<_, _>>()
        .and_then(|columns| RecordBatch::try_new_with_options(Arc::clone(schema), columns, &options))
        .map_err(|error| classify(error.into()))
}

impl Stream for QueryStream {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = &mut *self;
        let Some(batches) = &mut this.batches else { return Poll::Ready(None) };
        let next = match this.limits.poll_reached(context) {
            Some(error) => Some(Err(error)),
            None => ready!(batches.poll_next_unpin(context))
                .map(|batch| cast_batch(&batch.map_err(|error| this.limits.budget.classify(error))?, &this.schema)),
        };
        if !matches!(next, Some(Ok(_))) {
            this.batches = None;
            this.limits.budget.stop();
        }
        Poll::Ready(next)
    }
}

impl fmt::Debug for QueryStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueryStream").field("schema", &self.schema).finish_non_exhaustive()
    }
}
