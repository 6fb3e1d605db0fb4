//! Continuation fidelity: how often a real model, cut off after step N, gives the original's next reply.

use std::{collections::HashSet, time::Duration};

use pvisor_core::{Outcome, Run};
use pvisor_gateway::HttpUpstream;

use super::*;

const TASKS: [[&str; 7]; 4] = [
    [
        "Print hello.",
        "Make a folder src.",
        "List the files.",
        "Make a file a.txt.",
        "Show a.txt.",
        "Remove a.txt.",
        "Print bye.",
    ],
    [
        "Write 5 to n.txt.",
        "Show n.txt.",
        "Count its lines.",
        "Copy it to m.txt.",
        "Compare both.",
        "Sort m.txt.",
        "Delete m.txt.",
    ],
    [
        "Print the folder's path.",
        "Print the numbers 1 to 3.",
        "Add 2 and 3.",
        "Find sh.",
        "Print a tab.",
        "Reverse abc.",
        "Exit.",
    ],
    [
        "Make a script run.sh.",
        "Make it executable.",
        "Run it.",
        "Rename it go.sh.",
        "Search it for echo.",
        "Link to it.",
        "List all.",
    ],
];

/// An agent that takes a command from each reply and runs it in a boundary, for so many replies.
async fn work(run: Run, gateway: Gateway, day: &str, orders: &[&str]) -> (Bundle, Vec<String>) {
    let attempt = run.model(gateway.clone()).start().await.unwrap();
    let mut messages = vec![
        json!({"role": "system", "content": format!("Today is {day}. Answer with one shell command and nothing else.")}),
        json!({"role": "user", "content": "Print ready."}),
        json!({"role": "assistant", "content": "echo ready"}),
    ];
    let (mut output, mut replies) = ("ready\n".to_owned(), Vec::new());
    for order in orders {
        messages.push(json!({"role": "user", "content": format!("Output: {output:.60}\n{order}")}));
        let request = json!({"model": "smol", "messages": messages, "temperature": 0, "max_tokens": 12});
        let reply = gateway.post(CHAT, &request).await.unwrap();
        let text = reply["choices"][0]["message"]["content"].as_str().unwrap().to_owned();
        let ran = attempt.command("sh").args(["-c", &text]).timeout(Duration::from_secs(10)).output().await.unwrap();
        output = String::from_utf8_lossy(&[ran.stdout, ran.stderr].concat()).into();
        messages.push(json!({"role": "assistant", "content": text}));
        replies.push(text);
    }
    (attempt.finish(Outcome::Succeeded).await.unwrap(), replies)
}

#[tokio::test]
#[ignore = "needs the real model at PERSISTING_TEST_MODEL_URL"]
async fn slow_continuation_fidelity_of_a_real_model() {
    let url = std::env::var("PERSISTING_TEST_MODEL_URL").expect("PERSISTING_TEST_MODEL_URL is not set");
    let live = || Gateway::builder().upstream(HttpUpstream::new(&url).unwrap().key("test-key"));
    let (folder, days) = (tempfile::tempdir().unwrap(), ["Monday 3 March", "Friday 19 December"]);
    let (mut originals, mut distinct) = (Vec::new(), HashSet::new());
    for (task, orders) in TASKS.iter().enumerate() {
        let run = Run::builder(folder.path().join(task.to_string()));
        let (bundle, replies) = work(run, live().build().unwrap(), days[0], orders).await;
        println!("task {task}: {replies:?}");
        distinct.extend(replies[1..].iter().cloned());
        originals.push((Original::from_bundle(&bundle).unwrap(), replies));
    }
    println!("{} distinct replies follow the cuts", distinct.len());
    for day in days {
        let (mut cuts, mut verified, mut equal) = (0, 0, 0);
        for (task, (original, replies)) in originals.iter().enumerate() {
            for step in 1..replies.len() {
                let prefix = original.prefix(step as u64).unwrap();
                let replay = Replay::new(&prefix);
                let gateway = live().replay(&replay).build().unwrap();
                let run = prefix.run(folder.path().join(format!("{day}-{task}-{step}")));
                let (_, fresh) = work(run, gateway.clone(), day, &TASKS[task][..=step]).await;
                assert_eq!((&fresh[..step], gateway.spent().calls), (&replies[..step], 1));
                let fidelity = replay.fidelity();
                let is_equal = fidelity.first_live_reply.as_ref().unwrap().diff.is_none();
                assert_eq!(is_equal, fresh[step].trim() == replies[step].trim());
                if !(is_equal && fidelity.is_verified()) {
                    println!("{day}, task {task}: {fidelity}");
                }
                (cuts, verified, equal) =
                    (cuts + 1, verified + u32::from(fidelity.is_verified()), equal + u32::from(is_equal));
            }
        }
        println!("on {day}: {cuts} cuts, {verified} prefixes verified, {equal} next replies equal");
        assert!(cuts >= 20 && verified > 0);
    }
}
