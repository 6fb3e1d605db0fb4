//! Datasets beside DuckDB and pChronicle 0.3.0: ingest, refresh and five queries, with every answer checked.
//!
//! The cases are `small` (2,000 runs), `large` (20,000) and `commits`. `--duckdb-only` leaves out
//! pChronicle 0.3.0, which takes minutes. The corpus is made once, under the target folder.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use benches::{Result, Samples, Target, memory_mib, peer, report, selected};
use bundle::{AttemptId, Event, EventSink, Identity, Outcome, RunId, lifecycle::Finished};
use pchronicle_core::{
    Dataset, Snapshot, SnapshotRetention,
    arrow::{
        array::{AsArray, RecordBatch},
        datatypes::Int64Type,
    },
};
use serde_json::{Value, json};

const ROUNDS: usize = 3;

#[tokio::main]
async fn main() -> Result {
    if let [_, flag, dataset, corpus] = &std::env::args().collect::<Vec<_>>()[..]
        && flag == "--ingest"
    {
        return ingest_here(dataset, corpus).await;
    }
    for (case, runs) in [("small", 2_000), ("large", 20_000)] {
        if selected(case) {
            compare(runs).await?;
        }
    }
    if selected("commits") {
        small_commits().await?;
    }
    Ok(())
}

/// Each ingest has a new process, so that it has no cache, and its peak memory is its own.
async fn ingest_here(dataset: &str, corpus: &str) -> Result {
    let start = Instant::now();
    let dataset = Dataset::open_or_create(dataset).await?.with_formats(pchronicle_formats::registry());
    let report = dataset.ingest().path(corpus).strict().await?;
    let seconds = start.elapsed().as_secs_f64();
    println!(
        "{}",
        json!({"seconds": seconds, "peak_mib": memory_mib("VmHWM")?, "read": report.added + report.updated})
    );
    Ok(())
}

fn output(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.stdin(Stdio::null()).output()?;
    match output.status.success() {
        true => Ok(output.stdout),
        false => Err(format!("{command:?} failed: {}", String::from_utf8_lossy(&output.stderr)).into()),
    }
}

fn python(script: &str) -> Result<Command> {
    let mut command = Command::new(peer("python3")?);
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("peers").join(script));
    Ok(command)
}

fn number(figures: &Value, name: &str) -> f64 {
    figures[name].as_f64().unwrap_or(f64::NAN)
}

fn check(what: &str, found: f64, truth: f64) -> Result {
    if found == truth { Ok(()) } else { Err(format!("{what}: found {found}, and the truth is {truth}").into()) }
}

/// The corpus, and its true totals.
fn corpus(runs: usize) -> Result<(PathBuf, Value)> {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("corpus-{runs}"));
    let totals = folder.with_extension("json");
    if !totals.exists() {
        fs::write(&totals, output(python("make_corpus.py")?.arg(&folder).args(["--runs", &runs.to_string()]))?)?;
    }
    Ok((folder, serde_json::from_slice(&fs::read(totals)?)?))
}

fn size(path: &Path) -> Result<f64> {
    match path.is_dir() {
        true => fs::read_dir(path)?.map(|entry| size(&entry?.path())).sum(),
        false => Ok(path.metadata()?.len() as f64),
    }
}

/// Changes one letter in every hundredth file, all through the corpus. A second call changes it back.
fn edit_one_percent(corpus: &Path, runs: usize) -> Result {
    for run in (50..runs).step_by(100) {
        let path = corpus.join(format!("{:04}/run-{run:07}.json", run / 1000));
        let text = fs::read_to_string(&path)?;
        let (from, to) = if text.contains("\"task-") { ("\"task-", "\"Task-") } else { ("\"Task-", "\"task-") };
        fs::write(path, text.replace(from, to))?;
    }
    Ok(())
}

