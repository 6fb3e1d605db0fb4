#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    pchronicle_formats_fuzz::reader("opencode", include_str!("../../tests/fixtures/opencode.json"), data);
});
