#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    pchronicle_formats_fuzz::reader("atif", include_str!("../../tests/fixtures/atif.json"), data);
});
