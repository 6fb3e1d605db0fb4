//! The reports' pages and the review page, in Chromium. `PERSISTING_SCREENSHOTS` names a folder for pictures of them.

use std::{
    fs,
    path::{Path, PathBuf},
};

use bundle::transcript::{Message, Part, Role};
use pvisor_core::{Outcome, Run};
use pvisor_overlayfs::OverlayFs;
use pvisor_overlaynet::{NetworkPolicy, OverlayNet};
use serde_json::{Value, json};

use crate::{
    browser::Browser,
    programs::{example, query, stdout, workspace},
    recount::{ZONE, dataset, history, key, local, recount, same},
    reports::{MARKUP, hostile, hostile_models, shows},
};

fn page(dataset: &Path, name: &str, options: &[&str]) -> PathBuf {
    let file = dataset.with_file_name(format!("{name}.html"));
    stdout(example("report").arg(dataset).arg("--html").arg(&file).args(options).args(["--time-zone", ZONE]));
    file
}

/// Opens a page, which must load nothing, hold nothing active, fit a phone, and be readable in light and in dark.
fn visit(browser: &mut Browser, file: &Path, picture: Option<&str>) {
    const CONTRAST: &str = "(style => [style.color, style.backgroundColor].map(colour => +colour.match(/\\d+/)[0]))(getComputedStyle(document.body))";
    let url = format!("file://{}", file.display());
    browser.requests.clear();
    browser.open(&url);
    let active = "script, img, iframe, object, embed, link, form, [onerror], a[href*=':']";
    assert_eq!(browser.evaluate(&format!("document.querySelector({})?.outerHTML", json!(active))), Value::Null);
    for width in [390, 1280] {
        browser.resize(width, 900);
        assert_eq!(browser.evaluate("document.documentElement.scrollWidth <= innerWidth"), true, "{url} at {width}");
    }
    for scheme in ["dark", "light"] {
        browser.call(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        );
        let [ink, paper]: [i32; 2] = serde_json::from_value(browser.evaluate(CONTRAST)).unwrap();
        assert!((ink - paper) * if scheme == "dark" { 1 } else { -1 } > 150, "{url} in {scheme}");
        picture.iter().for_each(|name| browser.screenshot(&format!("{name}-{scheme}")));
    }
    assert_eq!((&browser.requests[..], &browser.complaints[..]), (&[url][..], &[][..]));
}

fn all(browser: &mut Browser, selector: &str, read: &str) -> Vec<Value> {
    serde_json::from_value(
        browser.evaluate(&format!("[...document.querySelectorAll({})].map(it => {read})", json!(selector))),
    )
    .unwrap()
}

