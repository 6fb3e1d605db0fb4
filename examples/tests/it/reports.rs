//! The `report` and `training` programs.

use std::{fs, path::Path};

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};
use serde_json::{Value, json};

use crate::{
    programs::{example, exits, query, stdout},
    recount::{Rows, ZONE, dataset, history, key, recount, same},
};

/// Runs `report`, and gives the HTML, the Markdown, the CSV and the JSONL.
fn report(dataset: &Path, options: &[&str]) -> [String; 4] {
    let (mut command, forms) = (example("report"), ["html", "markdown", "csv", "jsonl"]);
    let file = |form: &str| dataset.with_file_name(format!("report.{form}"));
    for form in forms {
        command.arg(format!("--{form}")).arg(file(form));
    }
    assert_eq!(stdout(command.arg(dataset).args(options).env("TZ", ZONE)), "");
    forms.map(|form| fs::read_to_string(file(form)).unwrap())
}

fn lines(jsonl: &str) -> Vec<Value> {
    jsonl.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The rows of every table, with its header, and the addresses of the links. Any other markup is a fault.
fn read_markdown(markdown: &str) -> (Vec<Vec<String>>, Vec<String>) {
    let (mut rows, mut links, mut cell) = (Vec::<Vec<String>>::new(), Vec::new(), String::new());
    for event in Parser::new_ext(markdown, Options::all() - Options::ENABLE_SMART_PUNCTUATION) {
        match event {
            Event::Start(Tag::TableHead | Tag::TableRow) => rows.push(Vec::new()),
            Event::Start(Tag::TableCell) => cell.clear(),
            Event::End(TagEnd::TableCell) => rows.last_mut().unwrap().push(cell.clone()),
            Event::Start(Tag::Link { dest_url, .. }) => links.push(dest_url.to_string()),
            Event::Text(text) => cell += &text,
            Event::Start(
                Tag::Heading { .. } | Tag::Paragraph | Tag::Table(_) | Tag::List(None) | Tag::Item | Tag::Strong,
            ) => {}
            Event::End(_) => {}
            other => panic!("{other:?} in {markdown}"),
        }
    }
    (rows, links)
}

/// Whether text such as `$1,234.50`, `12.3M` or `2.5 s` is the figure, to the last digit that it shows.
pub(crate) fn shows(text: &str, figure: &Value) -> bool {
    let Some(figure) = figure.as_f64() else { return figure.is_null() && ["–", "unknown"].contains(&text) };
    let units = [
        ("%", 0.01),
        (" ms", 1.0),
        (" s", 1e3),
        (" min", 6e4),
        (" h", 3.6e6),
        ("K", 1e3),
        ("M", 1e6),
        ("B", 1e9),
        ("", 1.0),
    ];
    let (digits, unit) = units.iter().find_map(|(name, unit)| Some((text.strip_suffix(name)?, unit))).unwrap();
    let last_digit = 0.1f64.powi(digits.split_once('.').map_or(0, |(_, decimals)| decimals.len() as i32));
    digits
        .replace(['$', ','], "")
        .parse::<f64>()
        .is_ok_and(|shown| (shown - figure / unit).abs() <= last_digit * 0.5001)
}

fn check_figures([_, markdown, csv, jsonl]: &[String; 4], expected: &Rows) {
    let found = lines(jsonl);
    assert_eq!(found.iter().map(key).collect::<std::collections::BTreeSet<_>>(), expected.keys().cloned().collect());
    assert_eq!(found.len(), expected.len());
    let mut csv = csv::Reader::from_reader(csv.as_bytes());
    let (header, records) = (csv.headers().unwrap().clone(), csv.records().map(Result::unwrap).collect::<Vec<_>>());
    assert_eq!(records.len(), found.len());
    for (row, record) in found.iter().zip(records) {
        let wanted = &expected[&key(row)];
        // No figure goes unchecked. The links to steps have tests of their own.
        let names = row.as_object().unwrap().keys().filter(|name| !["version", "steps"].contains(&name.as_str()));
        assert_eq!(names.clone().count(), wanted.as_object().unwrap().len(), "{row}");
        names.for_each(|name| {
            assert!(wanted.get(name).is_some_and(|it| same(it, &row[name])), "{name}:\n{row}\n{wanted}")
        });
        for (name, field) in header.iter().zip(&record) {
            let value =
                if field.is_empty() { Value::Null } else { serde_json::from_str(field).unwrap_or(field.into()) };
            assert!(same(&value, &row[name]), "{name} is {field:?} in the CSV: {row}");
        }
    }

    let sections = [
        ("Period", "total"),
        ("Day", "day"),
        ("Harness", "agent"),
        ("Model", "model"),
        ("Tool", "tool"),
        ("Flag", "failure"),
    ];
    #[rustfmt::skip]
    let columns = [
        ("Runs", "runs"), ("Succeeded", "succeeded"), ("Success", "success_rate"), ("Tokens", "tokens"), ("Prompt", "prompt_tokens"),
        ("Cached", "cached_tokens"), ("Completion", "completion_tokens"), ("Tokens known", "token_coverage"), ("Cost", "cost_usd"),
        ("Cost known", "cost_coverage"), ("Calls", "calls"), ("Of calls", "failure_rate"), ("Timed", "timed_calls"),
        ("Median", "median_ms"), ("95th pct.", "p95_ms"), ("Total", "total_ms"), ("Times", "failed_calls"),
    ];
    let (mut section, mut header, mut checked) = ("", Vec::new(), 0);
    for row in read_markdown(markdown).0 {
        if let Some((_, next)) = sections.iter().find(|(heading, _)| row[0] == *heading) {
            (section, header) = (next, row);
            continue;
        }
        let names = if section == "failure" {
            [row[1].clone(), row[2].clone()]
        } else {
            [row[0].replace('–', ""), String::new()]
        };
        let wanted = match names[0].as_str() {
            "period before" => &expected[&["before", "before", ""].map(str::to_owned)],
            name => &expected[&[section, name, &names[1]].map(str::to_owned)],
        };
        let failed = [("Failed", if section == "tool" { "failed_calls" } else { "failed" })];
        for (heading, cell) in header.iter().zip(&row) {
            if let Some((_, name)) = columns.iter().chain(&failed).find(|(known, _)| known == heading) {
                assert!(shows(cell, &wanted[name]), "{heading} is {cell} in the Markdown: {wanted}");
                checked += 1;
            }
        }
    }
    assert!(checked > 100, "{markdown}");
}

#[test]
fn every_figure_matches_an_independent_count_in_the_readers_zone() {
    let (folder, history) = (tempfile::tempdir().unwrap(), history(600));
    let dataset = dataset(folder.path(), &history);
    let expected = recount(&history, None);
    let of_day = |day: &str| &expected[&["day".into(), day.into(), String::new()]];
    assert!(of_day("2026-02-17")["cost_usd"].is_null() && of_day("")["runs"] != 0, "the history has no gaps to show");
    check_figures(&report(&dataset, &[]), &expected);
    // The day before this one has 23 hours.
    check_figures(&report(&dataset, &["--day", "2026-03-09"]), &recount(&history, Some(["2026-03-09", "2026-03-08"])));

    let chosen: Vec<_> = history.iter().filter(|run| run["agent"]["name"] == "reviewer").cloned().collect();
    let [.., jsonl] =
        report(&dataset, &["--filter", "agent_name = 'reviewer'", "--success", "reward = 0", "--time-zone", "+05:45"]);
    let count = |reward: u8| chosen.iter().filter(|run| run["extra"]["reward"] == reward).count();
    let total = &lines(&jsonl)[0];
    assert_eq!(
        json!([total["runs"], total["succeeded"], total["failed"], total["time_zone"]]),
        json!([chosen.len(), count(0), count(1), "+05:45"])
    );
}

pub(crate) const MARKUP: &str =
    "</title></style></div><img src=x onerror=alert(1)><script>alert(2)</script> \"' | ![a](b) **c** `d` \\";

/// Runs of two models, with markup or a formula in every text.
pub(crate) fn hostile() -> Vec<Value> {
    let run = |number: u32| {
        let (text, id) = (format!("=1+1 {MARKUP}"), format!("{MARKUP}{number}"));
        json!({"schema_version": "ATIF-v1.7", "session_id": id, "extra": {"task": text, "outcome": text, "reward": number % 2},
        "agent": {"name": text, "version": text, "model_name": format!("{text}{}", number % 2)},
        "steps": [{"step_id": 1, "source": "user", "message": format!("{text}\u{202e}\x1b[2J")}, {
            "step_id": 2, "source": "agent", "timestamp": "2026-01-01T00:00:00Z", "message": text, "reasoning_content": text,
            "tool_calls": [{"tool_call_id": id, "function_name": text, "arguments": {MARKUP: text}}],
            "observation": {"results": [{"source_call_id": id, "content": "@SUM(A1) <b>failed</b>", "extra": {"is_error": true}}]},
        }]})
    };
    (0..4).map(run).collect()
}

pub(crate) fn hostile_models() -> [String; 2] {
    [0, 1].map(|number| format!("=1+1 {MARKUP}{number}"))
}

#[test]
fn markup_stays_text_and_no_cell_is_a_formula() {
    let folder = tempfile::tempdir().unwrap();
    let (dataset, models) = (dataset(folder.path(), &hostile()), hostile_models());
    for options in
        [&["--pages", "my (runs)"][..], &["--pages", "my (runs)", "--compare", "model", &models[0], &models[1]]]
    {
        let [html, markdown, csv, jsonl] = report(&dataset, options);
        assert!(html.contains("onerror") && ["<img", "<script", "<b>failed"].iter().all(|tag| !html.contains(tag)));
        let (rows, links) = read_markdown(&markdown);
        assert!(rows.concat().contains(&format!("=1+1 {MARKUP}")), "{markdown}");
        assert_eq!(links.len(), 4);
        for link in links {
            let file = link.replace("my%20%28runs%29", "my (runs)");
            let page = fs::read_to_string(folder.path().join(file.trim_end_matches("#step-2"))).unwrap();
            assert!(page.contains("id=\"step-2\"") && page.contains("\\u{202e}\\x1b[2J") && !page.contains("<img"));
        }
        let fields: Vec<_> = csv::Reader::from_reader(csv.as_bytes()).records().map(Result::unwrap).collect();
        let fields: Vec<_> = fields.iter().flatten().filter(|field| field.parse::<f64>().is_err()).collect();
        assert!(fields.contains(&format!("'=1+1 {MARKUP}").as_str()));
        assert!(fields.iter().all(|field| !field.starts_with(['=', '+', '-', '@'])), "{csv}");
        assert!(lines(&jsonl).iter().any(|row| row["name"] == format!("=1+1 {MARKUP}")));
    }
}

#[test]
fn bad_arguments_are_named_and_nothing_is_written() {
    let folder = tempfile::tempdir().unwrap();
    let (dataset, file) = (dataset(folder.path(), &history(5)), folder.path().join("report.html"));
    for (options, complaint) in [
        (&["--time-zone", "Mars/Olympus"][..], "invalid time zone"),
        (&["--day", "01/02/2026"], "is not a date"),
        (&["--since", "2026-02-02", "--until", "2026-02-01"], "is after"),
        (&["--times", "0"], "more than zero"),
        (&["--success", "rewad > 0"], "did you mean reward?"),
        (&["--run", "nonsense"], "there is no run nonsense"),
        (
            &["--compare", "model", "model-tiny", "model-small"],
            "no run is on the side \"model-tiny\"; there are models",
        ),
        (&["--compare", "colour", "a", "b"], "choose model, agent"),
    ] {
        let output = exits(1, example("report").arg(&dataset).arg("--html").arg(&file).args(options));
        assert!(String::from_utf8_lossy(&output.stderr).contains(complaint) && !file.exists(), "{output:?}");
    }
    let quiet = stdout(example("report").arg(&dataset).args(["--day", "yesterday", "--filter", "false"]));
    assert!(quiet.contains("**Runs:** 0") && quiet.contains("**Cost:** unknown"), "{quiet}");
}

#[test]
fn runs_are_labelled_exported_and_shown_redacted() {
    let (folder, mut history) = (tempfile::tempdir().unwrap(), history(6));
    history.iter_mut().for_each(|run| run["steps"][0]["message"] = "Mail sam@example.org about CUST-123456".into());
    let (dataset, out) = (dataset(folder.path(), &history), folder.path().join("set"));
    let training = |arguments: &[&str]| stdout(example("training").arg(&dataset).args(arguments));
    let labelled =
        training(&["label", "--filter", "session_id < 'run-2'", "--author", "scorer", "--accept", "--score", "-1"]);
    assert_eq!(labelled, "Labelled 2 run(s).\n");
    let labels = query(&dataset, "SELECT run_key, verdict, score FROM labels ORDER BY 1");
    assert_eq!(json!([labels.len(), labels[0]["verdict"], labels[0]["score"]]), json!([2, "accepted", -1.0]));

    let said = training(&["export", out.to_str().unwrap(), "--validation", "0", "--pattern", r"customer=CUST-\d+"]);
    assert!(
        ["4  dropped.no_verdict", "2  redacted.customer", "2  chat-train.jsonl"].iter().all(|line| said.contains(line)),
        "{said}"
    );
    assert!(fs::read_to_string(out.join("chat-train.jsonl")).unwrap().contains("Mail [email-1] about [customer-1]"));

    let (said, page) = (training(&["redact"]), folder.path().join("run.html"));
    let options =
        ["--revision", said.split_whitespace().nth(1).unwrap(), "--run", labels[0]["run_key"].as_str().unwrap()];
    stdout(example("report").arg(&dataset).args(options).arg("--html").arg(&page));
    let page = fs::read_to_string(page).unwrap();
    assert!(page.contains("Mail [email-1]") && !page.contains("sam@") && !page.contains("scorer"));
}
