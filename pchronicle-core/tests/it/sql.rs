//! Queries, their guards and their limits, and the helpers that need no SQL.

use std::time::Duration;

use bundle::{RunId, Timestamp};
use pchronicle_core::arrow::datatypes::{DataType, TimeUnit};
use pchronicle_core::datafusion::prelude::SessionContext;
use pchronicle_core::{Cancel, Error, RunFilter, Snapshot};
use serde_json::{Value, json};

use crate::fixture::{Fixture, atif, rows, table};

const SCHEMA: &str = include_str!("../../src/dataset/schema.md");
const ENDLESS: &str = "SELECT sum(value % 7) FROM generate_series(1, 1000000000000)";

async fn three_runs() -> (Fixture, Snapshot) {
    let it = Fixture::folder().await;
    for (name, tokens) in [("a", 1), ("b", 2), ("it's 100%", 3)] {
        it.write(&format!("{tokens}.json"), atif(name, tokens));
    }
    let snapshot = it.ingest().await.snapshot;
    (it, snapshot)
}

#[tokio::test]
async fn every_table_has_its_columns_even_when_empty() {
    let snapshot = Fixture::memory().await.dataset.snapshot().await.unwrap();
    for (name, columns) in [
        ("sources", "source_id, path, format, digest, bytes, status"),
        ("diagnostics", "source_id, line, byte_offset, severity, message"),
        (
            "runs",
            "run_key, source_id, run_id, session_id, parent_run_key, parent_relation, parent_step, agent_name, model_name, task, outcome, reward, started_at, finished_at, step_count, prompt_tokens, completion_tokens, cached_tokens, cost_usd, evidence, extra",
        ),
        (
            "steps",
            "run_key, step_id, source, timestamp, model_name, message, reasoning, prompt_tokens, completion_tokens, cached_tokens, cost_usd, is_copied, extra",
        ),
        (
            "tool_calls",
            "run_key, step_id, call_index, tool_call_id, function_name, arguments, result, is_error, duration_ms",
        ),
        ("events", "run_id, attempt_id, seq, timestamp, kind, payload"),
        ("effects", "run_id, attempt_id, tool_call_id, dimension, action, target, state"),
        ("revisions", "revision_id, parents, snapshot_id, kind, recipe, created_at"),
    ] {
        let batches = snapshot.sql(format!("SELECT * FROM {name}")).collect().await.unwrap();
        let found: Vec<_> = batches[0].schema_ref().fields().iter().map(|field| field.name().as_str()).collect();
        assert!(found.join(", ").starts_with(columns) && !found.join(",").contains(",_"), "{found:?}");
        assert_eq!(rows(&snapshot, &format!("DESCRIBE {name}")).await.as_array().unwrap().len(), found.len());
    }
}

#[tokio::test]
async fn the_manual_gives_every_table_with_its_columns_and_their_types() {
    let snapshot = Fixture::memory().await.dataset.snapshot().await.unwrap();
    let mut described = Vec::new();
    for (name, section) in SCHEMA.split("\n# `").skip(1).map(|section| section.split_once('`').unwrap()) {
        let column = |line: &'static str| {
            let (name, rest) = line.strip_prefix("| `")?.split_once("` | ")?;
            let kind = match rest.split(' ').next()? {
                "text" | "JSON" => DataType::Utf8,
                "integer" => DataType::Int64,
                "float" => DataType::Float64,
                "boolean" => DataType::Boolean,
                "time" => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
                other => panic!("{name} has the unknown type {other}"),
            };
            Some((name, kind))
        };
        let schema = snapshot.sql(format!("SELECT * FROM {name}")).stream().await.unwrap().schema();
        let found: Vec<_> = schema.fields().iter().map(|it| (it.name().as_str(), it.data_type().clone())).collect();
        assert_eq!(section.lines().filter_map(column).collect::<Vec<_>>(), found, "{name}");
        described.push(name);
    }
    described.sort_unstable();
    let all = snapshot.sql("SELECT table_name FROM information_schema.tables WHERE table_schema = 'public' ORDER BY 1");
    assert_eq!(all.rows::<String>().await.unwrap(), described);
}

