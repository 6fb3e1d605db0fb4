//! An agent written with async-openai, whose model calls pass through the Gateway and whose tools run in a boundary.

use std::{path::PathBuf, process::ExitCode, time::Duration};

use async_openai::{Client, config::OpenAIConfig, types::chat::*};
use clap::Parser;
use examples::{Result, print, shell::scripted_call};
use pvisor_core::{Outcome, Run};
use pvisor_gateway::{Gateway, Message, Role, Scripted};
use pvisor_overlayfs::{OverlayFs, Stage};
use serde_json::{Value, json};

/// Gives an agent a task and a shell in a staged workspace, and prints what it changed.
#[derive(Parser)]
#[command(name = "openai_agent")]
struct Arguments {
    #[arg(long, value_name = "DIR")]
    workspace: PathBuf,
    #[arg(long, value_name = "NEW_DIR")]
    bundle: PathBuf,
    /// A real model's origin, with its key in PVISOR_UPSTREAM_KEY. Without it the replies are scripted.
    #[arg(long, value_name = "URL")]
    upstream: Option<String>,
    #[arg(long, default_value = "default")]
    model: String,
    #[arg(default_value = "List the project's files in FILES.txt.")]
    task: String,
}

#[tokio::main]
async fn main() -> ExitCode {
    examples::exit(agent(Arguments::parse()).await, 1)
}

async fn agent(arguments: Arguments) -> Result<u8> {
    let gateway = match &arguments.upstream {
        Some(url) => Gateway::new(examples::upstream(url)?),
        None => Gateway::new(Scripted::new([
            scripted_call(1, "ls > FILES.txt"),
            Message::text(Role::Assistant, "Done (a scripted reply)."),
        ])),
    };
    let run = Run::builder(arguments.bundle).task(&arguments.task).host_toolchains();
    let attempt = run.filesystem(OverlayFs::new(arguments.workspace)).model(gateway.clone()).start().await?;

    // The client needs only another address and the Run's placeholder key.
    let server = gateway.listen().await?;
    let config = OpenAIConfig::new().with_api_base(format!("{}/v1", server.url())).with_api_key(gateway.token());
    let client = Client::with_config(config);
    let schema = json!({ "type": "object", "properties": { "command": { "type": "string" } } });
    let function = FunctionObjectArgs::default().name("shell").parameters(schema).build()?;
    let mut request = CreateChatCompletionRequestArgs::default()
        .model(arguments.model)
        .messages([ChatCompletionRequestUserMessage::from(arguments.task).into()])
        .tools([ChatCompletionTools::Function(ChatCompletionTool { function })])
        .build()?;

    let mut outcome = Outcome::Failed;
    for _ in 0..50 {
        let reply = client.chat().create(request.clone()).await?.choices.pop().ok_or("an empty reply")?.message;
        let Some(calls) = reply.tool_calls.filter(|calls| !calls.is_empty()) else {
            print(format_args!("{:?}\n", reply.content.unwrap_or_default()))?;
            outcome = Outcome::Succeeded;
            break;
        };
        let turn = ChatCompletionRequestAssistantMessageArgs::default().tool_calls(calls.clone()).build()?;
        request.messages.push(turn.into());
        for call in calls {
            let ChatCompletionMessageToolCalls::Function(call) = call else { continue };
            let given: Value = serde_json::from_str(&call.function.arguments).unwrap_or_default();
            let mut command = attempt.command("sh");
            command.args(["-c", given["command"].as_str().unwrap_or("echo 'no `command` was given'; false")]);
            let output = command.tool_call(&call.id).timeout(Duration::from_secs(120)).output().await?;
            let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            let content = format!("{text}({})", output.status).into();
            request.messages.push(ChatCompletionRequestToolMessage { content, tool_call_id: call.id }.into());
        }
    }
    let bundle = attempt.finish(outcome).await?;
    print(Stage::open(&bundle)?.review()?)?;
    Ok(0)
}
