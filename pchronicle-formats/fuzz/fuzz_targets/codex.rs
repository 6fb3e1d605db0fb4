#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    pchronicle_formats_fuzz::reader("codex", include_str!("../../tests/fixtures/codex.jsonl"), data);
});