#[tokio::test]
async fn rows_are_read_into_the_callers_types() {
    #[derive(Debug, PartialEq, serde::Deserialize)]
    struct Run {
        started_at: Timestamp,
        prompt_tokens: u32,
        reward: Option<f64>,
    }
    let (_it, snapshot) = three_runs().await;
    let started_at: Timestamp = "2026-01-01T20:00:00Z".parse().unwrap();
    let first = |columns| snapshot.sql(format!("SELECT {columns} FROM runs WHERE session_id = 'a'"));
    let runs = first("*").time_zone("Asia/Tokyo").rows::<Run>().await.unwrap();
    assert_eq!(runs, [Run { started_at, prompt_tokens: 1, reward: None }]);
    let tuples = first("task, 0.1 + 0.2, true").rows::<(String, f64, bool)>().await.unwrap();
    assert_eq!(tuples, [("Task of a".to_owned(), 0.1 + 0.2, true)]);
    assert_eq!(first("started_at").rows::<Timestamp>().await.unwrap(), [started_at]);
    assert_eq!(first("outcome").rows::<Option<String>>().await.unwrap(), [None]);
    let values = first("step_count, NULL AS none, 'NaN'::double AS nan").rows::<Value>().await.unwrap();
    assert_eq!(values, [json!({"step_count": 2, "none": null, "nan": null})]);

    for (error, says) in [
        (first("task, reward").rows::<(String, f64)>().await.unwrap_err(), "column reward: invalid type: null"),
        (first("task, reward").rows::<(String,)>().await.unwrap_err(), "it has 2 columns"),
        (first("task, reward").rows::<String>().await.unwrap_err(), "it has 2 columns"),
        (first("task").rows::<Run>().await.unwrap_err(), "missing field `started_at`"),
        (
            snapshot.sql("SELECT a.task, b.task FROM runs a, runs b").rows::<Value>().await.unwrap_err(),
            "two columns are named task",
        ),
    ] {
        assert!(matches!(error, Error::Row { index: 0, .. }) && error.to_string().contains(says), "{error}");
    }
}

#[tokio::test]
async fn the_librarys_own_values_can_be_bound() {
    let (_it, snapshot) = three_runs().await;
    let run = &snapshot.runs(RunFilter::new().session("a")).await.unwrap()[0];
    let sql = "SELECT session_id FROM runs WHERE run_key = $1 AND started_at = $2 AND source_id = $3 \
               AND step_count = $4 AND (outcome IS NOT DISTINCT FROM $5) AND run_id IS DISTINCT FROM $6";
    let query = snapshot.sql(sql).bind(&run.run_key).bind(run.started_at).bind(run.source_id()).bind(run.step_count);
    assert_eq!(query.bind(&run.outcome).bind(RunId::generate()).rows::<String>().await.unwrap(), ["a"]);
}

#[tokio::test]
async fn sql_that_writes_or_reads_files_is_refused_by_name() {
    let (it, snapshot) = three_runs().await;
    let (secret, out) = (it.write("secret.csv", "a\n1\n"), it.inputs.join("out.csv"));
    let (secret, before) = (secret.display(), it.files().await);
    for sql in [
        "INSERT INTO runs (run_key) VALUES ('x')",
        "UPDATE runs SET task = ''",
        "DELETE FROM runs",
        "DROP TABLE runs",
        "TRUNCATE runs",
        "CREATE TABLE t AS SELECT 1",
        "CREATE VIEW v AS SELECT 1",
        "SELECT * INTO t FROM runs",
        "SET datafusion.catalog.information_schema = false",
        "PREPARE p AS DELETE FROM runs",
        "WITH x AS (SELECT 1) INSERT INTO runs SELECT * FROM runs",
        "EXPLAIN ANALYZE DELETE FROM runs",
        &format!("COPY runs TO '{}'", out.display()),
        &format!("EXPLAIN ANALYZE COPY (SELECT 1) TO '{}'", out.display()),
        "SELECT 1; DROP TABLE runs",
    ] {
        let error = snapshot.sql(sql).collect().await.unwrap_err();
        assert!(matches!(error, Error::NotReadOnly { .. }), "{sql}: {error}");
    }
    for sql in [
        format!("SELECT * FROM '{secret}'"),
        format!("SELECT * FROM \"file://{secret}\""),
        format!("SELECT * FROM read_csv('{secret}')"),
        format!("SELECT (SELECT count(*) FROM '{secret}') FROM runs"),
        format!("DESCRIBE '{secret}'"),
        format!("CREATE EXTERNAL TABLE t STORED AS CSV LOCATION '{secret}'"),
    ] {
        let error = snapshot.sql(&sql).collect().await.unwrap_err();
        assert!(matches!(error, Error::ReadsFiles { .. }), "{sql}: {error}");
    }
    assert!(!out.exists());
    assert_eq!((it.files().await, rows(&snapshot, "SELECT count(*) FROM runs").await), (before, json!([[3]])));
}

