//! The main job, as a project outside this repository does it. `.ci/package` builds and runs it.
//! usage: PROGRAM NEW_FOLDER

use std::{fs, path::PathBuf};

use bundle::{BoxError, Bundle, Dimension, Level};
use pchronicle_core::Dataset;
use pvisor_core::{Outcome, Run};
use pvisor_gateway::{Gateway, Message, Part, Role, Scripted, serde_json::json};
use pvisor_overlayfs::{OverlayFs, Selection, Stage};
use pvisor_overlaynet::{NetworkPolicy, OverlayNet};

const EARLIER_CHAT: &str =
    r#"{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}"#;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let site = PathBuf::from(std::env::args_os().nth(1).ok_or("name a new folder")?);
    let (project, greeting) = (site.join("project"), site.join("project/greeting.txt"));
    fs::create_dir_all(&project)?;
    fs::write(&greeting, "Helo\n")?;
    let dataset = Dataset::open_or_create(site.join("dataset")).await?.with_formats(pchronicle_formats::registry());

    let fix = Part::tool_call("call_1", "shell", json!("sed -i s/Helo/Hello/ greeting.txt"));
    let replies = [Message::new(Role::Assistant, vec![fix]), Message::text(Role::Assistant, "Done.")];
    let gateway = Gateway::new(Scripted::new(replies));
    let attempt = Run::builder(site.join("bundle"))
        .filesystem(OverlayFs::new(&project))
        .network(OverlayNet::new(NetworkPolicy::deny_all()))
        .model(gateway.clone())
        .capture(dataset.event_sink())
        .start()
        .await?;
    let mut history = vec![Message::text(Role::User, "Fix the typo.")];
    loop {
        let reply = gateway.chat("scripted", &history, &[]).await?.message;
        let Some(call) = reply.tool_calls().next() else { break };
        let script: String = call.parse_arguments()?;
        let status = attempt.command("sh").args(["-c", &script]).tool_call(call.id).status().await?;
        let result = Message::tool_result(call.id, status.to_string());
        history.extend([reply, result]);
    }
    attempt.finish(Outcome::Succeeded).await?;

    let bundle = Bundle::open(site.join("bundle"))?;
    assert!(bundle.verify()?.is_intact());
    assert_eq!(bundle.evidence().level(Dimension::Network), Some(Level::Enforced));
    let stage = Stage::open(&bundle)?;
    println!("{}", stage.review()?);
    assert_eq!(fs::read_to_string(&greeting)?, "Helo\n");
    stage.apply(Selection::all())?;
    assert_eq!(fs::read_to_string(&greeting)?, "Hello\n");

    fs::write(site.join("chat.json"), EARLIER_CHAT)?;
    bundle.deliver(&dataset.event_sink()).await?;
    let snapshot = dataset.ingest().path(site.join("chat.json")).await?.snapshot;
    let runs: Vec<(String, u64)> = snapshot.sql("SELECT task, tool_call_count FROM runs ORDER BY task").rows().await?;
    assert_eq!(runs, [("Fix the typo.".to_owned(), 1), ("Hi".to_owned(), 0)]);
    println!("{runs:?}");
    Ok(())
}
