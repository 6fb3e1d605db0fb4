#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    pchronicle_formats_fuzz::reader("agent-episodic", include_str!("../../tests/fixtures/episodic.jsonl"), data);
});
