//! The threads on which queries are planned and run.
//!
//! They are not the host's, whose stacks may be too small for a deep query, and whose timers could not
//! fire while an operator works. All queries share the runtime, which is never shut down: an object
//! store keeps its connections on the runtime that opened them.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, LazyLock};

use datafusion::common::{DataFusionError, exec_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::{FutureExt, StreamExt};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{mpsc, oneshot};

use super::failure::classify;
use crate::dataset::error::{Error, Result};

/// Enough for the deepest query that [`complexity`](super::complexity) lets through, in a debug build.
/// Only the pages that are used take memory.
const PLANNER_STACK: usize = 128 << 20;
const WORKER_STACK: usize = 16 << 20;

static RUNTIME: LazyLock<Result<Runtime>> = LazyLock::new(|| {
    let mut builder = Builder::new_multi_thread();
    // Left to itself, Tokio would read the number from the environment.
    builder.worker_threads(std::thread::available_parallelism().map_or(1, usize::from));
    builder.thread_name("pchronicle-sql").thread_stack_size(WORKER_STACK).enable_all().build().map_err(Error::internal)
});

fn panicked() -> DataFusionError {
    exec_datafusion_err!("DataFusion panicked on this query")
}

/// Plans a query on a thread of its own, and starts it. Dropping the future or the stream stops it.
pub(super) async fn start(
    plan: impl Future<Output = Result<(Arc<dyn ExecutionPlan>, TaskContext)>> + Send + 'static,
) -> Result<SendableRecordBatchStream> {
    let runtime = RUNTIME.as_ref().map_err(Error::clone)?;
    let (mut done, started) = oneshot::channel();
    let planner = std::thread::Builder::new().name("pchronicle-plan".into()).stack_size(PLANNER_STACK);
    let work = async move {
        tokio::select! {
            planned = plan => drop(done.send(planned.and_then(|(plan, task)| run(plan, task)))),
            () = done.closed() => {}
        }
    };
    planner.spawn(move || runtime.block_on(work)).map_err(Error::internal)?;
    started.await.unwrap_or_else(|_| Err(classify(panicked())))
}

/// The plan is deep, so it is polled and dropped here, and only batches go to the host.
fn run(plan: Arc<dyn ExecutionPlan>, task: TaskContext) -> Result<SendableRecordBatchStream> {
    let mut batches = execute_stream(plan, Arc::new(task)).map_err(classify)?;
    let (schema, (sender, mut receiver)) = (batches.schema(), mpsc::channel(1));
    tokio::spawn(async move {
        let forward = async {
            while let Ok(room) = sender.reserve().await {
                match AssertUnwindSafe(batches.next()).catch_unwind().await {
                    Ok(Some(Ok(batch))) => room.send(Ok(batch)),
                    Ok(Some(Err(error))) => return room.send(Err(error)),
                    Err(_) => return room.send(Err(panicked())),
                    Ok(None) => return,
                }
            }
        };
        tokio::select! {
            () = forward => {}
            () = sender.closed() => {}
        }
    });
    let received = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
    Ok(Box::pin(RecordBatchStreamAdapter::new(schema, received)))
}
