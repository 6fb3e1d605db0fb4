//! Ingests the chats that an application keeps in SQLite, then refreshes after one of them grows.
//!
//! `cargo run -p pchronicle-core --example sqlite_source`

mod chats;

use std::io::Write;

use chats::Chats;
use pchronicle_core::Dataset;
use serde_json::json;

fn chat(texts: &[&str]) -> String {
    let turns = texts.iter().zip(["user", "assistant"].into_iter().cycle());
    json!({"messages": turns.map(|(text, role)| json!({"role": role, "content": text})).collect::<Vec<_>>()})
        .to_string()
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut out = std::io::stdout();
    if std::env::args().len() > 1 {
        return Ok(writeln!(out, "Usage: sqlite_source\n\nIngests a small SQLite database, in a temporary folder.")?);
    }
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("app.db");
    let application = rusqlite::Connection::open(&path)?;
    application.execute_batch(chats::SCHEMA)?;
    application.execute(chats::SAVE, ("17", chat(&["Where is my order?", "It ships today."])))?;
    application.execute(chats::SAVE, ("18", chat(&["Reset my password", "I sent a link."])))?;

    let dataset =
        Dataset::open_or_create(folder.path().join("history")).await?.with_formats(pchronicle_formats::registry());
    writeln!(out, "{}", dataset.ingest().source(Chats::open(&path)?).await?)?;

    application.execute(chats::SAVE, ("18", chat(&["Reset my password", "I sent a link.", "Thanks", "Any time."])))?;
    let report = dataset.ingest().source(Chats::open(&path)?).await?;
    writeln!(out, "{report}")?;
    let runs = report.snapshot.sql("SELECT task, step_count FROM runs ORDER BY task");
    for (task, steps) in runs.rows::<(String, u64)>().await? {
        writeln!(out, "{task}: {steps} steps")?;
    }
    Ok(())
}
