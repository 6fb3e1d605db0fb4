//! An operator that goes between any two others, to stop a query and to count the memory that they do not.
//!
//! DataFusion counts what sorts, joins and groups keep. It does not count the batches in flight, and a
//! batch of a fixed number of rows can have any size.

use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Literal};
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::coop::make_cooperative;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion::physical_plan::windows::WindowAggExec;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{StreamExt, TryStreamExt, stream};

use super::budget::{BATCH_ROWS, Budget, VALUE_BYTES, row_bytes};

/// The rows in a batch of a join that copies text, since it may copy one long value into each.
const COPYING_JOIN_ROWS: usize = 64;

/// Puts a checkpoint above every operator of a plan that is ready to run.
pub(super) fn insert(plan: Arc<dyn ExecutionPlan>, budget: &Arc<Budget>) -> Result<Arc<dyn ExecutionPlan>> {
    below(Reader::default(), plan, budget)
}

fn below(reader: Reader, plan: Arc<dyn ExecutionPlan>, budget: &Arc<Budget>) -> Result<Arc<dyn ExecutionPlan>> {
    let own = Reader::of(&*plan)?;
    let mut is_first = true;
    let input = plan.map_children(|child| {
        let is_probe = !std::mem::take(&mut is_first);
        below(Reader { is_probe, ..own }, child, budget).map(Transformed::yes)
    });
    let input = input?.data;
    let rows = if own.is_copying_join { COPYING_JOIN_ROWS } else { budget.batch_rows() };
    Ok(Arc::new(Checkpoint { input, reader, rows, budget: Arc::clone(budget) }))
}

/// What the operator above a checkpoint makes of each row.
#[derive(Clone, Copy, Debug, Default)]
struct Reader {
    /// Its largest constant, which it may write into every row.
    constant: usize,
    /// How many further copies of a value its expressions may string together.
    copies: usize,
    is_copying_join: bool,
    /// These rows stream past those that a join holds. A cross join's batches are as long as theirs.
    is_probe: bool,
    is_unnest: bool,
    /// It keeps all its input, and tells the pool nothing.
    keeps_input: bool,
}

impl Reader {
    fn of(plan: &dyn ExecutionPlan) -> Result<Self> {
        let mut reader = Self {
            is_copying_join: plan.name().ends_with("JoinExec")
                && plan.children().iter().any(|side| side.schema().fields().iter().any(|it| is_copied(it.data_type()))),
            is_unnest: plan.is::<UnnestExec>(),
            keeps_input: plan.is::<WindowAggExec>() || plan.downcast_ref().is_some_and(keeps_views),
            ..Self::default()
        };
        let mut note = |expr: &Arc<dyn PhysicalExpr>| {
            if let Some(literal) = expr.downcast_ref::<Literal>() {
                reader.constant = reader.constant.max(literal.value().size() - size_of_val(literal.value()));
            } else if let Some(binary) = expr.downcast_ref::<BinaryExpr>() {
                reader.copies += usize::from(*binary.op() == Operator::StringConcat);
            } else if let Some(call) = expr.downcast_ref::<ScalarFunctionExpr>()
                && ["concat", "concat_ws", "make_array", "array_concat"].contains(&call.name())
            {
                reader.copies += call.args().len().saturating_sub(1);
            }
            Ok(TreeNodeRecursion::Continue)
        };
        plan.apply_expressions(&mut |expr| expr.apply(&mut note))?;
        Ok(reader)
    }

    /// The bytes that the reader needs for each row, given those that the row has.
    fn needs(&self, batch: &RecordBatch, mut bytes: Vec<usize>) -> Vec<usize> {
        let is_list = |column: &&ArrayRef| matches!(column.data_type(), DataType::List(_));
        if self.is_unnest {
            // A row is repeated for each item of its list.
            let copied = batch.columns().iter().filter(|column| !is_list(column) && is_copied(column.data_type()));
            let repeated = row_bytes(copied, batch.num_rows());
            for list in batch.columns().iter().filter(is_list) {
                for (at, items) in list.as_list::<i32>().offsets().lengths().enumerate() {
                    bytes[at] += items * (repeated[at] + VALUE_BYTES * (batch.num_columns() - 1));
                }
            }
        }
        bytes.iter_mut().for_each(|bytes| *bytes = (*bytes + self.constant).saturating_mul(1 + self.copies));
        bytes
    }
}

/// A plain `array_agg` counts the views that it keeps, and not their text.
fn keeps_views(groups: &AggregateExec) -> bool {
    groups.aggr_expr().iter().any(|it| it.fun().name() == "array_agg" && !it.is_distinct() && it.order_bys().is_empty())
}

