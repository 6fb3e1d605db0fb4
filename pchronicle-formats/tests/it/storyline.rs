use crate::harness::*;

#[test]
fn turns_keep_their_order_ids_and_exact_times() {
    let read = read(STORYLINE);
    let ids = |at: usize| read.trajectories[at].steps.iter().map(|step| step.step_id).collect::<Vec<_>>();
    assert_eq!((ids(0), ids(1)), (vec![9, 4], vec![0, 1]));
    let (run, step) = (&read.trajectories[0].run, &read.trajectories[0].steps[0]);
    assert_eq!(step.timestamp.unwrap().unix().1, 123_456_789);
    assert_eq!((step.tool_calls[0].result_text().as_deref(), step.tool_calls[0].is_error()), (Some("no"), Some(true)));
    assert_eq!(
        (run.outcome.as_deref(), run.reward, run.totals.usage.prompt_tokens),
        (Some("succeeded"), Some(0.5), Some(20))
    );
}

#[test]
fn children_are_nested_again_in_atif() {
    let documents = values(&convert(STORYLINE, "atif"));
    assert_eq!((documents.len(), &documents[0]["subagent_trajectories"][0]["trajectory_id"]), (1, &"sub".into()));
    assert_eq!(
        documents[0]["steps"][1]["observation"]["results"][0]["subagent_trajectory_ref"][0]["trajectory_id"],
        "sub"
    );
}

#[test]
fn leftovers_go_back_to_their_pointers() {
    assert_eq!(values(&convert(STORYLINE, "actf"))[0]["attempts"]["1"]["trajectory"]["steps"][1]["mine"][0], 1.1);
}

#[test]
fn leftovers_under_a_storyline_key_are_attached_to_their_run() {
    let sources = r#"{"sources":{"actf":{"source_document_id":"t","fields":{"/x":1}}}}"#;
    let carrier = format!(r#"{{"_storyline":{{"unknown_fields":{{"version":1,"by_trajectory":{{"":{sources}}}}}}},"#);
    let written = &values(&convert(&atif("").replacen('{', &carrier, 1), "storyline"))[0];
    assert_eq!(
        (&written["unknown_fields"], &written["unknown_key_counts"]["actf"]["/x"]),
        (&values(sources)[0], &1.into())
    );
}

#[test]
fn repeated_call_ids_are_renamed_with_their_results() {
    let step = |id| {
        format!(
            r#"{{"step_id":{id},"source":"agent","message":"","tool_calls":[{{"tool_call_id":"c","function_name":"f","arguments":{{}},"result":"r"}}]}}"#
        )
    };
    let turn = &values(&convert(&atif(&[step(1), step(2)].join(",")), "storyline"))[0]["turns"][1];
    assert_eq!(
        (&turn["tool_calls"][0]["tcid"], &turn["observation"]["results"][0]["source_call_id"]),
        (&"c#2".into(), &"c#2".into())
    );
}

#[test]
fn validation_gives_the_path_of_each_fault() {
    assert_eq!(faults(STORYLINE), [""; 0]);
    let broken = STORYLINE
        .replace(r#""id": 4"#, r#""id": 9, "message": 1"#)
        .replace(r#"mine": 1"#, r#"mine": 2"#)
        .replace(r#"{"exit_code": 1}"#, "{}");
    assert_eq!(
        faults(&broken),
        [
            "$[0].turns[1].message",
            "$[0].turns[0].tool_calls[0].response",
            "$[0].turns[1].id",
            "$[0].unknown_key_counts"
        ]
    );
    assert!(read(&broken).diagnostics[0].message.contains("`message`"));
}