#[tokio::test]
async fn a_misspelt_name_gets_the_right_one_suggested() {
    let (_it, snapshot) = three_runs().await;
    for (sql, wrong, right) in [
        ("SELECT promt_tokens FROM steps", "promt_tokens", "prompt_tokens"),
        ("SELECT 1 FROM runs r WHERE r.agent = 'x'", "r.agent", "agent_name"),
        ("SELECT count(*) FROM tool_calls GROUP BY funtion_name", "funtion_name", "function_name"),
        ("SELECT task FROM runs ORDER BY startd_at", "startd_at", "started_at"),
        ("SELECT * FROM toolcalls", "toolcalls", "tool_calls"),
    ] {
        let error = snapshot.sql(sql).collect().await.unwrap_err();
        let (Error::UnknownColumn { name, suggestion, .. } | Error::UnknownTable { name, suggestion, .. }) = &error
        else {
            panic!("{sql}: {error}");
        };
        assert_eq!((name.as_str(), suggestion.as_deref()), (wrong, Some(right)));
        assert!(error.to_string().contains(wrong) && error.to_string().contains(right));
    }
    for nonsense in ["", "SELEC 1", "SELECT 1 +", "SELECT 1; SELECT 2", "SELECT 1 / 0", &"(".repeat(5000)] {
        assert!(matches!(snapshot.sql(nonsense).collect().await, Err(Error::Sql { .. })), "{nonsense}");
    }
}

#[tokio::test]
async fn parameters_are_values_and_never_sql() {
    let (_it, snapshot) = three_runs().await;
    let query =
        || snapshot.sql("SELECT session_id FROM runs WHERE session_id = $1 OR prompt_tokens < $below ORDER BY 1");
    let found = query().bind("it's 100%").bind_named("below", 2).collect().await.unwrap();
    assert_eq!(table(&found), json!([["a"], ["it's 100%"]]));
    assert_eq!(found[0].schema().field(0).data_type(), &DataType::Utf8);
    assert_eq!(table(&query().bind("' OR true --").bind_named("below", 0).collect().await.unwrap()), json!([]));
    for wrong in [query().bind("a"), query().bind("a").bind("b").bind_named("below", 1)] {
        assert!(matches!(wrong.collect().await, Err(Error::Invalid { what: "parameters", .. })));
    }
    let error = snapshot.sql("SELECT 1 FROM runs WHERE task = ?").bind("a").collect().await.unwrap_err().to_string();
    assert!(error.contains("write $1, $2 or $name in place of ?"), "{error}");
    let error =
        snapshot.sql("SELECT 1 FROM runs WHERE reward > $1").bind("high").collect().await.unwrap_err().to_string();
    assert!(error.contains("'high'") && !error.contains("Optimizer"), "{error}");
    let as_text = snapshot
        .sql("SELECT count(*) FROM runs WHERE prompt_tokens < $1 AND started_at > $2")
        .bind("10")
        .bind("2026-01-01");
    assert_eq!(table(&as_text.collect().await.unwrap()), json!([[3]]));
}

#[tokio::test]
async fn a_condition_can_name_a_column_of_using_without_its_table() {
    let (_it, snapshot) = three_runs().await;
    for (join, rows) in [
        ("steps JOIN tool_calls c", 3),
        ("steps s LEFT JOIN tool_calls", 6),
        ("tool_calls RIGHT JOIN (SELECT * FROM steps) s", 6),
    ] {
        let sql = format!(
            "SELECT count(*) FROM {join} USING (run_key, step_id) WHERE STEP_ID > $1 AND run_key IN (SELECT run_key FROM runs)"
        );
        assert_eq!(table(&snapshot.sql(sql).bind(0).collect().await.unwrap()), json!([[rows]]), "{join}");
    }
}

