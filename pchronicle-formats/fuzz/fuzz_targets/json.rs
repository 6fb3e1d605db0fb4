#![no_main]

use pchronicle_formats::pchronicle_core::json::Json;
use serde_json::Value;

// Our parser accepts what serde_json does, and its compact text means the same.
libfuzzer_sys::fuzz_target!(|text: &str| {
    let ours = Json::parse(text).ok().and_then(|json| serde_json::from_str::<Value>(json.as_json_text()).ok());
    assert_eq!(ours, serde_json::from_str::<Value>(text).ok());
});