fn check_dashboard(runs: u64) {
    let (folder, history) = (tempfile::tempdir().unwrap(), history(runs));
    let (dataset, expected, mut browser) =
        (dataset(folder.path(), &history), recount(&history, None), Browser::start());
    let file = page(&dataset, "dashboard", &[]);
    visit(&mut browser, &file, Some(&format!("dashboard-{runs}")));
    assert!(fs::metadata(&file).unwrap().len() < 400_000);
    let figure = |shown: &Value, wanted: &Value| {
        assert!(same(&shown[0], wanted) && shows(shown[1].as_str().unwrap(), wanted), "{shown} is not {wanted}");
    };

    let cells = "[...it.cells].map(cell => [cell.dataset.key, cell.dataset.value ? [JSON.parse(cell.dataset.value), cell.textContent] : \
                 cell.querySelector('.missing') ? null : cell.textContent.trim()])";
    let rows = all(
        &mut browser,
        "tbody tr",
        &format!("Object.fromEntries([['section', it.closest('table').dataset.section], ...{cells}])"),
    );
    let mut latest: Vec<_> = history.iter().filter(|run| run["extra"]["parent_trajectory"].is_null()).collect();
    latest.sort_by_key(|run| local(&run["steps"][0]));
    for row in rows.iter().filter(|row| row["section"] == "run") {
        let start = |run: &Value| local(&run["steps"][0]).unwrap().format("%Y-%m-%d %H:%M").to_string();
        assert_eq!(row["started_at"], start(latest.last().unwrap()));
        let is_it = |run: &&Value| row["started_at"] == start(run) && row["task"] == run["extra"]["task_id"];
        let steps = latest.remove(latest.iter().rposition(is_it).unwrap())["steps"].as_array().unwrap();
        let costs = steps
            .iter()
            .filter(|step| step["is_copied_context"] == false)
            .filter_map(|step| step["metrics"]["cost_usd"].as_f64());
        figure(&row["step_count"], &json!(steps.len()));
        figure(&row["cost_usd"], &json!(costs.reduce(|sum, cost| sum + cost)));
    }
    let rows: Vec<_> = rows.into_iter().filter(|row| row["section"] != "run").collect();
    assert!(expected.keys().all(|wanted| rows.iter().any(|row| key(row) == *wanted)));
    for row in &rows {
        let figures = row.as_object().unwrap().iter().filter(|(_, shown)| shown.is_array());
        figures.for_each(|(name, shown)| figure(shown, expected[&key(row)].get(name).unwrap()));
    }

    let costs = all(
        &mut browser,
        "details [data-section=day] [data-key=cost_usd]",
        "[it.parentNode.cells[0].textContent, it.matches('.partly')]",
    );
    for cost in costs {
        let day = &expected[&["day".into(), cost[0].as_str().unwrap().replace("unknown", ""), String::new()]];
        assert_eq!(cost[1], day["cost_coverage"].as_f64().is_some_and(|known| 0.0 < known && known < 1.0), "{day}");
    }

    let of = |section: &'static str| expected.values().filter(move |row| row["section"] == section);
    let (total, calls) =
        (of("total").next().unwrap(), |name: &str| of("tool").filter_map(|tool| tool[name].as_u64()).sum::<u64>());
    let flagged = of("failure").filter(|row| row["is_flagged"] == true).count();
    let wanted = json!([
        [total["runs"], [total["child_runs"]]],
        [
            total["success_rate"],
            [total["succeeded"].as_u64().unwrap() + total["failed"].as_u64().unwrap(), total["runs"]]
        ],
        [total["tokens"], [total["replies_with_tokens"], total["replies"]]],
        [total["cost_usd"], [total["replies_with_cost"], total["replies"]]],
        [calls("calls"), [calls("failed_calls")]],
        [flagged, [of("failure").count()]],
    ]);
    let read = "[JSON.parse(it.dataset.value), it.textContent, it.nextElementSibling.textContent.replaceAll(',', '').match(/\\d+/g).map(Number)]";
    let tiles = all(&mut browser, ".tile b", read);
    assert_eq!(tiles.len(), 6);
    for (tile, wanted) in tiles.iter().zip(wanted.as_array().unwrap()) {
        figure(tile, &wanted[0]);
        assert_eq!(tile[2], wanted[1]);
    }

    // A bar is read as a person would: by its height against the axis.
    let read = "({chart: it.closest('figure').dataset.chart, day: it.dataset.start, missing: it.matches('.missing'), partial: it.matches('.partial'), \
        top: it.closest('figure').querySelector('.axis span').textContent, parts: Object.fromEntries([...it.querySelectorAll('i')].map(part => \
        [part.className, [+part.dataset.value, part.getBoundingClientRect().height / it.clientHeight]]))})";
    let bars = all(&mut browser, ".bar", read);
    assert!(bars.len() >= 4 * 36 && ["missing", "partial"].iter().all(|gap| bars.iter().any(|bar| bar[gap] == true)));
    for bar in bars {
        let day =
            expected.get(&["day".into(), bar["day"].as_str().unwrap().into(), String::new()]).unwrap_or(&Value::Null);
        let n = |name: &str| day[name].as_f64().unwrap_or(0.0);
        let (parts, [known, whole]) = match bar["chart"].as_str().unwrap() {
            "runs" => (
                vec![
                    ("good", n("succeeded")),
                    ("bad", n("failed")),
                    ("plain", n("runs") - n("succeeded") - n("failed")),
                ],
                [0.0; 2],
            ),
            "success_rate" => (vec![("good", n("success_rate"))], [n("succeeded") + n("failed"), n("runs")]),
            "cost" => (vec![("main", n("cost_usd"))], [n("replies_with_cost"), n("replies")]),
            _ => (
                vec![
                    ("pale", n("cached_tokens")),
                    ("main", n("prompt_tokens") - n("cached_tokens")),
                    ("accent", n("completion_tokens")),
                ],
                [n("replies_with_tokens"), n("replies")],
            ),
        };
        assert_eq!(
            json!([bar["missing"], bar["partial"]]),
            json!([known == 0.0 && whole > 0.0, 0.0 < known && known < whole]),
            "{bar}"
        );
        let top = bar["top"].as_str().unwrap();
        let unit = [('%', 0.01), ('K', 1e3), ('M', 1e6)]
            .iter()
            .find(|(unit, _)| top.ends_with(*unit))
            .map_or(1.0, |(_, size)| *size);
        let top = top.replace(['$', ',', '%', 'K', 'M'], "").parse::<f64>().unwrap() * unit;
        for (class, wanted) in parts {
            let [value, height] = [0, 1].map(|at| bar["parts"][class][at].as_f64().unwrap_or(0.0));
            assert!(
                same(&json!(value), &json!(wanted)) && (height - wanted / top).abs() < 0.01,
                "{class} of {bar}: {day}"
            );
        }
    }

    // With no other page, a failure's link opens the call in this one.
    browser.click("[data-section=failure] a");
    browser.wait_for_text(".panel:target", "No module named 'pkg_");
    browser.click(".panel:target h3 a");
    browser.wait_until("!document.querySelector('.panel:target')");
    let comparison = page(&dataset, "comparison", &["--compare", "model", "model-small", "model-large"]);
    visit(&mut browser, &comparison, Some(&format!("comparison-{runs}")));
    assert!(browser.text(".lead").contains("pass@1 is +"));
}