/// Gives the views of a small batch buffers of their own. A sort or a join counts a whole page of
/// Parquet for each batch that points into it.
fn compact(batch: RecordBatch) -> Result<RecordBatch> {
    let columns = batch.columns().iter().map(|column| match column.as_string_view_opt() {
        Some(views) if views.get_buffer_memory_size() > 2 * (views.total_buffer_bytes_used() + 16 * views.len()) => {
            Arc::new(views.gc())
        }
        _ => Arc::clone(column),
    });
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(batch.schema(), columns.collect(), &options)?)
}

/// Whether repeating a value of this type copies it, however long it is.
fn is_copied(data_type: &DataType) -> bool {
    use DataType::{Binary, LargeBinary, LargeUtf8, Utf8};
    data_type.is_nested() || matches!(data_type, Utf8 | LargeUtf8 | Binary | LargeBinary)
}

#[derive(Clone, Debug)]
struct Checkpoint {
    input: Arc<dyn ExecutionPlan>,
    reader: Reader,
    /// The size of the input's batches.
    rows: usize,
    budget: Arc<Budget>,
}

/// One partition on its way through a checkpoint.
struct Passage {
    reader: Reader,
    budget: Arc<Budget>,
    kept: MemoryReservation,
    /// The most rows of a piece.
    most_rows: usize,
    /// The rows and the bytes since the last full batch. The reader may be gathering them into one.
    rows: usize,
    bytes: usize,
}

impl Passage {
    /// The batch, in pieces that the reader can take within the limit.
    fn pass(&mut self, batch: RecordBatch) -> Result<Vec<RecordBatch>> {
        self.budget.check()?;
        let (bytes, full) = (row_bytes(batch.columns(), batch.num_rows()), self.budget.batch_rows());
        for rows in bytes.chunks(full) {
            (self.rows, self.bytes) = (self.rows + rows.len(), self.bytes + rows.iter().sum::<usize>());
            self.budget.allow(self.bytes)?;
            if self.rows >= full {
                (self.rows, self.bytes) = (0, 0);
            }
        }
        if self.reader.keeps_input {
            self.kept.try_grow(bytes.iter().sum())?;
        }
        if self.reader.is_copying_join {
            let copied = batch.columns().iter().filter(|column| is_copied(column.data_type()));
            let widest = row_bytes(copied, batch.num_rows()).into_iter().max().unwrap_or_default();
            self.budget.allow(widest * COPYING_JOIN_ROWS)?;
        }
        let (mut pieces, mut start, mut size) = (Vec::new(), 0, 0usize);
        for (at, needed) in self.reader.needs(&batch, bytes).into_iter().enumerate() {
            if needed > self.budget.limit {
                self.budget.allow(needed)?;
            }
            size = size.saturating_add(needed);
            if at > start && (size > self.budget.limit / 4 || at - start == self.most_rows) {
                pieces.push(batch.slice(start, at - start));
                (start, size) = (at, needed);
            }
        }
        pieces.push(if start == 0 { batch } else { batch.slice(start, batch.num_rows() - start) });
        if full < BATCH_ROWS { pieces.into_iter().map(compact).collect() } else { Ok(pieces) }
    }
}

impl DisplayAs for Checkpoint {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for Checkpoint {
    fn name(&self) -> &str {
        "Checkpoint"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self { input: children.swap_remove(0), ..Self::clone(&self) }))
    }

    fn execute(&self, partition: usize, mut task: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        if task.session_config().batch_size() != self.rows {
            task = Arc::new(with_batch_size(&task, self.rows));
        }
        let kept = MemoryConsumer::new(self.name()).register(task.memory_pool());
        let (reader, budget) = (self.reader, Arc::clone(&self.budget));
        let most_rows = if reader.is_copying_join && reader.is_probe { COPYING_JOIN_ROWS } else { usize::MAX };
        let mut passage = Passage { reader, budget, kept, most_rows, rows: 0, bytes: 0 };
        let pieces = self.input.execute(partition, task)?.map(move |batch| passage.pass(batch?));
        let batches = pieces.map_ok(|pieces| stream::iter(pieces).map(Ok)).try_flatten();
        Ok(make_cooperative(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches))))
    }
}

fn with_batch_size(task: &TaskContext, rows: usize) -> TaskContext {
    TaskContext::new(
        task.task_id(),
        task.session_id(),
        task.session_config().clone().with_batch_size(rows),
        task.scalar_functions().clone(),
        task.higher_order_functions().clone(),
        task.aggregate_functions().clone(),
        task.window_functions().clone(),
        task.runtime_env(),
    )
}
