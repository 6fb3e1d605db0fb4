//! How the time to prepare a prefix grows with its length. The peer is the same work at the shortest length.

use std::{hint::black_box, path::Path};

use benches::{Result, Samples, Target, report};
use bundle::{Bundle, Identity, Outcome, Recorder};
use pvisor_gateway::{Api, Gateway, Message, Part, Role, Scripted, replay::Original};
use serde_json::json;

/// A debug build only shows that it runs.
const LENGTHS: [usize; 4] = if cfg!(debug_assertions) { [20, 40, 80, 160] } else { [125, 250, 500, 1000] };
const ROUNDS: usize = if cfg!(debug_assertions) { 3 } else { 15 };

/// A real recording, in which the agent resends its whole history with each call, and each result has 1 KiB.
async fn record(folder: &Path, steps: usize) -> Result<(Bundle, Vec<Message>)> {
    let recorder = Recorder::create(folder.join(steps.to_string()), Identity::new())?;
    let replies = (0..=steps).map(|step| {
        let call = Part::tool_call(format!("call_{step}"), "shell", json!({"command": format!("cat src/{step}.rs")}));
        Message::new(Role::Assistant, vec![Part::text(format!("Next comes file {step}.")), call])
    });
    let gateway = Gateway::builder().upstream(Scripted::new(replies)).recorder(recorder.clone()).build()?;
    let mut history = vec![Message::text(Role::User, "Read every file.")];
    for step in 0..=steps {
        let result = Message::tool_result(format!("call_{step}"), format!("let line = {step:04};\n").repeat(60));
        history.extend([gateway.chat("m", &history, &[]).await?.message, result]);
    }
    gateway.close()?;
    Ok((recorder.seal(Outcome::Succeeded)?, history))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let (folder, mut records) = (tempfile::tempdir()?, Vec::new());
    for steps in LENGTHS {
        records.push(record(folder.path(), steps).await?);
    }
    let cases = [
        ("Bundle, own API", true, Api::Chat),
        ("Bundle, other API", true, Api::Anthropic),
        ("transcript", false, Api::Anthropic),
    ];
    for (case, from_bundle, api) in cases {
        let mut samples = LENGTHS.map(|_| Samples::default());
        for _ in 0..ROUNDS {
            for ((samples, (bundle, transcript)), steps) in samples.iter_mut().zip(&records).zip(LENGTHS) {
                let transcript = transcript.clone();
                let prepare = async {
                    let original = match from_bundle {
                        true => Original::from_bundle(&Bundle::open(bundle.path())?)?,
                        false => Original::from_transcript(transcript)?,
                    };
                    let prefix = original.prefix(steps as u64)?;
                    black_box(prefix.warnings());
                    Ok(prefix.messages(api)?)
                };
                assert_eq!(samples.time(prepare).await?["messages"].as_array().map(Vec::len), Some(2 * steps + 1));
            }
        }
        let per_step = |at: usize| samples[at].median_ms() * 1e3 / LENGTHS[at] as f64;
        for (at, steps) in LENGTHS.into_iter().enumerate().skip(1) {
            // Quadratic growth would give a ratio of 8 at 1,000 steps.
            report(
                &format!("{case}, {steps} steps"),
                "µs a step",
                per_step(at),
                (&format!("{} steps", LENGTHS[0]), per_step(0)),
                Target::AtMost(1.5),
            );
        }
    }
    Ok(())
}
