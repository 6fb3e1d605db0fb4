//! Makes an agent's names and text safe to show.

use std::path::Path;

pub(crate) use bundle::text::{is_unsafe, line, line as text, path};

/// A path for JSON and for Effects: itself if it is UTF-8, and else with escapes.
pub(crate) fn unicode(name: &Path) -> String {
    name.to_str().map_or_else(|| path(name), str::to_owned)
}