#[tokio::test]
async fn the_manuals_examples_run() {
    let (_it, snapshot) = three_runs().await;
    let blocks = SCHEMA.split("```sql").skip(1).map(|block| block.split("```").next().unwrap());
    let examples: Vec<_> = blocks.flat_map(|block| block.trim().split_terminator(';')).collect();
    assert!(examples.len() >= 4);
    for sql in examples {
        snapshot.sql(sql).collect().await.unwrap_or_else(|error| panic!("{sql}: {error}"));
    }
}

#[tokio::test]
async fn json_columns_can_be_looked_into() {
    let (_it, snapshot) = three_runs().await;
    let sql = "SELECT arguments->>'command' AS a, arguments->'command' AS b, json_get_str(arguments, 'none') AS c, \
               json_length(arguments) AS d FROM tool_calls WHERE arguments->>'command' = 'ls b'";
    assert_eq!(rows(&snapshot, sql).await, json!([["ls b", "\"ls b\"", null, 1]]));
    let kept = rows(&snapshot, "SELECT * EXCLUDE (a) FROM (SELECT 1 AS a, 2 AS b)").await;
    assert_eq!(kept, json!([[2]]));
    let nested = r#"SELECT j->'a'->>0 AS x, (j->'a'->1)::int + 1 AS y FROM (VALUES ('{"a": [1, 2]}')) t(j)"#;
    assert_eq!(rows(&snapshot, nested).await, json!([["1", 3]]));
}

#[tokio::test]
async fn days_and_literals_follow_the_time_zone() {
    let (_it, snapshot) = three_runs().await;
    let sql = "SELECT DISTINCT started_at, date_trunc('day', started_at) AS day, started_at > '2026-01-02' AS later FROM runs";
    assert_eq!(rows(&snapshot, sql).await, json!([["2026-01-01T20:00:00Z", "2026-01-01T00:00:00Z", false]]));
    let tokyo = snapshot.sql(sql).time_zone("Asia/Tokyo").collect().await.unwrap();
    assert_eq!(table(&tokyo), json!([["2026-01-02T05:00:00+09:00", "2026-01-02T00:00:00+09:00", true]]));
    let filtered =
        snapshot.sql("SELECT count(*) FROM steps WHERE timestamp >= '2026-01-02 05:00:05'").time_zone("+09:00");
    assert_eq!(table(&filtered.collect().await.unwrap()), json!([[3]]));
    let dates = "SELECT DISTINCT started_at >= DATE '2026-01-02' AS a, date_trunc('day', started_at) IN (DATE '2026-01-02') AS b, \
                 started_at BETWEEN DATE '2026-01-01' AND DATE '2026-01-02' AS c FROM runs";
    assert_eq!(rows(&snapshot, dates).await, json!([[false, false, true]]));
    let tokyo = snapshot.sql(dates).time_zone("Asia/Tokyo").collect().await.unwrap();
    assert_eq!(table(&tokyo), json!([[true, true, false]]));
    let shifted = "SELECT DISTINCT date_part('hour', started_at AT TIME ZONE 'America/New_York') FROM runs WHERE started_at < now()";
    assert_eq!(rows(&snapshot, shifted).await, json!([[15]]));
    assert!(matches!(snapshot.sql(sql).time_zone("Mars").collect().await, Err(Error::Invalid { .. })));
}

#[tokio::test]
async fn a_run_is_found_by_its_key_in_every_spelling() {
    let (_it, snapshot) = three_runs().await;
    let keys: Vec<_> = snapshot.runs(RunFilter::new()).await.unwrap().into_iter().map(|run| run.run_key).collect();
    let (a, b) = (&keys[0], &keys[1]);
    for (condition, steps) in [
        (format!("run_key = '{a}'"), 2),
        (format!("'{a}' = run_key OR run_key = '{b}'"), 4),
        (format!("run_key = '{a}' OR step_id = 1"), 4),
        (format!("run_key IN ('{a}', '{b}', 'x', 'y', NULL)"), 4),
        (format!("run_key NOT IN ('{a}', 'x', 'y', 'z')"), 4),
        (format!("run_key = '{a}' AND run_key IN ('{b}', 'x', 'y', 'z')"), 0),
        (format!("run_key = '{a}9'"), 0),
        ("run_key = 'é'".to_owned(), 0),
    ] {
        assert_eq!(
            rows(&snapshot, &format!("SELECT count(*) FROM steps WHERE {condition}")).await,
            json!([[steps]]),
            "{condition}"
        );
    }
}

