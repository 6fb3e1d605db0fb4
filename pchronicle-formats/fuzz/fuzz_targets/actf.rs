#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    pchronicle_formats_fuzz::reader("actf", include_str!("../../tests/fixtures/actf.json"), data);
});
