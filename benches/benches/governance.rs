//! What a decision costs: under 1,000 rules, through `POST /govern` under load, and how soon the breaker holds.
//!
//! With `PERSISTING_BENCH_QUICK` set it takes few samples, to show that it works.

use std::{
    fs::File,
    hint::black_box,
    io::Write,
    path::Path,
    time::{Duration, Instant},
};

use benches::{Result, Samples, Target, report, selected};
use futures::future::try_join_all;
use globset::{Glob, GlobMatcher};
use pvisor_core::{
    Outcome, Run,
    governance::{
        Action, ActionKind, ActionRequest, Answer, Decision, Governor, RunState, TripMode, TripScope,
        authority::{AuditEvent, Authority, TokenRole},
    },
    policy::{ActionRule, Policy, Rulebook, Verdict},
};
use pvisor_gateway::governance::{RemoteGovernor, Routes, axum};
use serde_json::json;
use tokio::net::TcpListener;

const RULES: usize = 1000;
const ROUNDS: usize = 5;

/// A count, or a fiftieth of it in a quick run.
fn scaled(count: usize) -> usize {
    if std::env::var_os("PERSISTING_BENCH_QUICK").is_some() { count.div_ceil(50) } else { count }
}

/// A rule's verdict and pattern, and a name that only it matches. Patterns have four shapes, and a tenth of the rules forbid.
fn rule(kind: ActionKind, at: usize) -> (Verdict, String, String) {
    let (pattern, name) = match (kind, at % 4) {
        (ActionKind::Connection, 0 | 1) => (format!("*.team{at}.test:443"), format!("api.team{at}.test:443")),
        (ActionKind::Connection, _) => (format!("host{at}.test"), format!("host{at}.test:443")),
        (_, 0) => (format!("tool_{at}"), format!("tool_{at}")),
        (_, 1) => (format!("server{at}__*"), format!("server{at}__list_issues")),
        (_, 2) => (format!("*__action_{at}"), format!("tracker__action_{at}")),
        (_, _) => (format!("cli{at} *--flag*"), format!("cli{at} build --release --flag=on src/main.rs")),
    };
    (if at % 10 == 9 { Verdict::Never } else { Verdict::Allow }, pattern, name)
}

/// Every third rule on tools also has a condition on an argument.
fn policy(kind: ActionKind) -> Policy {
    (0..RULES).fold(Policy::new(), |policy, at| {
        let one = match rule(kind, at) {
            (Verdict::Never, pattern, _) => ActionRule::never(kind, pattern),
            (_, pattern, _) => ActionRule::allow(kind, pattern),
        };
        policy.rule(if kind == ActionKind::Tool && at % 3 == 0 { one.argument("to", ["*@example.test"]) } else { one })
    })
}

fn action(kind: ActionKind, at: usize) -> (Action, Verdict) {
    let (verdict, _, name) = rule(kind, at % RULES);
    (Action::new(kind, name, json!({"to": "ops@example.test", "number": at})), verdict)
}

/// The mean time for an action. Each verdict is checked.
fn time_each(actions: &[(Action, Verdict)], decide: impl Fn(&Action) -> Verdict) -> Result<Duration> {
    let begun = Instant::now();
    match actions.iter().find(|(action, verdict)| decide(black_box(action)) != *verdict) {
        Some((action, _)) => Err(format!("the wrong verdict on {action}").into()),
        None => Ok(begun.elapsed() / actions.len() as u32),
    }
}

