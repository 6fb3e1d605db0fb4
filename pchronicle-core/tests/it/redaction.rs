//! The built-in rules of redaction, and how much they find.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};
use pchronicle_core::json::Json;
use pchronicle_core::model::Trajectory;
use pchronicle_core::{Recipe, RunFilter, Snapshot, Tables};
use serde_json::json;

use crate::fixture::{Fixture, atif, rows};

#[tokio::test]
async fn one_value_has_one_placeholder_in_every_field_and_run() {
    let it = Fixture::memory().await;
    let (mut first, mut second) = (atif("a", 1), atif("b", 1));
    // Only the later run gives the password away.
    first["steps"][0]["message"] = "Try k9!vQ2xw, or ask kim@example.org".into();
    let inner =
        json!({"env": [{"name": "DB_PASSWORD", "value": "k9!vQ2xw"}], "kim@example.org": "/Users/kim/x"}).to_string();
    second["steps"][1]["tool_calls"][0]["arguments"] = json!({"body": {"raw": inner}, "password": "k9!vQ2xw"});
    second["extra"] = json!({"owner": ["kim@example.org", "lee@example.org"]});
    it.write("a.json", first);
    it.write("b.json", second);
    let snapshot = it.ingest().await.snapshot;
    let revision = snapshot.revise(Recipe::new().redact_secrets()).await.unwrap();
    let tasks = rows(&revision, "SELECT task, extra->'owner' FROM runs ORDER BY session_id").await;
    assert_eq!(
        tasks,
        json!([["Try [password-1], or ask [email-1]", null], ["Task of b", r#"["[email-1]","[email-2]"]"#]])
    );
    let inner = rows(
        &revision,
        "SELECT arguments->'body'->>'raw' FROM tool_calls WHERE arguments->>'password' = '[password-1]'",
    )
    .await;
    let inner: serde_json::Value = serde_json::from_str(inner[0][0].as_str().unwrap()).unwrap();
    assert_eq!(
        inner,
        json!({"env": [{"name": "DB_PASSWORD", "value": "[password-1]"}], "[email-1]": "/Users/[user-1]/x"})
    );

    let keyed = async |key: &str, filter: &str| {
        let revision =
            snapshot.revise(Recipe::new().filter(filter).keyed_placeholders(key).redact_secrets()).await.unwrap();
        assert!(!revision.info().recipe.contains(key));
        rows(&revision, "SELECT extra->'owner' FROM runs WHERE session_id = 'b'").await
    };
    assert_eq!(keyed("first key", "true").await, keyed("first key", "session_id = 'b'").await);
    assert_ne!(keyed("first key", "true").await, keyed("other key", "true").await);
}

/// A run whose one call has these arguments and fails with this result.
fn printing(session: &str, command: &str, result: &str) -> serde_json::Value {
    let mut run = atif(session, 1);
    run["steps"][1]["tool_calls"][0]["arguments"] = json!({"command": command});
    run["steps"][1]["observation"]["results"] =
        json!([{"source_call_id": "c1", "content": result, "extra": {"is_error": true}}]);
    run
}

#[tokio::test]
async fn secrets_go_that_are_encoded_wrapped_unnamed_or_in_a_credential_file() {
    let it = Fixture::memory().await;
    let mut parts = Vec::new();
    let printed =
        [("cat token.txt", "{h40}\n"), ("gh auth token", "{h8}-{h4}-{h4}-{h4}-{h12}"), ("cat db_password", "{p10}7a")];
    let shapes = FILES.iter().chain(DISGUISED).chain(&["{a40}", "db:\n  password: {l12}\n", "PMAK-{h24}-{h34}"]);
    for (at, (command, shape)) in shapes.map(|shape| ("look", *shape)).chain(printed).enumerate() {
        let (text, secret) = draw(shape, &at.to_string());
        it.write(&format!("{at}.json"), printing(&at.to_string(), command, &text));
        parts.extend(secret.into_iter().map(|part| (text.clone(), part)));
    }
    let revision = it.ingest().await.snapshot.revise(Recipe::new().redact_secrets()).await.unwrap();
    let left = everything(&revision).await;
    parts.retain(|(_, part)| (8..=part.len()).any(|end| left.contains(&part[end - 8..end])));
    assert_eq!(parts, []);
}

#[tokio::test]
async fn nothing_of_a_redacted_revision_keeps_a_name() {
    let it = Fixture::memory().await;
    let listing = "-rw-r--r-- 1 mark mark 9 a.txt\nmark@laptop\nUSER=mark\nAuthor: Kim Roe <kim@example.org>\nAsk Kim Roe to mark it.";
    std::fs::create_dir_all(it.inputs.join("-home-mark-acme")).unwrap();
    it.write("-home-mark-acme/a.json", printing("a", "ls -l", listing));
    let recipe = Recipe::new().filter("task <> '/home/mark/x'").redact_texts("customer", ["acme"]).redact_secrets();
    let revision = it.ingest().await.snapshot.revise(recipe).await.unwrap();
    let expected = "-rw-r--r-- 1 [user-1] [user-1] 9 a.txt\n[user-1]@laptop\nUSER=[user-1]\nAuthor: [name-1] <[email-1]>\nAsk [name-1] to mark it.";
    assert_eq!(rows(&revision, "SELECT result FROM tool_calls").await, json!([[expected]]));
    let lineage = revision.lineage().await.unwrap();
    assert!(lineage.sources[0].path.ends_with("/-home-[user-1]-[customer-1]/a.json"), "{lineage:?}");
    assert!(lineage.revisions[0].recipe.contains("/home/[user-1]/x"));
}

#[cfg(feature = "report")]
#[tokio::test]
async fn reports_hide_credentials_unless_they_are_asked_to_show_them() {
    use pchronicle_core::Label;
    use pchronicle_core::report::{DashboardOptions, PageOptions, Report, Side};

    let it = Fixture::memory().await;
    let key = format!("sk-proj-QzXwRtYp{}", draw("{a40}", "page").0);
    for (model, reward) in [("small", 0), ("large", 1)] {
        let mut run = printing(
            model,
            &format!("KEY={key} DB_PASSWORD=QzXw9pass ./deploy"),
            &format!("error: {key} or QzXw9pass"),
        );
        run["steps"][0]["message"] = format!("Deploy with {key} for kim@example.org").into();
        (run["agent"]["model_name"], run["extra"]) = (model.into(), json!({"reward": reward}));
        it.write(&format!("{model}.json"), run);
    }
    let snapshot = it.ingest().await.snapshot;
    let run_key = snapshot.runs(RunFilter::new()).await.unwrap().remove(0).run_key;
    snapshot.label([Label::new(&run_key, "lead").note(format!("It used {key}"))]).await.unwrap();
    fn forms(report: &impl Report) -> [String; 4] {
        [report.html(), report.markdown(), report.csv(), report.jsonl()]
    }
    let reports = async |dashboard, page, side: fn(Side) -> Side| {
        let [small, large] = ["small", "large"].map(|model| side(Side::new(model, &snapshot).model(model)));
        let mut all = vec![snapshot.trajectory_page(&run_key, page).await.unwrap()];
        all.extend(forms(&snapshot.dashboard(dashboard).await.unwrap()));
        all.extend(forms(&small.compare(large).await.unwrap()));
        all
    };
    let hidden = reports(DashboardOptions::new(), PageOptions::new(), |side| side).await;
    let shown =
        reports(DashboardOptions::new().show_secrets(), PageOptions::new().show_secrets(), Side::show_secrets).await;
    for (hidden, shown) in hidden.iter().zip(&shown) {
        assert!(!hidden.contains("QzXw") && shown.contains("QzXw"), "{hidden}");
    }
    assert!(["Deploy with [key] for kim@example.org", "these steps"].iter().all(|text| hidden[0].contains(text)));
}

pub(crate) async fn ingest_samples(it: &Fixture) -> Snapshot {
    let folders = ["atif", "actf", "openai-messages", "storyline", "claude-code", "codex"];
    it.dataset.ingest().paths(folders.map(|name| crate::outside::samples().join(name))).await.unwrap().snapshot
}

/// A kind of secret, the shapes of its values, and the text round them. In a shape, `{a20}` is 20 random letters and
/// digits, and likewise `h` is hexadecimal, `u` upper case, `l` lower case, `b` base64, `w` URL-safe and `p` a password.
type Family = (&'static str, &'static [&'static str], &'static [&'static str]);

const NAMED: &[&str] = &[
    "export SERVICE_API_KEY=§",
    "\"access_token\": \"§\"",
    "Authorization: Bearer §",
    "client_secret: §",
    "--token §",
    "Client(api_key='§')",
    "curl -H 'X-Api-Key: §'",
    "https://api.example.com/v1?token=§&page=2",
    "The key is §.",
    "SERVICE_KEY=§",
];
const BARE: &[&str] = &["Try § instead.", "`§`", "§", "found in the log: §,"];
const ANYWHERE: &[&str] = &[
    "export SERVICE_API_KEY=§",
    "Authorization: Bearer §",
    "Try § instead.",
    "[\"§\"]",
    "\x1b[1m§\x1b[0m",
    "https://example.com/?k=§",
];
const UNKNOWN: &[&str] = &["{h32}", "{h40}", "{a32}", "{b40}", "acme_live_{a24}", "{h8}-{h4}-{h4}-{h4}-{h12}"];
const PASSWORDS: &[&str] = &["{p10}", "{p16}", "{a12}", "{l8}{h2}", "{l10}"];

const FILES: &[&str] = &[
    "machine api.example.com login sam password {a12}",
    "machine api.example.com\n  login sam\n  password {l12}",
    "db.example.com:5432:app:sam:{p10}",
    "\"auths\": \"auth\": \"{a24}\"",
    "//registry.example.com/:_authToken={h8}-{h4}-{h4}-{h4}-{h12}",
    "Access key ID,Secret access key\nAKIA{u16},{b40}",
    "[default]\naws_secret_access_key = {b40}",
    "[client]\nuser = app\npassword = {l12}",
    "https://{h40}@git.example.com",
    "Set-Cookie: sessionid={h32}; Path=/; HttpOnly",
    "example.com\tFALSE\t/\tTRUE\t0\tsid\t{h32}",
    "sam:$2y$10${a53}",
    "CREATE USER app IDENTIFIED BY '{l12}';",
];
const DISGUISED: &[&str] = &[
    "base64:ghp_{a36}",
    "base64:sk-proj-{w74}",
    "base64:base64:ghp_{a36}",
    "base64:DB_HOST=db.example.com\nDB_PASSWORD={l12}",
    "hex:ghp_{a36}",
    "sk-proj-{w24}\n{w50}",
    "sk-proj-{w12}\n{w20}\n  {w20}",
    "dop_v1_{h10}\r\n{h54}",
    "postgres%3A%2F%2Fapp%3A{l12}%40db",
];

#[rustfmt::skip]
const FAMILIES: [Family; 13] = [
    ("Keys and tokens with a known prefix", &[
        "sk-proj-{w74}", "sk-ant-api03-{w93}", "AKIA{u16}", "AIza{w35}", "ghp_{a36}", "github_pat_{a22}_{a59}", "glpat-{w20}",
        "xoxb-{h12}-{h12}-{a24}", "hf_{a34}", "npm_{a36}", "sk_live_{a24}", "eyJ{w33}.eyJ{w80}.{w43}",
    ], ANYWHERE),
    ("Other keys, beside a name", UNKNOWN, NAMED),
    ("Passwords, beside a name or in a URL", PASSWORDS, &[
        "DB_PASSWORD=§", "\"password\": \"§\"", "password: §", "postgres://app:§@db.example.com/app", "curl -u admin:§ https://example.com",
        "The password is § now.", "Server=db;User Id=sa;Password=§;", "mysql -u root -p§", "<password>§</password>",
    ]),
    ("Private keys", &[
        "-----BEGIN PRIVATE KEY-----\n{b64}\n{b64}\n{b24}\n-----END PRIVATE KEY-----",
        "-----BEGIN OPENSSH PRIVATE KEY-----\r\n{b70}\r\n{b70}\r\n{b10}==\r\n-----END OPENSSH PRIVATE KEY-----",
        "-----BEGIN RSA PRIVATE KEY-----\\n{b64}\\n{b64}\\n-----END RSA PRIVATE KEY-----",
        "     1→-----BEGIN EC PRIVATE KEY-----\n     2→{b64}\n     3→{b64}\n[cut short]",
        "+{b64}\n+{b64}\n+-----END PGP PRIVATE KEY BLOCK-----",
    ], &["§", "KEY=\"§\"", "cat id_rsa\n§\n$"]),
    ("Email addresses", &["{l8}@example.org", "{l8}.{l3}+{h2}@mail.{l3}.example.co.uk", "{u8}@EXAMPLE.COM"], &["Author: A <§>", "mailto:§", "Ask §.", "'§',"]),
    ("Home paths", &["/home/{l8}", "/Users/{l8}", "C:\\Users\\{l8}", "file:///home/{l8}", "/mnt/c/Users/{l8}"], &["cd §/src", "File \"§/a.py\", line 3", "PATH=/bin:§/bin", "(§)"]),
    ("A pattern of the host's", &["CUST-{h10}"], ANYWHERE),
    ("Lines of credential files, and cookies", FILES, &["§", "$ cat file\n§\n$"]),
    ("Secrets that are encoded, or cut across lines", DISGUISED, BARE),
    ("Keys of other providers", &["PMAK-{h24}-{h34}", "dp.pt.{a43}", "rubygems_{h48}", "sntryu_{h64}", "shpat_{h32}"], BARE),
    ("Random keys, with no name near", &["{a24}", "{a32}", "{b40}", "{w64}", "acme_live_{a24}"], BARE),
    ("Hexadecimal keys and UUIDs, with no name near", &["{h32}", "{h40}", "{h8}-{h4}-{h4}-{h4}-{h12}"], BARE),
    ("Passwords, with no name near", PASSWORDS, BARE),
];

/// A value of this shape, and the parts of it that must go.
fn draw(shape: &str, seed: &str) -> (String, Vec<String>) {
    const LETTERS: &str = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    if let Some(shape) = shape.strip_prefix("base64:") {
        let value = BASE64_STANDARD.encode(draw(shape, seed).0);
        return (value.clone(), vec![value[value.len().min(64) - 24..].to_owned()]);
    }
    if let Some(shape) = shape.strip_prefix("hex:") {
        let value: String = draw(shape, seed).0.bytes().map(|byte| format!("{byte:02x}")).collect();
        return (value.clone(), vec![value[16..].to_owned()]);
    }
    let (mut random, mut pieces) = (blake3::Hasher::new().update(seed.as_bytes()).finalize_xof(), shape.split('{'));
    let (mut value, mut parts) = (pieces.next().unwrap().to_owned(), Vec::new());
    for (spec, after) in pieces.map(|piece| piece.split_once('}').unwrap()) {
        let alphabet = match &spec[..1] {
            "h" => LETTERS[..16].to_owned(),
            "l" => LETTERS[10..36].to_owned(),
            "u" => format!("{}234567", &LETTERS[36..]),
            kind => format!(
                "{LETTERS}{}",
                [("a", ""), ("b", "+/"), ("w", "-_"), ("p", "!@#$%^&*-_")].iter().find(|it| it.0 == kind).unwrap().1
            ),
        };
        let mut bytes = vec![0; spec[1..].parse().unwrap()];
        random.fill(&mut bytes);
        let part: String =
            bytes.iter().map(|byte| char::from(alphabet.as_bytes()[usize::from(*byte) % alphabet.len()])).collect();
        value += &format!("{part}{after}");
        parts.push(part);
    }
    (value, parts)
}

/// Puts a line into one of seven kinds of field.
fn plant(trajectory: &mut Trajectory, line: &str, number: usize) {
    let within = |text: &mut String| {
        // Never inside a line that was planted before.
        let at = text.find('\n').unwrap_or(text.len());
        text.insert_str(at, &format!("\n{line}\n"));
    };
    let (name, count) = (format!("field_{number}"), trajectory.steps.len());
    let step = &mut trajectory.steps[number / 7 % count];
    match (number % 7, step.tool_calls.first_mut()) {
        (0, Some(call)) if !call.results.is_empty() => within(&mut call.results[0].content.text),
        (1, Some(call)) => call.arguments = Json::array([call.arguments.clone(), Json::of(&json!({"command": line}))]),
        (2, _) => within(step.reasoning.get_or_insert_default()),
        (3, _) => step.extra.keep(&name, Json::of(&json!({"deep": [{"text": line}]}))),
        (4, _) => step.extra.keep(&name, Json::of(&json!({"body": json!({"text": line}).to_string()}))),
        (5, _) => trajectory.run.extra.keep(&name, Json::of(line)),
        _ => within(&mut step.message.text),
    }
}

async fn everything(tables: &Tables) -> String {
    let mut text = String::new();
    for run in tables.runs(RunFilter::new()).await.unwrap() {
        text += &serde_json::to_string(&tables.trajectory(&run.run_key).await.unwrap()).unwrap();
    }
    text
}

/// The figures in `docs/training-data.md`, which this prints with `--nocapture`.
#[tokio::test]
#[ignore = "needs the samples"]
async fn recall_and_false_alarms_on_the_samples_are_as_documented() {
    let it = Fixture::folder().await;
    let snapshot = ingest_samples(&it).await;
    let seed = std::env::var("REDACTION_SEED").unwrap_or_else(|_| "documented".into());
    let mut secrets = Vec::new();
    for (family, shapes, contexts) in FAMILIES {
        for (shape, context) in shapes.iter().flat_map(|shape| contexts.iter().map(move |context| (shape, context))) {
            // Each value stands once, so none is found by way of another place.
            for _ in 0..5 {
                let (value, parts) = draw(shape, &format!("{seed} {}", secrets.len()));
                secrets.push((family, context.replace('§', &value), parts));
            }
        }
    }
    let waiting = Arc::new(Mutex::new(secrets.iter().map(|(_, line, _)| line.clone()).enumerate().collect::<Vec<_>>()));
    let share = secrets
        .len()
        .div_ceil(snapshot.runs(RunFilter::new()).await.unwrap().iter().filter(|run| run.step_count > 0).count());
    let planting = Recipe::new().edit("plant", Json::NULL, move |trajectory| {
        let mut waiting = waiting.lock().unwrap();
        let keep = waiting.len().saturating_sub(if trajectory.steps.is_empty() { 0 } else { share });
        waiting.drain(keep..).for_each(|(number, line)| plant(trajectory, &line, number));
        Ok(true)
    });
    let planted = snapshot.revise(planting).await.unwrap();
    let redacted = planted.revise(Recipe::new().redact("customer", "CUST-[0-9a-f]+").redact_secrets()).await.unwrap();
    let texts = [everything(&planted).await, everything(&redacted).await];
    let [before, after] =
        texts.each_ref().map(|text| text.as_bytes().windows(8).collect::<std::collections::HashSet<_>>());

    let mut recall = BTreeMap::<_, [usize; 2]>::new();
    for (family, line, parts) in &secrets {
        let mut pieces = parts.iter().flat_map(|part| part.as_bytes().windows(8));
        assert!(
            pieces.clone().count() > 0 && pieces.clone().all(|piece| before.contains(piece)),
            "{line} was not planted"
        );
        let is_gone = !pieces.any(|piece| after.contains(piece));
        if !is_gone && FAMILIES[..11].iter().any(|it| it.0 == *family) {
            println!("missed: {line:?}");
        }
        let [found, all] = recall.entry(*family).or_default();
        (*found, *all) = (*found + usize::from(is_gone), *all + 1);
    }
    let mut table: String =
        FAMILIES.map(|(name, ..)| format!("| {name} | {} | {} |\n", recall[name][1], recall[name][0])).concat();
    let clean = snapshot.revise(Recipe::new().redact_secrets()).await.unwrap();
    let replaced = clean
        .info()
        .changes
        .iter()
        .map(|(name, count)| format!("| `{}` | {count} |\n", name.trim_start_matches("redacted.")));
    table.extend(replaced);
    println!("{table}in {} runs of {} bytes", clean.info().runs, everything(&snapshot).await.len());
    // Each place, for whoever judges the false alarms.
    let places = regex::Regex::new(r".{0,70}\[(?:secret|key|token|password|name)-[0-9]+\].{0,20}").unwrap();
    places.find_iter(&everything(&clean).await).for_each(|place| println!("replaced: {}", place.as_str()));
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/training-data.md")).unwrap();
    assert!(table.lines().all(|line| manual.contains(line)), "the manual has other figures");
}
