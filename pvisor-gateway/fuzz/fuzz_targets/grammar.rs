//! Spells the fuzzer's bytes as JSON made of the APIs' own words, which random bytes would take hours to find.

const WORDS: &str = "type index id name model role content text delta message choices tool_calls function arguments \
    finish_reason usage prompt_tokens total_tokens error output_index item response output call_id function_call \
    reasoning summary response.output_item.added response.output_item.done response.output_text.delta \
    response.function_call_arguments.delta response.completed message_start content_block_start content_block \
    content_block_delta message_delta message_stop tool_use tool_result input partial_json thinking signature citation \
    input_tokens output_tokens iterations compaction candidates parts functionCall functionResponse partialArgs jsonPath \
    stringValue willContinue $.a[0].b thought finishReason usageMetadata promptTokenCount messages contents system tools \
    stream stream_options include_usage max_tokens max_output_tokens generationConfig maxOutputTokens budget_tokens \
    fallbacks models n assistant tool \\ud83e é";

pub fn word(byte: u8) -> &'static str {
    static LIST: std::sync::LazyLock<Vec<&str>> = std::sync::LazyLock::new(|| WORDS.split(' ').collect());
    LIST[usize::from(byte) % LIST.len()]
}

pub fn object(bytes: &mut impl Iterator<Item = u8>, members: u8, depth: u8) -> String {
    let mut member = |_| Some(format!("\"{}\":{}", word(bytes.next()?), value(bytes, depth)));
    format!("{{{}}}", (0..members).map_while(&mut member).collect::<Vec<_>>().join(","))
}

fn value(bytes: &mut impl Iterator<Item = u8>, depth: u8) -> String {
    match bytes.next().unwrap_or(0) {
        byte @ 0..40 => {
            ["null", "true", "0", "1", "-1", "1e99", "18446744073709551615", "\"\""][usize::from(byte % 8)].into()
        }
        byte @ 40..90 if depth < 8 => object(bytes, byte % 5, depth + 1),
        byte @ 90..120 if depth < 8 => {
            format!("[{}]", (0..byte % 3).map(|_| value(bytes, depth + 1)).collect::<Vec<_>>().join(","))
        }
        byte => format!("\"{}\"", word(byte)),
    }
}