#[tokio::test]
async fn results_stream_and_a_query_can_be_stopped() {
    let (_it, snapshot) = three_runs().await;
    let mut endless = snapshot.sql("SELECT * FROM generate_series(1, 1000000000000)").stream().await.unwrap();
    assert!(endless.next().await.unwrap().unwrap().num_rows() > 0);

    let late = snapshot.sql(ENDLESS).timeout(Duration::from_millis(50)).collect().await;
    assert!(matches!(late, Err(Error::Timeout { .. })));

    let cancel = Cancel::new();
    let mut stream = snapshot.sql(ENDLESS).cancel(&cancel).stream().await.unwrap();
    let (first, ()) = tokio::join!(stream.next(), async {
        tokio::time::sleep(Duration::from_millis(20)).await;
        cancel.cancel();
    });
    assert!(matches!(first, Some(Err(Error::Cancelled))));
    assert!(stream.next().await.is_none());
}

#[tokio::test]
async fn memory_is_limited() {
    let (_it, snapshot) = three_runs().await;
    for hungry in [
        "SELECT count(*) FROM (SELECT DISTINCT value * 7 FROM generate_series(1, 100000000))",
        "SELECT value FROM generate_series(1, 100000000) ORDER BY value % 1000",
        "SELECT value FROM generate_series(1, 100000000)",
    ] {
        let error = snapshot.sql(hungry).memory_limit(2 << 20).collect().await.unwrap_err();
        assert!(matches!(error, Error::MemoryLimit { .. }), "{hungry}: {error}");
    }
    let modest = snapshot.sql("SELECT session_id FROM runs ORDER BY 1 DESC").memory_limit(2 << 20);
    assert_eq!(table(&modest.collect().await.unwrap())[2], json!(["a"]));
}

#[tokio::test]
async fn a_host_joins_two_snapshots_with_its_own_table() {
    let (it, before) = three_runs().await;
    it.write("1.json", atif("a", 50));
    let after = it.ingest().await.snapshot;
    let context = SessionContext::new();
    before.register(&context, "old_").unwrap();
    after.register(&context, "").unwrap();
    context.sql("CREATE TABLE owners (session_id TEXT, owner TEXT) AS VALUES ('a', 'ops')").await.unwrap();
    let sql = "SELECT owner, runs.prompt_tokens - old_runs.prompt_tokens FROM runs JOIN old_runs USING (run_key) \
               JOIN owners ON owners.session_id = runs.session_id";
    assert_eq!(table(&context.sql(sql).await.unwrap().collect().await.unwrap()), json!([["ops", 49]]));
}

#[tokio::test]
async fn the_usual_questions_need_no_sql() {
    let (_it, snapshot) = three_runs().await;
    let noon = "2026-01-01T12:00:00Z".parse().unwrap();
    let count = async |filter| snapshot.runs(filter).await.unwrap().len();
    assert_eq!(count(RunFilter::new().agent("tester").model("small").since(noon)).await, 3);
    assert_eq!((count(RunFilter::new().before(noon)).await, count(RunFilter::new().offset(2).limit(2)).await), (0, 1));

    let run = snapshot.runs(RunFilter::new().session("it's 100%")).await.unwrap().remove(0);
    let trajectory = snapshot.trajectory(&run.run_key).await.unwrap();
    assert_eq!(trajectory.steps[1].tool_calls[0].result_text().unwrap(), "files of it's 100%");
    for unknown in ["nonsense", &format!("{}7", run.run_key), "0123456789abcdef:0"] {
        assert!(matches!(snapshot.trajectory(unknown).await, Err(Error::NotFound { .. })), "{unknown}");
        assert!(matches!(snapshot.totals(unknown).await, Err(Error::NotFound { .. })), "{unknown}");
    }

    let hits = snapshot.search("IT'S 100%", 10).await.unwrap();
    let places: Vec<_> = hits.iter().map(|hit| (hit.step_id, hit.call_index, hit.column.as_str())).collect();
    assert_eq!(places, [(1, None, "message"), (2, Some(0), "arguments"), (2, Some(0), "result")]);
    assert_eq!((&hits[0].run_key, hits[0].excerpt.as_str()), (&run.run_key, "Task of it's 100%"));
    assert_eq!(
        (snapshot.search("T.sk", 10).await.unwrap().len(), snapshot.search("task", 2).await.unwrap().len()),
        (0, 2)
    );
}

