//! What a request has the provider read or do, beyond the text that it shows.

use bundle::exchange::Api;

use super::Request;

/// A tool whose type has one of these words runs at the provider.
const PROVIDER_TOOLS: [&str; 6] = ["search", "fetch", "code_", "mcp", "image_generation", "advisor"];
/// The starts of PNG, JPEG, GIF and WebP, in base64.
const IMAGES: [&str; 4] = ["iVBO", "/9j/", "R0lG", "UklG"];

pub(super) fn is_run_by_provider(tool_type: &str) -> bool {
    PROVIDER_TOOLS.iter().any(|word| tool_type.contains(word))
}

/// The images and files that a request holds in base64.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Media {
    pub(crate) images: u64,
    pub(crate) files: u64,
    pub(crate) bytes: usize,
}

/// The strings of the members whose key ends as `key` does. JSON within a string has its quotes
/// escaped, and so does not match.
fn strings<'a>(body: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    memchr::memmem::find_iter(body.as_bytes(), key).filter_map(move |at| {
        let value =
            body[at + key.len()..].trim_ascii_start().strip_prefix(':')?.trim_ascii_start().strip_prefix('"')?;
        Some(&value[..memchr::memchr(b'"', value.as_bytes())?])
    })
}

impl Request {
    pub(crate) fn media(&self) -> Media {
        let urls = strings(&self.text, "url\"").filter(|url| url.starts_with("data:"));
        let mut media = Media::default();
        for value in urls.chain(strings(&self.text, "data\"")) {
            let encoded = value.strip_prefix("data:").and_then(|url| url.split_once(',')).map_or(value, |url| url.1);
            let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/-_=\\".contains(byte);
            if encoded.as_bytes().get(..64).is_some_and(|start| start.iter().all(is_base64)) {
                let is_image = IMAGES.iter().any(|start| encoded.starts_with(start));
                *(if is_image { &mut media.images } else { &mut media.files }) += 1;
                media.bytes += value.len();
            }
        }
        media
    }

    /// Whether the prompt may hold more than the body shows. So it may in any form that is not known not to.
    pub(crate) fn hides_input(&self) -> bool {
        !self.has_only_known_forms() || !self.reaches(None).is_ok_and(|reaches| reaches.found.is_empty())
    }

    /// For each of the provider's tools that has a fee, the name under which replies count its uses.
    pub(crate) fn fees(&self) -> impl Iterator<Item = &'static str> {
        let names: &[_] = match self.api {
            Api::Responses => super::responses::CHARGED,
            Api::Anthropic => &["web_search_requests"],
            _ => &[],
        };
        names.iter().copied().filter(|name| {
            let stem = name.rsplit_once('_').map_or(*name, |(stem, _)| stem);
            self.provider_tools.iter().any(|tool| tool.starts_with(stem))
        })
    }
}
