//! Counting a call's tokens and cost from each way in which servers report them.

use bundle::usage::UsageReport;
use serde_json::{Value, json};

/// The prompt, the completion, the cache reads, the cache writes and the long ones among those, with -1 for unknown.
fn counted(reports: &[Value]) -> Option<[i64; 5]> {
    let mut report = UsageReport::default();
    reports.iter().for_each(|usage| report.update(usage));
    let it = report.usage()?;
    let counts =
        [it.prompt_tokens, it.completion_tokens, it.cached_tokens, it.cache_write_tokens, it.long_cache_write_tokens];
    Some(counts.map(|count| count.map_or(-1, |count| count as i64)))
}

#[test]
fn every_spelling_of_one_call_gives_the_same_counts() {
    for usage in [
        json!({"prompt_tokens": 100, "completion_tokens": 20, "prompt_tokens_details": {"cached_tokens": 40}}),
        json!({"input_tokens": 100, "output_tokens": 20, "input_tokens_details": {"cached_tokens": 40}}),
        json!({"input_tokens": 60, "output_tokens": 20, "cache_read_input_tokens": 40}),
        json!({"promptTokenCount": 90, "toolUsePromptTokenCount": 10, "cachedContentTokenCount": 40, "candidatesTokenCount": 15, "thoughtsTokenCount": 5}),
        json!({"prompt_token_count": 100, "cached_content_token_count": 40, "thoughts_token_count": 20}),
        json!({"prompt_cache_hit_tokens": 40, "prompt_cache_miss_tokens": 60, "completion_tokens": 20}),
        json!({"prompt_tokens": 50, "citation_tokens": 50, "completion_tokens": 20, "total_tokens": 70, "cached_tokens": 40}),
        json!({"inputTokens": 60, "cacheReadInputTokens": 40, "outputTokens": 20, "totalTokens": 120}),
        json!({"prompt_tokens": 100, "completion_tokens": 20, "prompt_cache_hit_tokens": 40, "prompt_cache_miss_tokens": 60}),
        json!({"prompt_tokens": 100, "completion_tokens": 20, "cached_tokens": 40}),
        json!({"prompt_tokens": 100, "completion_tokens": 20, "cache_read_input_tokens": 40}),
        json!({"prompt_tokens": 60, "completion_tokens": 20, "cache_read_input_tokens": 40, "total_tokens": 120}),
        json!({"input_tokens": 100, "output_tokens": 20, "cache_read_input_tokens": 40, "total_tokens": 120}),
        json!({"prompt_tokens": 0, "completion_tokens": 0, "input_tokens": 60, "output_tokens": 20, "cache_read_input_tokens": 40}),
        json!({"prompt_tokens": 100, "completion_tokens": 5, "total_tokens": 120, "cached_tokens": 40}),
        json!({"prompt_tokens": 100, "completion_tokens": 5, "reasoning_tokens": 15, "cached_tokens": 40}),
        json!({"completion_tokens": 20, "total_tokens": 120, "cached_tokens": 40}),
        json!({"input_tokens": 100, "cached_input_tokens": 40, "output_tokens": 20, "reasoning_output_tokens": 5}),
        json!({"input": 60, "output": 15, "reasoning": 5, "cache": {"read": 40}, "total": 120}),
    ] {
        assert_eq!(counted(std::slice::from_ref(&usage)), Some([100, 20, 40, -1, -1]), "{usage}");
    }
}

#[test]
fn cache_writes_are_counted_by_kind() {
    let kinds = json!({"ephemeral_5m_input_tokens": 999, "ephemeral_1h_input_tokens": 7001});
    let details = json!({"cache_write_tokens": 8000, "cache_write_tokens_details": {"ttl_30m_tokens": 999, "ttl_12h_tokens": 7001}});
    for usage in [
        json!({"input_tokens": 5, "output_tokens": 1, "cache_creation_input_tokens": 8000, "cache_creation": kinds}),
        json!({"input_tokens": 5, "output_tokens": 1, "cache_creation": kinds}),
        json!({"input_tokens": 8005, "output_tokens": 1, "input_tokens_details": details}),
    ] {
        assert_eq!(counted(std::slice::from_ref(&usage)), Some([8005, 1, -1, 8000, 7001]), "{usage}");
    }
}

