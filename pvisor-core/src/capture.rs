//! Sending canonical events to a sink while the Attempt runs. The journal is the queue, so none is ever dropped.

use std::{sync::Arc, time::Duration};

use bundle::{Bundle, EventSink, Recorder};
use tokio::{sync::oneshot, task::JoinSet};

const PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub(crate) struct Capture {
    sink: Arc<dyn EventSink>,
    grace: Duration,
    stop: oneshot::Sender<()>,
    task: JoinSet<()>,
}

impl Capture {
    pub(crate) fn start(recorder: Recorder, sink: Arc<dyn EventSink>, grace: Duration) -> Self {
        let (stop, mut stopped) = oneshot::channel();
        let mut task = JoinSet::new();
        let live_sink = Arc::clone(&sink);
        task.spawn(async move {
            let mut pause = PAUSE;
            while tokio::time::timeout(pause, &mut stopped).await.is_err() {
                pause = match recorder.deliver(&*live_sink).await {
                    Ok(_) => PAUSE,
                    Err(cause) => {
                        tracing::warn!(%cause, "capture will be tried again");
                        (pause * 2).min(LONGEST_PAUSE)
                    }
                };
            }
        });
        Self { sink, grace, stop, task }
    }

    /// Delivers the rest, for as long as the grace period lasts. What is left stays pending in the Bundle.
    pub(crate) async fn finish(self, bundle: &Bundle) {
        let Self { sink, grace, stop, mut task } = self;
        drop(stop);
        let rest = async {
            task.join_next().await;
            bundle.deliver(&*sink).await
        };
        match tokio::time::timeout(grace, rest).await {
            Ok(Ok(_)) => {}
            Ok(Err(cause)) => tracing::warn!(%cause, "captured events are pending"),
            Err(_) => tracing::warn!("the capture sink is slow, and events are pending"),
        }
        task.shutdown().await;
    }
}