async fn compare(runs: usize) -> Result {
    let ((corpus, truth), scratch) = (corpus(runs)?, tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?);
    let ingest = |dataset: &Path, samples: &mut Samples, read: usize| -> Result<f64> {
        let figures = output(Command::new(std::env::current_exe()?).arg("--ingest").args([dataset, &corpus]))?;
        let figures: Value = serde_json::from_slice(&figures)?;
        samples.push(Duration::from_secs_f64(number(&figures, "seconds")));
        check("files read", number(&figures, "read"), read as f64).map(|()| number(&figures, "peak_mib"))
    };
    let (mut full, mut refresh, mut peak, mut stored) = (Samples::default(), Samples::default(), 0f64, 0.0);
    let folder = |round: usize| scratch.path().join(format!("ours-{round}"));
    for round in 0..ROUNDS {
        peak = peak.max(ingest(&folder(round), &mut full, runs)?);
        stored = size(&folder(round))?;
        edit_one_percent(&corpus, runs)?;
        ingest(&folder(round), &mut refresh, runs / 100)?;
        edit_one_percent(&corpus, runs)?;
    }
    let duckdb = output(python("duckdb_baseline.py")?.arg(&corpus).arg(scratch.path().join("duckdb")))?;
    let duckdb: Value = serde_json::from_slice(&duckdb)?;

    let line = |name: &str, unit, ours, peer, target| report(&format!("{runs} runs, {name}"), unit, ours, peer, target);
    let theirs = |name, scale: f64| ("DuckDB", number(&duckdb, name) * scale);
    line("ingest", "ms", full.median_ms(), theirs("import", 1e3), Target::AtMost(1.0 / 3.0));
    line("ingest memory", "MiB", peak, ("the limit", 256.0), Target::AtMost(1.0));
    line("ingest memory", "MiB", peak, theirs("peak_mib", 1.0), Target::None);
    line("stored", "MB", stored / 1e6, theirs("stored_bytes", 1e-6), Target::AtMost(2.5));
    line("refresh of 1%", "ms", refresh.median_ms(), ("a full ingest", full.median_ms()), Target::AtMost(0.1));

    // The Snapshot after the refresh, so that the queries have superseded rows to skip.
    let snapshot = Dataset::open(folder(0)).await?.snapshot().await?;
    let (mut ours_total, mut theirs_total) = (0.0, 0.0);
    for name in ["runs_by_agent", "tokens_by_model", "top_tools", "one_run", "search"] {
        let mut best = f64::INFINITY;
        for _ in 0..ROUNDS {
            let start = Instant::now();
            let rows = query(&snapshot, name, duckdb["session_id"].as_str().unwrap_or_default()).await?;
            best = best.min(start.elapsed().as_secs_f64() * 1e3);
            check_answer(name, &rows, &truth, &duckdb)?;
        }
        line(name, "ms", best, theirs(name, 1e3), if name == "one_run" { Target::AtMost(0.2) } else { Target::None });
        (ours_total, theirs_total) = (ours_total + best, theirs_total + theirs(name, 1e3).1);
    }
    line("five queries", "ms", ours_total, ("DuckDB", theirs_total), Target::AtMost(1.0));
    check(
        "steps",
        sum(&snapshot.sql("SELECT count(message) FROM steps").collect().await?, 0),
        number(&truth, "steps"),
    )?;

    if !std::env::args().any(|argument| argument == "--duckdb-only") {
        let (old, program) = (scratch.path().join("old"), peer("pchronicle")?);
        let start = Instant::now();
        output(Command::new(&program).args(["import", "-o", "storyline", "-f"]).arg(&corpus).arg("-t").arg(&old))?;
        line("ingest", "ms", full.median_ms(), ("pChronicle 0.3.0", start.elapsed().as_secs_f64() * 1e3), Target::None);
        line("stored", "MB", stored / 1e6, ("pChronicle 0.3.0", size(&old)? / 1e6), Target::None);
        let sql = "SELECT count(*) AS n FROM dataset.steps";
        let count = output(Command::new(&program).arg("query").arg(&old).args(["--format", "jsonl", "--sql", sql]))?;
        check("steps in pChronicle 0.3.0", number(&serde_json::from_slice(&count)?, "n"), number(&truth, "steps"))?;
    }
    Ok(())
}