#[test]
fn a_zero_in_a_later_report_is_a_filler_unless_the_input_moved_to_a_cache() {
    let start = json!({"input_tokens": 5000, "cache_read_input_tokens": 200, "output_tokens": 1});
    for (end, prompt, cached) in [
        (json!({"input_tokens": 0, "output_tokens": 20}), 5200, 200),
        (json!({"input_tokens": 0, "cache_read_input_tokens": 0, "output_tokens": 20}), 5200, 200),
        (json!({"input_tokens": 0, "cache_read_input_tokens": 200, "output_tokens": 20}), 5200, 200),
        (json!({"input_tokens": 0, "cache_read_input_tokens": 5200, "output_tokens": 20}), 5200, 5200),
        (json!({"input_tokens": 412, "output_tokens": 20, "cache_read_input_tokens": null}), 612, 200),
    ] {
        assert_eq!(counted(&[start.clone(), end.clone()]), Some([prompt, 20, cached, -1, -1]), "{end}");
    }
    let zeros = json!({"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0});
    assert_eq!(
        counted(&[json!({"prompt_tokens": 9, "completion_tokens": 2}), zeros.clone()]),
        Some([9, 2, -1, -1, -1])
    );
    assert_eq!(counted(&[zeros]), None);
    assert_eq!(counted(&[json!({"prompt_tokens": 0, "completion_tokens": 2})]), Some([-1, 2, -1, -1, -1]));
    assert_eq!(UsageReport::of(&json!({"total_tokens": 77})).doubtful_tokens(), 77);
}

#[test]
fn iterations_that_the_top_level_leaves_out_are_added() {
    let pass = |kind: &str, model: &str, input: u64, output: u64| json!({"type": kind, "model": model, "input_tokens": input, "output_tokens": output});
    let own = [pass("message", "small", 40, 4), pass("message", "small", 60, 6)];
    let fallback = pass("fallback_message", "small", 60, 6);
    for (iterations, billed, doubtful) in [
        (json!(own), [100, 10], 0),
        (json!([own[0], pass("advisor_message", "big", 9000, 700), own[1]]), [9100, 710], 0),
        (json!([pass("compaction", "small", 500, 50), own[0], own[1]]), [600, 60], 0),
        (json!([pass("yet_unknown", "big", 500, 0), own[0], own[1]]), [600, 10], 0),
        (json!([pass("message", "big", 500, 7), own[0], fallback]), [600, 17], 0),
        (json!([pass("message", "big", 500, 0), own[0], fallback]), [100, 10], 500),
        (json!([own[0], own[1], own[1]]), [160, 16], 0),
    ] {
        let usage = json!({"input_tokens": 100, "output_tokens": 10, "iterations": iterations});
        assert_eq!(counted(&[usage.clone(), usage.clone()]).unwrap()[..2], billed, "{usage}");
        assert_eq!(UsageReport::of(&usage).doubtful_tokens(), doubtful, "{usage}");
    }
}

#[test]
fn a_stated_cost_is_read() {
    for (usage, cost) in [
        (json!({"cost": 0.25, "is_byok": false, "cost_details": {"upstream_inference_cost": 0.25}}), Some(0.25)),
        (json!({"cost": 0.125, "is_byok": true, "cost_details": {"upstream_inference_cost": 0.125}}), Some(0.25)),
        (json!({"cost": {"input_tokens_cost": 0.1, "total_cost": 0.25}}), Some(0.25)),
        (json!({"cost_in_usd_ticks": 2_500_000_000u64}), Some(0.25)),
        (json!({"estimated_cost": "0.25"}), Some(0.25)),
        (json!({"cost": -1}), None),
        (json!({"cost": "NaN"}), None),
    ] {
        assert_eq!(UsageReport::of(&usage).cost_usd(), cost, "{usage}");
    }
}