#[tokio::test]
async fn a_time_parameter_is_in_the_querys_zone() {
    let it = Fixture::memory().await;
    it.write("a.json", atif("a", 1));
    let snapshot = it.ingest().await.snapshot;
    let query = snapshot.sql("SELECT date_trunc('day', started_at) = date_trunc('day', $1) FROM runs");
    let same_day_in_tokyo: bundle::Timestamp = "2026-01-02T03:00:00Z".parse().unwrap();
    assert_eq!(query.bind(same_day_in_tokyo).time_zone("Asia/Tokyo").rows::<bool>().await.unwrap(), [true]);
}

/// A thousand rows of text, each of 2 KB.
async fn long_messages() -> (Fixture, Snapshot) {
    let it = Fixture::memory().await;
    let step = |n: usize| json!({"step_id": n + 1, "source": "user", "message": format!("{n:04}").repeat(500)});
    let mut run = atif("long", 1);
    run["steps"] = (0..1000).map(step).collect();
    it.write("long.json", run);
    let snapshot = it.ingest().await.snapshot;
    (it, snapshot)
}

/// Queries that nest `n` deep, each in another way.
fn nested(n: usize) -> Vec<String> {
    let chain = |term: &str, between: &str, n: usize| vec![term; n].join(between);
    let ctes = |body: &str, n: usize| {
        let next = (1..n).map(|at| format!(", t{at} AS ({})", body.replace('§', &format!("t{}", at - 1))));
        format!("WITH t0 AS (SELECT step_id x FROM steps){} SELECT x FROM t{}", next.collect::<String>(), n - 1)
    };
    vec![
        format!("SELECT {} AS x FROM steps", chain("step_id", " + ", n)),
        format!("SELECT 1 FROM steps WHERE {}", chain("random() < 2", " OR ", n)),
        format!("SELECT step_id{} AS x FROM steps", "::int::bigint".repeat(n / 2)),
        format!("SELECT NULL::int{}", "[]".repeat(n / 60)),
        chain("SELECT 1, 2", " UNION ALL ", n),
        ctes("SELECT x + 1 AS x FROM § LIMIT 9", n / 2),
    ]
}

#[tokio::test]
async fn sql_that_nests_too_deeply_is_refused() {
    let (_it, snapshot) = three_runs().await;
    let doubling = (1..40).map(|at| format!(", t{at} AS (SELECT * FROM t{0} UNION ALL SELECT * FROM t{0})", at - 1));
    let n = 12_000;
    let others = [
        format!("WITH t0 AS (SELECT 1){} SELECT * FROM t39", doubling.collect::<String>()),
        format!("SELECT {}", vec!["1"; 1100].join("+")),
        format!("SELECT 1 FROM steps{}", ", steps".repeat(n)),
        format!("SELECT 1 FROM steps{}", " JOIN steps USING (step_id)".repeat(n)),
        format!("SELECT {}1{}", "(SELECT ".repeat(n), ")".repeat(n)),
        format!("SELECT {}1{}", "CASE WHEN true THEN ".repeat(n), " END".repeat(n)),
        format!("SELECT NULL::{}int{}", "ARRAY<".repeat(n), ">".repeat(n)),
        format!("{}SELECT 1", "EXPLAIN ".repeat(n)),
    ];
    for sql in nested(n).into_iter().chain(others) {
        let error = snapshot.sql(&sql).collect().await.unwrap_err();
        assert!(error.to_string().contains("over the limit of"), "{sql:.60}: {error:.200}");
    }
    let list: Vec<_> = (0..2000).map(|at| at.to_string()).collect();
    let sql = format!("SELECT count(*) FROM steps WHERE step_id IN ({})", list.join(", "));
    assert_eq!(rows(&snapshot, &sql).await, json!([[6]]));
}

#[tokio::test]
#[ignore = "plans large queries"]
async fn slow_sql_at_the_limits_of_nesting_runs() {
    let (_it, snapshot) = three_runs().await;
    for sql in nested(990) {
        let batches = snapshot.sql(&sql).collect().await.unwrap_or_else(|error| panic!("{sql:.60}: {error:.200}"));
        assert!(batches[0].num_rows() > 0, "{sql:.60}");
    }
}