/// The peer is what a host would write: a loop over compiled globs. It looks at no argument and names no rule.
fn local(kind: ActionKind) -> Result {
    let (policy, begun) = (policy(kind), Instant::now());
    let rulebook = Rulebook::new(&policy)?;
    println!("compiling {RULES} {kind} rules: {:.1} ms", begun.elapsed().as_secs_f64() * 1e3);
    let compile = |at| -> Result<(Verdict, GlobMatcher)> {
        let (verdict, pattern, _) = rule(kind, at);
        let any_port = if kind == ActionKind::Connection && !pattern.contains(':') { ":*" } else { "" };
        Ok((verdict, Glob::new(&(pattern + any_port))?.compile_matcher()))
    };
    let globs = (0..RULES).map(compile).collect::<Result<Vec<_>>>()?;
    let scan = |action: &Action| {
        let matching = globs.iter().filter(|(_, glob)| glob.is_match(&action.name));
        matching.map(|(verdict, _)| *verdict).max().unwrap_or(Verdict::Never)
    };
    let actions: Vec<_> = (0..scaled(5 * RULES)).map(|at| action(kind, at * 7)).collect();
    let (mut ours, mut theirs) = (Samples::default(), Samples::default());
    for _ in 0..ROUNDS {
        ours.push(time_each(&actions, |action| rulebook.decide(action).verdict)?);
        theirs.push(time_each(&actions, scan)?);
    }
    let peer = ("a loop over the globs", theirs.median_ms() * 1e3);
    report(&format!("a {kind} under {RULES} rules"), "µs", ours.median_ms() * 1e3, peer, Target::AtMost(1.0));
    Ok(())
}

/// One contender's calls at one number of clients.
#[derive(Default)]
struct Load {
    rounds: Samples,
    calls: Vec<Duration>,
}

impl Load {
    /// Sends the actions with these numbers, and returns how many were allowed.
    async fn round(
        &mut self,
        governor: &RemoteGovernor,
        numbers: std::ops::Range<usize>,
        clients: usize,
    ) -> Result<usize> {
        let client = |first: usize| {
            let (governor, numbers) = (governor.clone(), (numbers.start + first..numbers.end).step_by(clients));
            tokio::spawn(async move {
                let mut calls = Vec::new();
                for at in numbers {
                    let (request, begun) = (ActionRequest::new(action(ActionKind::Tool, at).0), Instant::now());
                    let answer = governor.decide(&request).await?.answer;
                    calls.push((begun.elapsed(), answer));
                }
                Result::Ok(calls)
            })
        };
        let done = self.rounds.time(async { Ok(try_join_all((0..clients).map(client)).await?) }).await?;
        let calls = done.into_iter().collect::<Result<Vec<_>>>()?.concat();
        self.calls.extend(calls.iter().map(|(time, _)| *time));
        Ok(calls.iter().filter(|(_, answer)| *answer == Answer::Allow).count())
    }

    fn percentile_ms(&mut self, percent: usize) -> f64 {
        self.calls.sort_unstable();
        self.calls[self.calls.len() * percent / 100].as_secs_f64() * 1e3
    }
}

/// What any durable answer has to wait for.
fn flush_ms(folder: &Path) -> Result<f64> {
    let (mut file, mut samples) = (File::create(folder.join("flushed"))?, Samples::default());
    for _ in 0..scaled(500) {
        let begun = Instant::now();
        file.write_all(&[b'x'; 512])?;
        file.sync_all()?;
        samples.push(begun.elapsed());
    }
    Ok(samples.median_ms())
}

