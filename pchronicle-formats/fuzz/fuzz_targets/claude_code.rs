#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    pchronicle_formats_fuzz::reader("claude-code", include_str!("../../tests/fixtures/claude-code.jsonl"), data);
});
