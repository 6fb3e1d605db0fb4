#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    pchronicle_formats_fuzz::reader("openai-messages", include_str!("../../tests/fixtures/rows.json"), data);
});