#[test]
#[ignore = "needs Chromium"]
fn every_figure_on_the_dashboard_matches_an_independent_count() {
    check_dashboard(900);
}

#[test]
#[ignore = "needs Chromium, and is slow"]
fn slow_every_figure_of_twenty_thousand_runs_matches_too() {
    check_dashboard(20_000);
}

#[test]
#[ignore = "needs Chromium and the samples"]
fn the_samples_have_a_dashboard_and_trajectory_pages() {
    let beside = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/samples");
    let samples = std::env::var_os("PERSISTING_SAMPLES").map_or_else(beside, PathBuf::from);
    let (folder, mut browser) = (tempfile::tempdir().unwrap(), Browser::start());
    let dataset = folder.path().join("dataset");
    let formats = ["atif", "actf", "openai-messages", "storyline", "claude-code", "codex"];
    stdout(example("ingest").arg(&dataset).args(formats.map(|format| samples.join(format))));
    visit(&mut browser, &page(&dataset, "dashboard", &["--pages", "runs"]), Some("samples"));
    browser.click("[data-section=failure] a");
    browser.wait_for_text(".step:target .tag.bad", "failed");

    // Each Source's longest run, and every run with subagents. A page shows copied calls, which `tool_call_count` leaves out.
    let sql = "SELECT run_key, path, step_count, \
               (SELECT count(*) FROM tool_calls t WHERE t.run_key = r.run_key) AS calls, \
               (SELECT count(*) FROM runs c WHERE c.parent_run_key = r.run_key AND c.parent_relation = 'subagent') AS subagents \
               FROM runs r JOIN sources USING (source_id) ORDER BY path, step_count DESC";
    let runs = query(&dataset, sql);
    let mut seen = std::collections::BTreeSet::new();
    for run in runs.iter().filter(|run| run["subagents"] != 0 || seen.insert(run["path"].to_string())) {
        let picture = ["inline-subagents", "rollout-tools-and-search", "nat-reasoning"];
        let picture = picture.into_iter().find(|name| run["path"].to_string().contains(name));
        let is_root = run["subagents"] != 0 || picture != Some("inline-subagents");
        visit(
            &mut browser,
            &page(&dataset, "run", &["--run", run["run_key"].as_str().unwrap()]),
            picture.filter(|_| is_root),
        );
        let counts = ["main > .step", "main > .step > .call", ".subagent:not(.subagent *)"]
            .map(|it| all(&mut browser, it, "0").len());
        assert_eq!(json!(counts), json!([run["step_count"], run["calls"], run["subagents"]]), "{run}");
    }
    assert!(seen.len() > 40 && runs.iter().any(|run| run["subagents"] != 0));
}

#[test]
#[ignore = "needs Chromium"]
fn markup_is_shown_as_it_was_written() {
    let (folder, mut browser) = (tempfile::tempdir().unwrap(), Browser::start());
    let (dataset, models) = (dataset(folder.path(), &hostile()), hostile_models());
    let run = query(&dataset, "SELECT run_key FROM runs").remove(0);
    let run = run["run_key"].as_str().unwrap();
    stdout(
        example("training").arg(&dataset).args(["label", run, "--author", MARKUP, "--edit", MARKUP, "--tag", MARKUP]),
    );
    for (options, places) in [
        (&[][..], &["[data-section=agent] td", "[data-section=failure] [data-key=name]", ".panel h3"][..]),
        (&["--compare", "model", &models[0], &models[1]], &["h1", "[data-section=task] td + td"]),
        (&["--run", run], &["h1", ".prose", ".reasoning", ".value", "[data-section=label] [data-key=output]"]),
    ] {
        visit(&mut browser, &page(&dataset, "page", options), None);
        for place in places {
            assert!(all(&mut browser, place, "it.textContent")[0].as_str().unwrap().contains(MARKUP), "{place}");
        }
    }
}

