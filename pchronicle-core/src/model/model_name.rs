//! Tells when two names are spellings of one model.

/// Whether a reply that names `answered` is from the model that was `asked` for. A client such as LiteLLM puts its
/// route before the name, and a provider adds the date of the snapshot that an alias stands for.
pub(crate) fn answers_to(answered: &str, asked: &str) -> bool {
    let (answered, asked) = (answered.to_lowercase(), asked.to_lowercase());
    let is_routed = |long: &str, short: &str| long.strip_suffix(short).is_some_and(|route| route.ends_with('/'));
    let is_alike = |name: &str| name == asked || is_routed(&asked, name) || is_routed(name, &asked);
    is_alike(&answered) || undated(&answered).is_some_and(is_alike)
}

/// The name before a date such as `-2024-08-06`, `-20250929` or `@20250929`.
fn undated(name: &str) -> Option<&str> {
    [11, 9].into_iter().find_map(|length| {
        let (name, date) = name.split_at_checked(name.len().checked_sub(length)?)?;
        let digits: String = date.strip_prefix(['-', '@'])?.chars().filter(|char| *char != '-').collect();
        (digits.len() == 8 && digits.starts_with("20") && digits.bytes().all(|byte| byte.is_ascii_digit()))
            .then_some(name)
    })
}
