#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    pchronicle_formats_fuzz::reader("gemini-cli", include_str!("../../tests/fixtures/gemini-cli.jsonl"), data);
});