#[test]
#[ignore = "needs Chromium"]
fn a_long_run_lays_out_only_the_steps_in_sight() {
    let output = |id: u64| {
        (0..if id.is_multiple_of(500) { 40_000 } else { 60 })
            .map(move |line| format!("src/part_{id}.py:{line}: a line of output\n"))
    };
    let step = |id: u64| {
        json!({"step_id": id, "source": "agent", "message": format!("Looking at part {id}."), "reasoning_content": "It may be here.",
            "tool_calls": [{"tool_call_id": "c", "function_name": "bash", "arguments": {"command": format!("grep -n x src/part_{id}.py")}}],
            "observation": {"results": [{"source_call_id": "c", "content": output(id).collect::<String>(), "extra": {"is_error": id.is_multiple_of(97)}}]}})
    };
    let run = json!({"schema_version": "ATIF-v1.7", "agent": {"name": "long", "version": "1"}, "steps": (1..=2000).map(step).collect::<Vec<_>>()});
    let (folder, mut browser) = (tempfile::tempdir().unwrap(), Browser::start());
    let dataset = dataset(folder.path(), &[run]);
    let run = query(&dataset, "SELECT run_key FROM runs").remove(0);
    let file = page(&dataset, "run", &["--run", run["run_key"].as_str().unwrap()]);
    visit(&mut browser, &file, None);
    let took = browser.evaluate("performance.getEntriesByType('navigation')[0].loadEventEnd");
    eprintln!("{} bytes loaded in {took} ms", fs::metadata(&file).unwrap().len());

    browser.click(".strip a.bad:nth-last-child(-n+8)");
    browser.wait_for_text(".step:target", "src/part_1940.py:0: a line of output");
    browser.wait_until("Math.abs(document.querySelector('.step:target').getBoundingClientRect().top) < innerHeight");
    let drawn = all(&mut browser, ".step header", "it.checkVisibility({contentVisibilityAuto: true})");
    assert!(drawn.len() == 2000 && drawn.iter().filter(|drawn| **drawn == true).count() < 100);
    let longest = all(&mut browser, "#step-2000 .output", "it.textContent").remove(0).to_string();
    assert!(["py:0:", "bytes are left out here", "py:39999:"].iter().all(|part| longest.contains(part)));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium"]
async fn a_bundles_changes_and_connections_show_on_its_review_and_under_their_calls() {
    let (folder, project) = workspace();
    let (bundle, dataset) = (folder.path().join("bundle"), folder.path().join("dataset"));
    let run =
        Run::builder(&bundle).task("Update the file <b>now</b>").agent("tester").filesystem(OverlayFs::new(project));
    let attempt =
        run.network(OverlayNet::new(NetworkPolicy::deny_all())).checkpoint_tool_calls().start().await.unwrap();
    attempt.record_step(Message::text(Role::User, "Update the file.")).unwrap();
    for (id, command) in [
        ("edit", "echo '<script>alert(1)</script>' >> file; ln -s /etc link"),
        ("fetch", "echo > /dev/tcp/a.test/443"),
        ("twice", "touch a"),
        ("twice", "touch b"),
    ] {
        attempt
            .record_step(Message::new(
                Role::Assistant,
                vec![Part::tool_call(id, "shell", json!({ "command": command }))],
            ))
            .unwrap();
        let output = attempt.command("bash").args(["-c", command]).tool_call(id).output().await.unwrap();
        attempt.record_step(Message::tool_result(id, String::from_utf8_lossy(&output.stderr))).unwrap();
    }
    attempt.finish(Outcome::Succeeded).await.unwrap();

    let (review, mut browser) = (folder.path().join("review.html"), Browser::start());
    stdout(example("review").arg(&bundle).arg("--html").arg(&review));
    visit(&mut browser, &review, Some("review"));
    let text = browser.text("body");
    for wanted in ["<b>now</b>", "+<script>alert(1)</script>", "the link leaves", "denied", "a.test", "enforced"] {
        assert!(text.contains(wanted), "{wanted} in {text}");
    }

    stdout(example("ingest").arg(&dataset).arg(&bundle));
    let run = query(&dataset, "SELECT run_key FROM runs").remove(0);
    visit(&mut browser, &page(&dataset, "run", &["--run", run["run_key"].as_str().unwrap()]), Some("effects"));
    let lists = all(&mut browser, ".effects", "[it.closest('.step')?.id, it.textContent.replace(/\\s+/g, ' ')]");
    let expected = [
        (json!("step-2"), &["staged modified file", "staged added link"][..]),
        (json!("step-3"), &["denied", "a.test", "exit code 1"]),
        // Two calls have one id, so neither can be blamed.
        (Value::Null, &["added a ", "added b "]),
    ];
    assert_eq!(lists.len(), expected.len(), "{lists:?}");
    for (list, (step, wanted)) in lists.iter().zip(expected) {
        assert!(list[0] == step && wanted.iter().all(|text| list[1].as_str().unwrap().contains(text)), "{list}");
    }
    assert_eq!(all(&mut browser, ".call summary .tag.bad", "it.closest('.step').id"), ["step-3"]);
}