/// The queries of `duckdb_baseline.py`, on our tables.
async fn query(snapshot: &Snapshot, name: &str, session: &str) -> Result<Vec<RecordBatch>> {
    let query = match name {
        "runs_by_agent" => snapshot.sql("SELECT agent_name, count(*) FROM runs GROUP BY 1"),
        "tokens_by_model" => {
            snapshot.sql("SELECT model_name, sum(prompt_tokens), sum(completion_tokens) FROM steps GROUP BY 1")
        }
        "top_tools" => snapshot.sql("SELECT function_name, count(*) FROM tool_calls GROUP BY 1 ORDER BY 2 DESC"),
        "search" => snapshot.sql("SELECT count(*) FROM tool_calls WHERE result LIKE '%Segmentation fault%'"),
        _ => {
            // DuckDB starts from a session id, so finding the run's key is part of our time.
            let keys = snapshot.sql("SELECT run_key FROM runs WHERE session_id = $1").bind(session).collect().await?;
            let sql = "SELECT * FROM steps LEFT JOIN tool_calls USING (run_key, step_id) WHERE steps.run_key = $1 ORDER BY step_id";
            snapshot.sql(sql).bind(keys[0].column(0).as_string::<i32>().value(0))
        }
    };
    Ok(query.collect().await?)
}

fn sum(rows: &[RecordBatch], column: usize) -> f64 {
    rows.iter().flat_map(|batch| batch.column(column).as_primitive::<Int64Type>()).flatten().sum::<i64>() as f64
}

fn check_answer(name: &str, rows: &[RecordBatch], truth: &Value, duckdb: &Value) -> Result {
    match name {
        "runs_by_agent" => check(name, sum(rows, 1), number(truth, "runs")),
        "tokens_by_model" => check(name, sum(rows, 1), number(truth, "prompt_tokens"))
            .and_then(|()| check(name, sum(rows, 2), number(truth, "completion_tokens"))),
        "top_tools" => check(name, sum(rows, 1), number(truth, "tool_calls")),
        "search" => check(name, sum(rows, 0), number(duckdb, "search_hits")),
        _ => check(name, rows.iter().map(RecordBatch::num_rows).sum::<usize>() as f64, number(duckdb, "one_run_rows")),
    }
}

/// Thousands of durable commits of one small Run each: do they, or the queries after them, get slow?
async fn small_commits() -> Result {
    const COMMITS: usize = 3000;
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let dataset = Dataset::open_or_create(scratch.path()).await?;
    let (sink, mut hundreds) = (dataset.event_sink(), vec![Samples::default(); COMMITS / 100]);
    for n in 0..COMMITS {
        let (run, attempt) = (RunId::generate(), AttemptId::generate());
        let created = Event::new(run, attempt, 1, &Identity::new().task(format!("task {n}")))?;
        let events = [created, Event::new(run, attempt, 2, &Finished::new(Outcome::Succeeded, true))?];
        hundreds[n / 100].time(sink.append(&events)).await?;
    }
    let (first, last) = (hundreds[0].median_ms(), hundreds[hundreds.len() - 1].median_ms());
    report(&format!("the last hundred of {COMMITS} commits"), "ms", last, ("the first hundred", first), Target::None);

    let open_and_query = async || -> Result<f64> {
        let mut samples = Samples::default();
        for _ in 0..9 {
            let count = async {
                let snapshot = Dataset::open(scratch.path()).await?.snapshot().await?;
                Ok(sum(&snapshot.sql("SELECT outcome, count(*) FROM runs GROUP BY 1").collect().await?, 1))
            };
            check("runs", samples.time(count).await?, COMMITS as f64)?;
        }
        Ok(samples.median_ms())
    };
    let before = open_and_query().await?;
    dataset.compact().await?;
    dataset.collect_garbage(SnapshotRetention::new().grace(Duration::ZERO)).await?;
    report("open and query after them", "ms", before, ("after compact and gc", open_and_query().await?), Target::None);
    Ok(())
}
