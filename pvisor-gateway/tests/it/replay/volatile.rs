//! Times and random ids in tool results are no divergence, and everything else still is.

use pvisor_gateway::{
    Gateway, Message, Part, Role,
    replay::{Original, Replay},
};

fn call(id: &str, arguments: &str) -> Message {
    Message::new(Role::Assistant, vec![Part::tool_call(id, "sh", arguments)])
}

/// Whether the replay is verified, and the arguments that it served for the second call.
async fn replay([first, second]: [&str; 2], recorded: &str, fresh: &str) -> (bool, String) {
    let said = |result: &str| {
        vec![Message::text(Role::User, "Work."), call("one", first), Message::tool_result("one", result)]
    };
    let original = Original::from_transcript(said(recorded).into_iter().chain([call("two", second)])).unwrap();
    let replay = Replay::new(&original.whole());
    let gateway = Gateway::builder().replay(&replay).build().unwrap();
    gateway.chat("m", &said(fresh)[..1], &[]).await.unwrap();
    let served = gateway.chat("m", &said(fresh), &[]).await.unwrap().message;
    (replay.fidelity().is_verified(), served.tool_calls().next().unwrap().arguments.to_owned())
}

/// The two texts that `a«b|c»d` stands for.
fn both(pattern: &str) -> [String; 2] {
    [0, 1].map(|side| {
        let pieces = pattern.split(['«', '»']).enumerate();
        pieces.map(|(at, piece)| if at % 2 == 0 { piece } else { piece.split('|').nth(side).unwrap() }).collect()
    })
}