/// The peer is a route of the same server that reads the request and allows it, with no token, rule or record.
async fn govern(folder: &Path) -> Result {
    let authority = Authority::open(folder.join("govern.db")).await?;
    authority.set_policy(&policy(ActionKind::Tool))?;
    let token = authority.issue_token("bench", TokenRole::Runner).await?;
    let allow = async |_: axum::Json<ActionRequest>| axum::Json(Decision::allow("anything goes"));
    let app = axum::Router::new().route("/bare/govern", axum::routing::post(allow));
    let app = app.nest("/real", Routes::new(authority.clone()).into_router());
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(axum::serve(listener, app).into_future());
    let remote = |path| RemoteGovernor::new(&format!("http://{address}/{path}"), token.as_str());
    let (real, bare, mut sent, mut allowed) = (remote("real")?, remote("bare")?, 0, 0);

    for (clients, calls) in [(1, scaled(500)), (16, scaled(4000)), (128, scaled(12_800))] {
        let (mut ours, mut theirs) = (Load::default(), Load::default());
        for _ in 0..ROUNDS {
            allowed += ours.round(&real, sent..sent + calls, clients).await?;
            theirs.round(&bare, sent..sent + calls, clients).await?;
            sent += calls;
        }
        let case = |what| format!("/govern with {clients} clients, {what}");
        let rate = |load: &Load| calls as f64 / load.rounds.median_ms() * 1e3;
        report(&case("rate"), "calls/s", rate(&ours), ("a bare route", rate(&theirs)), Target::None);
        for (what, percent) in [("median", 50), ("99th percentile", 99)] {
            let peer = ("a bare route", theirs.percentile_ms(percent));
            report(&case(what), "ms", ours.percentile_ms(percent), peer, Target::None);
        }
    }
    println!("appending 512 bytes and flushing them: {:.3} ms", flush_ms(folder)?);
    check_chain(&Authority::open(folder.join("govern.db")).await?, sent, allowed).await
}

/// Fails unless the chain verifies and holds each call once, with the answer that was given.
async fn check_chain(authority: &Authority, sent: usize, allowed: usize) -> Result {
    let begun = Instant::now();
    let verification = authority.verify(None).await?;
    let took = begun.elapsed();
    let (mut numbers, mut allows) = (Vec::new(), 0);
    for entry in authority.audit(0, u64::MAX).await? {
        if let AuditEvent::Decision { action, decision, .. } = entry.event {
            numbers.push(action.arguments["number"].as_u64().ok_or("an entry without its number")?);
            allows += usize::from(decision.answer == Answer::Allow);
        }
    }
    numbers.sort_unstable();
    if !verification.is_intact() || !numbers.iter().copied().eq(0..sent as u64) || allows != allowed {
        return Err(
            format!("{} of {sent} calls and {allows} of {allowed} allows: {verification}", numbers.len()).into()
        );
    }
    println!("the audit chain holds each of the {sent} calls once; verifying it took {:.3} s", took.as_secs_f64());
    Ok(())
}

/// From the call that trips it, on connections of its own, until a Run of 20 processes is paused or its command is dead.
async fn breaker(folder: &Path) -> Result {
    let (host, operator) =
        (Authority::open(folder.join("runs.db")).await?, Authority::open(folder.join("runs.db")).await?);
    for mode in [TripMode::Pause, TripMode::End] {
        let mut slowest = Duration::ZERO;
        let trips = scaled(20);
        for round in 0..trips {
            let attempt = Run::builder(folder.join(format!("{mode:?}-{round}"))).governor(host.clone()).start().await?;
            let script = "for _ in $(seq 19); do sleep 1000 & done; wait";
            let mut command = attempt.command("sh").args(["-c", script]).spawn().await?;
            // Each trip falls at another point between two pulses.
            tokio::time::sleep(Duration::from_millis(200 + 10 * round as u64)).await;
            let begun = Instant::now();
            operator.trip(TripScope::Run(attempt.run_id()), mode, "a benchmark").await?;
            if mode == TripMode::End {
                command.wait().await?;
            }
            while mode == TripMode::Pause
                && !operator.live_runs().await?.iter().any(|run| run.state == RunState::Paused)
            {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            slowest = slowest.max(begun.elapsed());
            attempt.finish(Outcome::Failed).await?;
        }
        let case = format!("the breaker's {mode:?}, slowest of {trips}");
        report(&case, "ms", slowest.as_secs_f64() * 1e3, ("the promise", 1000.0), Target::AtMost(1.0));
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result {
    // The temporary folder may be in memory, where a flush costs nothing.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    if selected("local") {
        [ActionKind::Tool, ActionKind::Command, ActionKind::Connection].into_iter().try_for_each(local)?;
    }
    if selected("govern") {
        govern(folder.path()).await?;
    }
    if selected("breaker") {
        breaker(folder.path()).await?;
    }
    Ok(())
}
