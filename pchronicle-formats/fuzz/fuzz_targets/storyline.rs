#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    pchronicle_formats_fuzz::reader("storyline", include_str!("../../tests/fixtures/storyline.json"), data);
});
