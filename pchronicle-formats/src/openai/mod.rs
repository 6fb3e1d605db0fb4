use pchronicle_core::json::Node;
use pchronicle_core::model::Role;

/// The role that a usual name for a speaker stands for.
pub(crate) fn role_named(name: Node<'_>) -> Option<Role> {
    match name.as_str()?.trim().to_ascii_lowercase().as_str() {
        "agent" | "assistant" => Some(Role::Agent),
        "user" | "human" => Some(Role::User),
        "system" | "developer" | "tool" | "environment" => Some(Role::System),
        _ => None,
    }
}
