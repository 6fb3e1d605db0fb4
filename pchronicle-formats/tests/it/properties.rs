//! Seeded properties of the parser and of the round trips.

use pchronicle_core::json::Json;
use pchronicle_core::model::{Run, Speaker, Step, Timestamp, ToolCall, ToolResult, Trajectory};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use proptest::{option, proptest};

use crate::harness::*;

fn text() -> impl Strategy<Value = String> + Clone {
    vec(any::<char>(), 0..6).prop_map(String::from_iter)
}

/// JSON text, with the number spellings that a parser would lose.
fn json() -> impl Strategy<Value = String> {
    let spellings = vec![
        "null",
        "true",
        "0",
        "-0",
        "1.50",
        "1E+2",
        "1e-7",
        "123456789012345678901234567890",
        r#""\u00e9\/\ud83e\udd80""#,
    ];
    let leaf =
        prop_oneof![select(spellings).prop_map(str::to_owned), text().prop_map(|text| Json::of(&text).to_string())];
    leaf.prop_recursive(3, 12, 3, |inner| {
        let member = |(at, value): (usize, &String)| format!("\"k\\n{at}\" : {value}");
        prop_oneof![
            vec(inner.clone(), 0..3).prop_map(|items| format!("[ {}]", items.join(" ,"))),
            vec(inner, 0..3).prop_map(move |items| format!(
                "{{{} }}",
                items.iter().enumerate().map(member).collect::<Vec<_>>().join(",")
            )),
        ]
    })
}

fn step() -> impl Strategy<Value = Step> {
    let call = (select(vec!["a", "b", ""]), json(), option::of((text(), option::of(any::<bool>())))).prop_map(
        |(id, arguments, result)| {
            let mut call = ToolCall::new(id, "tool", Json::parse(&arguments).unwrap());
            call.results.extend(result.map(|(text, is_error)| {
                let mut result = ToolResult::new(text);
                result.is_error = is_error;
                result
            }));
            call
        },
    );
    let parts = (
        select(vec![Speaker::System, Speaker::User, Speaker::Agent, Speaker::Agent]),
        text(),
        vec(call, 0..3),
        option::of(0..1u64 << 40),
    );
    (parts, option::of(1..i64::MAX as u64), any::<bool>(), json()).prop_map(
        |((source, message, calls, tokens), time, copied, extra)| {
            let mut step = Step::new(source, message);
            (step.timestamp, step.is_copied) =
                (time.map(|nanos| Timestamp::UNIX_EPOCH + std::time::Duration::from_nanos(nanos)), copied);
            step.extra.keep("free", Json::parse(&extra).unwrap());
            if source == Speaker::Agent {
                (step.tool_calls, step.usage.prompt_tokens) = (calls, tokens);
            }
            step
        },
    )
}

fn trajectory() -> impl Strategy<Value = Trajectory> {
    (vec(step(), 0..5), option::of(-1e3..1e3)).prop_map(|(steps, reward)| {
        let mut trajectory = Trajectory::new(Run::default());
        trajectory.run.reward = reward;
        steps.into_iter().chain([Step::new(Speaker::Agent, "Done.")]).for_each(|step| trajectory.push(step));
        trajectory.summarize();
        trajectory
    })
}

const DOCUMENTS: [(&str, &str); 5] =
    [(ATIF, "atif"), (ACTF, "actf"), (STORYLINE, "storyline"), (CHATS, "openai-messages"), (ROWS, "openai-messages")];

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_parser_agrees_with_serde_json(text in json(), at in any::<Index>(), stray in select(vec!["", ",", "]", "}", "\"", "\\", "-", ".", "0", ":", "\t"])) {
        let mut text = text;
        text.insert_str(text.floor_char_boundary(at.index(text.len() + 1)), stray);
        let ours = Json::parse(&text).ok().and_then(|json| serde_json::from_str::<serde_json::Value>(json.as_json_text()).ok());
        prop_assert_eq!(ours, serde_json::from_str(&text).ok());
    }

    #[test]
    fn unknown_fields_survive_a_round_trip_anywhere((fixture, format) in select(DOCUMENTS.to_vec()), at in any::<Index>(), value in json()) {
        let objects: Vec<_> = fixture.match_indices("{\"").map(|(at, _)| at + 1).collect();
        let mut text = fixture.to_owned();
        text.insert_str(*at.get(&objects), &format!("\"novel\": {value}, "));
        prop_assert!(same_json(&convert(&text, format), &text));
    }

    #[test]
    fn any_trajectory_is_written_validly_and_read_back(source in trajectory()) {
        let source = [source];
        for target in TARGETS {
            let (written, _) = write(&source, target, false);
            prop_assert_eq!(faults(&written), [""; 0], "{}", written);
            let again = read(&written).trajectories;
            prop_assert_eq!(again[0].run.reward, source[0].run.reward);
            let own = if target == "openai-rows" { "openai-messages" } else { target };
            prop_assert_eq!(&convert(&written, own), &written);
            if target != "openai-rows" {
                prop_assert_eq!(tool_calls(&again), tool_calls(&source));
            }
            if matches!(target, "atif" | "storyline") {
                let facts = |run: &Trajectory| run.steps.iter().map(|step| {
                    let results: Vec<_> = step.tool_calls.iter().map(|call| (call.result_text().map(String::from), call.is_error())).collect();
                    (step.source, step.message.clone(), step.timestamp, step.usage, step.is_copied, step.extra.get("free"), results)
                }).collect::<Vec<_>>();
                prop_assert_eq!(facts(&again[0]), facts(&source[0]), "{}", written);
            }
        }
    }

    #[test]
    fn whatever_is_read_from_an_altered_file_converts_validly(fixture in select(FIXTURES.to_vec()), at in any::<Index>(), value in json()) {
        // The old value goes under another key.
        let colons: Vec<_> = fixture.match_indices("\":").map(|(at, _)| at + 2).collect();
        let mut text = fixture.to_owned();
        text.insert_str(*at.get(&colons), &format!("{value},\"was\":"));
        for (target, read) in TARGETS.into_iter().zip(try_read(&text).iter().cycle()) {
            let (written, _) = write(&read.trajectories, target, true);
            if try_read(&written).is_ok() || !target.starts_with("openai") {
                prop_assert_eq!(faults(&written), [""; 0], "{}", written);
            }
        }
    }
}
