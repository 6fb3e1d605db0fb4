//! Serves the governance routes on loopback, with a page for the person who approves.

use std::{net::Ipv4Addr, path::PathBuf, process::ExitCode, time::Duration};

use axum::{Router, http::header, routing::get};
use clap::Parser;
use examples::{Result, message, print};
use pvisor_core::{
    Error, Outcome, Run,
    governance::{
        ActionKind,
        authority::{Authority, TokenRole},
    },
    policy::{ActionRule, Policy},
};
use pvisor_gateway::governance::Routes;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};

/// The holder of the runners' tokens.
const RUNNER: &str = "runner";

/// The page runs its own script and nothing else, cannot turn a string into markup, and cannot be framed.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; require-trusted-types-for 'script'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// Serves a page on loopback with the live Runs, the requests that wait for approval, and the breaker.
///
/// It prints the page's address, which holds an admin's token, and what `run --governor` needs.
#[derive(Parser)]
#[command(name = "approvals")]
struct Arguments {
    /// A SQLite file. Keep it where no Run can see it.
    #[arg(required_unless_present_any = ["demo", "postgres"])]
    database: Option<PathBuf>,
    /// A Postgres connection string, in place of the file.
    #[arg(long, value_name = "CONNECTION", conflicts_with = "database")]
    postgres: Option<String>,
    /// Rules and tripwires for every Run, beside each Run's own.
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// The port. By default a free one is taken.
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,
    /// The tenant that the tokens belong to.
    #[arg(long, default_value = "default")]
    tenant: String,
    /// Your name in the audit chain.
    #[arg(long, default_value = "operator")]
    name: String,
    /// Revoke the runners' tokens of earlier starts. Otherwise they hold for their 30 days, so that Runs outlive a restart.
    #[arg(long)]
    revoke: bool,
    /// Also start a Run that keeps asking for approval.
    #[arg(long)]
    demo: bool,
}

#[tokio::main]
async fn main() -> ExitCode {
    examples::exit(serve(Arguments::parse()).await, 1)
}

async fn serve(arguments: Arguments) -> Result<u8> {
    let policy = arguments.policy.map(Policy::from_file).transpose()?.unwrap_or_default();
    if !policy.is_only_rules() {
        return Err("--policy: files, network and limits are held by a boundary, so give them to `run --policy`".into());
    }
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, arguments.port)).await;
    let listener = listener.map_err(|cause| format!("--port {}: {cause}", arguments.port))?;
    let scratch = tempfile::tempdir()?;
    let database = arguments.database.unwrap_or_else(|| scratch.path().join("governance.db"));
    let authority = match &arguments.postgres {
        Some(connection) => Authority::connect(connection).await?,
        None => Authority::open(database).await?,
    };
    let authority = authority.tenant(&arguments.tenant)?;
    authority.set_policy(&policy)?;

    authority.revoke_tokens(&arguments.name).await?;
    if arguments.revoke {
        authority.revoke_tokens(RUNNER).await?;
    }
    let admin = authority.issue_token(&arguments.name, TokenRole::Admin).await?;
    let runner = authority.issue_token(RUNNER, TokenRole::Runner).await?;
    let (address, mut terminate) = (listener.local_addr()?, signal(SignalKind::terminate())?);
    // A fragment is sent to no server, so the token stays out of logs.
    print(format_args!("page: http://{address}/#{admin}\ngovernor: http://{address}/api\nrunner's token: {runner}\n"))?;
    message("To govern a command: PVISOR_GOVERNOR_TOKEN=<runner's token> run --governor <governor> ...");

    let app = page().nest("/api", Routes::new(authority.clone()).into_router());
    tokio::select! {
        served = axum::serve(listener, app).into_future() => served?,
        Err(error) = demo(&authority, scratch.path().join("bundle")), if arguments.demo => return Err(error),
        _ = tokio::signal::ctrl_c() => {}
        _ = terminate.recv() => {}
    }
    Ok(0)
}

/// Three fixed files. All that they show comes from the routes, and so needs the token.
fn page() -> Router {
    let files = [
        ("/", "text/html; charset=utf-8", include_str!("page.html")),
        ("/page.css", "text/css; charset=utf-8", include_str!("page.css")),
        ("/page.js", "text/javascript; charset=utf-8", include_str!("page.js")),
    ];
    files.into_iter().fold(Router::new(), |router, (path, kind, text)| {
        let headers = [(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY)];
        router.route(path, get((headers, text)))
    })
}

/// Asks to deploy one release after another, until the breaker ends the Run.
async fn demo(authority: &Authority, bundle: PathBuf) -> Result {
    let policy =
        Policy::new().rule(ActionRule::ask(ActionKind::Command, "echo deploying *").id("deploys need approval"));
    let run = Run::builder(bundle).task("Ship the next release").policy(policy);
    let attempt = run.governor(authority.actor("demo")?).start().await?;
    for release in 1.. {
        match attempt.command("echo").arg("deploying").arg(format!("v{release}")).output().await {
            Ok(output) => message(String::from_utf8_lossy(&output.stdout).trim_end()),
            Err(Error::Denied(denial)) if denial.ends_attempt() => break,
            Err(Error::Denied(denial)) => message(denial),
            Err(error) => return Err(error.into()),
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
    message(format_args!("the Run's outcome: {}", attempt.finish(Outcome::Succeeded).await?.outcome()));
    Ok(())
}
