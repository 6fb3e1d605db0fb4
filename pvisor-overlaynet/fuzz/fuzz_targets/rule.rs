//! A rule or a host prints as text that means the same, and an error points into its text.
#![no_main]

use pvisor_core::policy::{Host, NetworkRule};

libfuzzer_sys::fuzz_target!(|text: &str| {
    match text.parse::<NetworkRule>() {
        Ok(rule) => assert_eq!(rule.to_string().parse(), Ok(rule)),
        Err(error) => assert!(error.position() <= text.chars().count() + 1),
    }
    if let Ok(host) = text.parse::<Host>() {
        assert_eq!(host.to_string().parse().as_ref(), Ok(&host));
        assert!(host.with_port(1).parse::<NetworkRule>().unwrap().matches(&host, 1));
    }
});
