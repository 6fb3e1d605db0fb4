//! Other producers' trajectories, answered in each API.

use std::{fs::File, panic::AssertUnwindSafe, path::Path};

use futures::FutureExt;
use pchronicle_core::{format::ReadOptions, model::Trajectory};
use pvisor_gateway::{
    Api, Fold,
    replay::{Original, Replay, ReplayError, ReplayVerdict},
};

use super::*;

const APIS: [(Api, &str); 4] = [
    (Api::Chat, "/v1/chat/completions"),
    (Api::Responses, "/v1/responses"),
    (Api::Anthropic, "/v1/messages"),
    (Api::Gemini, "/v1beta/models/m:generateContent"),
];

/// The words and the tools of a reply.
fn gist(reply: &Message) -> impl Iterator<Item = char> {
    let tools: String = reply.tool_calls().map(|call| format!("[{}]", call.name)).collect();
    (reply.plain_text() + &tools).chars().filter(|c| !c.is_whitespace()).collect::<Vec<_>>().into_iter()
}

/// Asks for each step with the prefix before it, up to a call without a result. It gives the number served.
async fn ask_for_each_step(name: &str, trajectory: &Trajectory, (api, path): (Api, &str)) -> usize {
    let said = trajectory.transcript();
    let original = match Original::from_transcript(said.clone()) {
        Err(ReplayError::NoReplies) => return 0,
        original => original.unwrap(),
    };
    let (replay, mut served) = (Replay::new(&original.whole()), 0);
    let gateway = Gateway::builder().replay(&replay).build().unwrap();
    let mut due = said.iter().filter(|said| said.role == Role::Assistant).flat_map(gist);
    for step in 0..original.steps() {
        let mut request = match original.prefix(step).unwrap().messages(api) {
            Err(error @ ReplayError::IncompleteBatch { .. }) => {
                println!("{name}, {api:?}: {error}");
                break;
            }
            request => request.unwrap(),
        };
        request["model"] = "m".into();
        served += 1;
        let reply = gateway.post(path, &request).await;
        let mut fold = Fold::json(api);
        fold.push(
            reply.unwrap_or_else(|cause| panic!("{name}, {api:?}, step {served}: {cause}")).to_string().as_bytes(),
        )
        .unwrap();
        let reply = fold.finish().messages.pop().unwrap_or_else(|| Message::text(Role::Assistant, ""));
        let got: String = gist(&reply).collect();
        assert_eq!(got, due.by_ref().take(got.chars().count()).collect::<String>(), "{name}, {api:?}, step {served}");
    }
    assert!(served < original.steps() as usize || due.next().is_none(), "{name}, {api:?}: something was left out");
    let fidelity = replay.fidelity();
    assert_ne!(fidelity.verdict, ReplayVerdict::Diverged, "{name}, {api:?}: {:.600}", fidelity.to_string());
    served
}

#[tokio::test]
#[ignore = "needs the samples"]
async fn every_sample_is_prepared_and_answered_step_by_step_in_each_api() {
    let beside = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/samples");
    let samples = std::env::var_os("PERSISTING_SAMPLES").map_or_else(beside, PathBuf::from);
    let expected = fs::read(samples.join("expected.json")).expect("the samples are missing; set PERSISTING_SAMPLES");
    let (mut served, mut with_subagents, mut failures) = ([0; 4], 0, 0);
    for name in serde_json::from_slice::<serde_json::Map<_, _>>(&expected).unwrap().keys() {
        let file = File::open(samples.join(name)).unwrap();
        let runs = pchronicle_formats::registry().read_all(name, file, &ReadOptions::default()).unwrap().trajectories;
        for trajectory in &runs {
            for (served, api) in served.iter_mut().zip(APIS) {
                // One run shows every sample that fails.
                match AssertUnwindSafe(ask_for_each_step(name, trajectory, api)).catch_unwind().await {
                    Ok(steps) => *served += steps,
                    Err(_) => failures += 1,
                }
            }
        }
        let count = runs.len();
        let family = examples::original(&[(name.clone(), runs)], 0);
        with_subagents += usize::from(family.is_ok_and(|(_, left_out)| left_out + 1 < count));
    }
    println!("{served:?} steps, {with_subagents} files with subagents");
    assert_eq!(failures, 0);
    assert!(served.iter().all(|&steps| steps == served[0] && steps > 200) && with_subagents > 0);
}
