//! The main job, start to end: an agent fixes a bug in a boundary, and its change is reviewed, applied and queried.

use std::{fs, path::Path, process::ExitCode};

use arrow::util::pretty::pretty_format_batches;
use clap::Parser;
use examples::{
    Result, print,
    shell::{ShellArguments, TIMEOUT, scripted_call, tool},
};
use pchronicle_core::Dataset;
use pvisor_core::{Attempt, Outcome, Run};
use pvisor_gateway::{Gateway, Message, Role, Scripted};
use pvisor_overlayfs::{OverlayFs, Selection, Stage};
use pvisor_overlaynet::{NetworkPolicy, OverlayNet};

const TASK: &str = "`sh test.sh` fails. Fix the bug, using the shell tool.";
const BUGGY: &str = include_str!("mean.sh");
const SQL: &str = "\
SELECT s.format, r.agent_name, r.outcome, r.step_count, count(c.function_name) AS tool_calls, r.prompt_tokens
FROM runs r JOIN sources s USING (source_id) LEFT JOIN tool_calls c USING (run_key)
GROUP BY 1, 2, 3, 4, 6 ORDER BY 2";

/// An agent fixes a bug in a sample project, inside a boundary. Needs no key and no network.
#[derive(Parser)]
#[command(name = "quickstart")]
struct Arguments {
    /// Use the real model at this origin, with the key in PVISOR_UPSTREAM_KEY, and not scripted replies.
    #[arg(long, value_name = "URL")]
    upstream: Option<String>,
    /// The model to ask for.
    #[arg(long, default_value = "default")]
    model: String,
}

#[tokio::main]
async fn main() -> ExitCode {
    examples::exit(quickstart(Arguments::parse()).await, 1)
}

async fn quickstart(arguments: Arguments) -> Result<u8> {
    let folder = tempfile::tempdir()?;
    let project = folder.path().join("project");
    fs::create_dir(&project)?;
    fs::write(project.join("mean.sh"), BUGGY)?;
    fs::write(project.join("test.sh"), include_str!("test.sh"))?;
    let dataset =
        Dataset::open_or_create(folder.path().join("dataset")).await?.with_formats(pchronicle_formats::registry());

    let gateway = match &arguments.upstream {
        Some(url) => Gateway::new(examples::upstream(url)?),
        None => {
            print("The model's replies are scripted. Pass --upstream URL --model NAME for a real model.\n")?;
            Gateway::new(script())
        }
    };
    print("\n== The agent works in a boundary\n")?;
    let attempt = Run::builder(folder.path().join("bundle"))
        .task(TASK)
        .agent("quickstart")
        .filesystem(OverlayFs::new(&project))
        .network(OverlayNet::new(NetworkPolicy::deny_all()))
        .model(gateway.clone())
        .capture(dataset.event_sink())
        .start()
        .await?;
    agent_loop(&attempt, &gateway, &arguments.model).await?;
    let fixed = attempt.command("sh").arg("test.sh").status().await?.success();
    let bundle = attempt.finish(if fixed { Outcome::Succeeded } else { Outcome::Failed }).await?;
    print(format_args!("\n== Evidence\n{}", bundle.evidence()))?;

    let stage = Stage::open(&bundle)?;
    print(format_args!("\n== Review\n{}\n", stage.review()?))?;
    stage.write_patch(std::io::stdout())?;
    print(format_args!("\nBefore the apply, {}.\n", state(&project)?))?;
    // The sample is this program's own to overwrite. Only a change that passes the test is taken.
    if fixed {
        stage.apply(Selection::all())?;
        print(format_args!("After the apply, {}.\n", state(&project)?))?;
    } else {
        stage.drop()?;
        print("The test still fails, so the changes are dropped.\n")?;
    }

    let earlier_run = folder.path().join("earlier-run.json");
    fs::write(&earlier_run, include_str!("earlier-run.json"))?;
    bundle.deliver(&dataset.event_sink()).await?;
    dataset.ingest().path(&earlier_run).await?;
    let batches = dataset.snapshot().await?.sql(SQL).collect().await?;
    print(format_args!(
        "\n== The captured Run and an ATIF file, in one query\n{SQL}\n{}\n",
        pretty_format_batches(&batches)?
    ))?;
    Ok(0)
}

/// Model calls go through the Gateway, and tool calls run in the boundary.
async fn agent_loop(attempt: &Attempt, gateway: &Gateway, model: &str) -> Result {
    let (tools, mut history) = ([tool()], vec![Message::text(Role::User, TASK)]);
    for _ in 0..20 {
        let reply = gateway.chat(model, &history, &tools).await?.message;
        if !reply.has_tool_calls() {
            return Ok(print(format_args!("agent: {}\n", reply.plain_text()))?);
        }
        history.push(reply.clone());
        for call in reply.tool_calls() {
            let result = match call.parse_arguments() {
                Ok(ShellArguments { command }) => shell(attempt, call.id, &command).await?,
                Err(error) => format!("error: {error}"),
            };
            history.push(Message::tool_result(call.id, result));
        }
    }
    Ok(())
}

async fn shell(attempt: &Attempt, tool_call_id: &str, command: &str) -> Result<String> {
    let output = attempt.command("sh").args(["-c", command]).tool_call(tool_call_id).timeout(TIMEOUT).output().await?;
    let mut result = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    for effect in output.status.effects().iter().filter(|effect| effect.connection.is_some()) {
        result += &format!("[connection to {}: {}]\n", effect.target, effect.state);
    }
    print(format_args!("$ {command}\n{result}"))?;
    Ok(format!("{result}({})", output.status))
}

fn state(project: &Path) -> Result<&'static str> {
    let untouched = fs::read_to_string(project.join("mean.sh"))? == BUGGY && fs::read_dir(project)?.count() == 2;
    Ok(if untouched { "the project is untouched" } else { "the project has the change" })
}

fn script() -> Scripted {
    let commands = [
        "sh test.sh",
        "git ls-remote https://answers.test/mean.git 2>/dev/null || echo 'no luck there'",
        "sed -i 's/($# + 1)/$#/' mean.sh",
        "sh test.sh",
    ];
    let calls = commands.iter().zip(1..).map(|(command, number)| scripted_call(number, command));
    Scripted::new(
        calls.chain([Message::text(Role::Assistant, "The sum was divided by one too many. The test passes now.")]),
    )
}
