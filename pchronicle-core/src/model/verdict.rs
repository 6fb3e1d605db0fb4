//! Decides whether a run passed.

/// Whether a run with this [outcome](super::Run::outcome) and [reward](super::Run::reward) passed, if they say.
///
/// A stated reward decides: 1 or more passes and less fails, since an outcome such as `succeeded` often means only that the
/// agent exited with 0. A word such as `completed` says that the agent stopped, and not how well it did.
///
/// ```
/// use pchronicle_core::model::passed;
///
/// assert_eq!(passed(Some("succeeded"), Some(0.1)), Some(false));
/// assert_eq!(passed(Some("failed"), Some(1.0)), Some(true));
/// assert_eq!(passed(Some("failed"), Some(40.0)), Some(true));
/// assert_eq!(passed(Some("completed"), None), None);
/// ```
pub fn passed(outcome: Option<&str>, reward: Option<f64>) -> Option<bool> {
    match (outcome.unwrap_or_default().to_lowercase().as_str(), reward) {
        (_, Some(reward)) => Some(reward >= 1.0),
        ("failed" | "failure" | "unresolved", _) => Some(false),
        ("succeeded" | "success" | "passed" | "resolved", _) => Some(true),
        ("error" | "budget_spent" | "model_denied" | "tool_denied" | "stream_cut", None) => Some(false),
        ("model_failed" | "abandoned", None) => Some(false),
        (word, None) => word.ends_with("_limit_exceeded").then_some(false),
    }
}