#[tokio::test]
async fn what_grows_outside_the_pool_is_limited_too() {
    let (_it, snapshot) = long_messages().await;
    let count = |from: &str| format!("SELECT max(length(CAST(x AS VARCHAR))) FROM ({from})");
    for hungry in [
        "SELECT string_agg(b.message, '') x FROM steps a, steps b GROUP BY a.step_id",
        "SELECT array_agg(b.message) x FROM steps a, steps b GROUP BY a.step_id",
        "SELECT string_agg(b.message, '') x FROM steps a, steps b",
        "SELECT array_agg(message) OVER (ORDER BY step_id) x FROM steps",
        "SELECT string_agg(message, '') OVER () x FROM steps",
        "SELECT count(b.message) OVER () || b.message x FROM steps a, steps b",
        "SELECT repeat(message, 1000) x FROM steps",
        "SELECT lpad(message, 1000000000) x FROM steps",
        "SELECT replace(repeat(message, 50), '0', message) x FROM steps",
        "SELECT message || repeat('x', 1000000) x FROM steps",
        "SELECT array_repeat(message, 1000000) x FROM steps",
        "SELECT generate_series(TIMESTAMP '2000-01-01', TIMESTAMP '2100-01-01', INTERVAL '1 second') x",
        "SELECT s || n x FROM (SELECT unnest(range(100000)) n, string_agg(message, '') s FROM steps)",
        "SELECT s || message x FROM (SELECT string_agg(message, '') s FROM steps), steps",
        "WITH RECURSIVE t AS (SELECT 'x' x UNION ALL SELECT x || x FROM t) SELECT x FROM t",
    ] {
        let error = snapshot.sql(count(hungry)).memory_limit(16 << 20).collect().await.err();
        assert!(matches!(error, Some(Error::MemoryLimit { .. })), "{hungry}: {error:?}");
    }
    for unasked in ["SELECT range(1000000000000)", "SELECT array_resize([1], 1000000000000, 0)"] {
        assert!(matches!(snapshot.sql(unasked).collect().await, Err(Error::MemoryLimit { .. })), "{unasked}");
    }
    for (modest, length) in [
        ("SELECT string_agg(message, '') x FROM steps", 2_000_000),
        ("SELECT message x FROM steps ORDER BY message DESC OFFSET 1", 2000),
        ("SELECT replace(message, 'z', repeat('y', 100)) x FROM steps", 2000),
        ("SELECT string_agg(left(message, 4), '') OVER (ORDER BY step_id) x FROM steps", 4000),
        (
            "SELECT array_to_string(array_agg(left(message, 4)) OVER (ORDER BY step_id ROWS 2 PRECEDING), '') x FROM steps",
            12,
        ),
        (
            "SELECT a.message || b.message x FROM steps a JOIN steps b ON a.step_id = b.step_id AND a.message <= b.message",
            4000,
        ),
    ] {
        let lengths = snapshot.sql(count(modest)).memory_limit(16 << 20).rows::<u64>().await;
        assert_eq!(lengths.unwrap_or_else(|error| panic!("{modest}: {error}")), [length]);
    }
}

#[tokio::test]
async fn a_loop_that_gives_no_rows_ends_with_its_query() {
    let (_it, snapshot) = long_messages().await;
    let pairs = "SELECT count(*) FROM generate_series(1, 300000) a, generate_series(1, 300000) b";
    for endless in [
        format!("{pairs} WHERE a.value + b.value < 0"),
        "SELECT count(*) FROM steps a JOIN steps b USING (run_key), steps c WHERE a.message || b.message || c.message LIKE '%z%'".into(),
        "WITH RECURSIVE t AS (SELECT 1 x UNION ALL SELECT x FROM t) SELECT count(*) FROM t".into(),
        "SELECT max(levenshtein(a.message, b.message)) FROM steps a, steps b".into(),
    ] {
        // One for each thread, so that a loop which went on would leave none for the last query.
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            let error = snapshot.sql(&endless).timeout(Duration::from_millis(200)).collect().await.err();
            assert!(matches!(error, Some(Error::Timeout { .. })), "{endless}: {error:?}");
        }
    }
    assert_eq!(rows(&snapshot, "SELECT max(step_id) FROM steps").await, json!([[1000]]));
}