#[tokio::test]
async fn what_differs_on_every_run_is_passed_over() {
    let patterns = [
        "Chunk ID: «663e2c|a26b40»\nWall time: «0.0000|12.5» seconds\nProcess exited with code 3\nOriginal token count: «2|3»\nOutput:\n",
        "Script failed\nWall time «0.1|0.2» seconds\nOutput:\n",
        r#"{"chunk_id":"«a99d57|0b»","wall_time_seconds":«0.3|1e-6»,"session_id":«42642|7»,"original_token_count":0,"output":""}"#,
        "agentId: «af74a0ae80a2|ae12c1499073» (to: '«af74a0ae80a2|ae12c1499073»')\n<usage>subagent_tokens: «9|10»\ntool_uses: 3\nduration_ms: «437|9»</usage>",
        "<untrusted_context>\nOutput: 2 passed in «0.01|0.20»s\nBackground PIDs: «54|61»\nProcess Group PGID: «52|59»\n</untrusted_context>",
        "<task id=\"ses_«d3588bd|f00ba12»\" state=\"completed\">",
        "«===|==» 1 failed, 2 passed in «0.12s ===|61.00s (0:01:01) ==»",
        r#"{"returncode": 0, "output": "..\nRan 2 tests in «0.001|0.003»s\n\nOK\n"}"#,
        "test result: ok. 1 passed; 0 filtered out; finished in «0.00|0.41»s\nok  \texample.com/a\t«0.002|0.1»s",
        "  ✓ adds«| (3 ms)»\nTime:        «0.4 s|1 s, estimated 2 s»",
        "-rw-r--r-- 1 me me 12 «Dec 31 04:58|Jan  1 10:00» a",
        "[main «4e1c0a2|9b7d113»] Fix\n«4e1c0a2|9b7d113» Fix",
        "wrote /tmp/tmp«ab_d1234|zz99xx00»/a as pid «7|81»",
    ];
    for pattern in patterns {
        let [recorded, fresh] = both(pattern);
        assert!(replay(["{}"; 2], &recorded, &fresh).await.0, "{pattern}");
    }
    assert!(replay([r#""serve & echo $!""#, "{}"], "54\n", "61\n").await.0);
}

#[tokio::test]
async fn a_real_difference_beside_it_still_diverges() {
    let header = "Chunk ID: «1|2»\nWall time: «1|2» seconds\nProcess exited with code";
    let patterns = [
        &format!("{header} «0|3»\nOriginal token count: 2\nOutput:\n"),
        &format!("{header} 0\nOriginal token count: 2\nOutput:\nWall time: «1|2» seconds\n"),
        &format!("{header} 0\nOriginal token count: «87224|87225»\nOutput:\nWarning: truncated output\n"),
        "<usage>subagent_tokens: 9\ntool_uses: «3|4»\nduration_ms: «1|2»</usage>",
        "Process Group PGID: «1|2»\nProcess Group PGID: 5",
        "«2|3» passed in «0.01|0.20»s",
        "the timeout is «10|20»s",
        "-rw-r--r-- 1 me me «12|13» «Dec 31 04:58|Jan  1 10:00» a",
        "«77ff0473|88ff0473»-b57b-4b3d-a30f-d90f902f3320",
        "/tmp/«report|summary».txt",
        "«54|61»\n",
    ];
    for pattern in patterns {
        let [recorded, fresh] = both(pattern);
        assert!(!replay(["{}"; 2], &recorded, &fresh).await.0, "{pattern}");
    }
    assert!(!replay([r#""wc -l; serve & echo $!""#, "{}"], "3\n54\n", "4\n54\n").await.0);
}

#[tokio::test]
async fn a_reply_that_quotes_an_id_is_served_with_the_fresh_one() {
    let cases = [
        (
            "Wall time: 1 seconds\nProcess running with session ID «4961|77»\n",
            r#"{"session_id":«4961|77»,"yield_time_ms":4961}"#,
        ),
        ("Started with PID «54|61»", r#"{"command":"head -54 log; kill -9 «54|61»"}"#),
        ("/tmp/tmp.«AbCdEf1234|ZyXwVu9876»", r#"{"command":"cd /tmp\ncat tmp.«AbCdEf1234|ZyXwVu9876» xAbCdEf1234"}"#),
    ];
    for (result, arguments) in cases {
        let ([recorded, fresh], [quoting, expected]) = (both(result), both(arguments));
        assert_eq!(replay(["{}", &quoting], &recorded, &fresh).await, (true, expected));
    }
}

#[tokio::test]
async fn the_hash_and_date_of_a_commit_are_passed_over_only_if_the_replay_has_made_one() {
    let hash = format!("«{}|{}»", "a1".repeat(20), "b2".repeat(20));
    let log =
        format!("commit {hash} (HEAD -> main)\nAuthor: Me\nDate:   Thu Dec 31 06:09:«12|47» 2026 +0000\n\n    Fix\n");
    for (command, pattern, is_verified) in [
        ("git commit -qam Fix; git log -1", &*log, true),
        ("git commit -qam Fix; git rev-parse HEAD", &hash, true),
        ("git commit -qam Fix; git log --oneline", "«4e1c0a2|9b7d113» Fix", true),
        ("git log -1", &log, false),
        ("git commit -qam Fix; git log -1", &log.replace("Fix", "«Fix|Break»"), false),
        ("git commit -qam Fix; sha1sum a", &format!("{hash}  a"), false),
    ] {
        let [recorded, fresh] = both(pattern);
        assert_eq!(
            replay([&format!("{command:?}"), "{}"], &recorded, &fresh).await.0,
            is_verified,
            "{command}: {pattern}"
        );
    }
}

#[tokio::test]
async fn another_prompt_is_a_divergence_and_another_day_or_context_is_not() {
    let rig =
        crate::harness::Rig::new(Gateway::builder().upstream(pvisor_gateway::Scripted::new(super::script()))).await;
    super::agent(&rig, super::PLAIN, "Work. It is Monday.", super::echo).await;
    let prefix = Original::from_bundle(&rig.seal()).unwrap().whole();
    let in_context = "<system-reminder>In /b</system-reminder>\nWork. It is Friday.";
    for (prompt, is_strict, divergence, calls) in
        [(in_context, true, None, 3), ("Delete everything", false, Some(1), 3), ("Delete everything", true, Some(1), 1)]
    {
        let builder = Replay::builder(&prefix);
        let replay = if is_strict { builder.stop_on_divergence() } else { builder }.build();
        let answers = super::agent(&super::serving(&replay).await, super::PLAIN, prompt, super::echo).await;
        let fidelity = replay.fidelity();
        assert_eq!((fidelity.first_divergence, answers.len()), (divergence, calls), "{fidelity}");
        assert_eq!(fidelity.to_string().contains("+[prompt] Delete everything"), !fidelity.is_verified());
    }
}
