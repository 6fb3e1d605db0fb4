//! Content parts, whichever provider's shape they are in.

use std::borrow::Cow;

use pchronicle_core::json::{Json, Kind, Node};
use pchronicle_core::model::Content;

pub(crate) const IMAGE_TYPES: [&str; 4] = ["image/jpeg", "image/png", "image/gif", "image/webp"];
const AUDIO_TYPES: [&str; 8] =
    ["audio/wav", "audio/mpeg", "audio/mp4", "audio/aac", "audio/ogg", "audio/flac", "audio/webm", "audio/aiff"];

pub(crate) enum Part<'a> {
    Text(&'a str),
    /// `location` is a path, a URL or a `data:` URL.
    Image {
        location: Cow<'a, str>,
        media_type: Option<&'static str>,
    },
    Other,
}

/// The parts of structured content, or `None` if it is some other data.
pub(crate) fn parts(content: Node<'_>) -> Option<Vec<(Node<'_>, Part<'_>)>> {
    let typed = |part: Node<'_>| part.kind() == Kind::String || part.get("type").as_str().is_some();
    let all: Vec<_> = if content.kind() == Kind::Array { content.items().collect() } else { return None };
    all.iter().all(|part| typed(*part)).then(|| all.into_iter().map(|part| (part, classify(part))).collect())
}

fn classify(part: Node<'_>) -> Part<'_> {
    let [kind, text, source, image_url] = part.pick(["type", "text", "source", "image_url"]);
    if let Some(text) = text.or(part).as_str() {
        return Part::Text(text);
    }
    let [path, url, data, stated] = source.pick(["path", "url", "data", "media_type"]);
    let stated = stated.or(part.get("mimeType")).as_str();
    let location = match (
        path.or(url).or(image_url.get("url")).or(image_url).as_str(),
        data.or(part.get("data")).as_str(),
        stated,
    ) {
        _ if !kind.as_str().is_some_and(|kind| kind.contains("image")) => return Part::Other,
        (Some(location), ..) => Cow::Borrowed(location),
        (None, Some(data), Some(media_type)) => format!("data:{media_type};base64,{data}").into(),
        _ => return Part::Other,
    };
    let extension = location
        .split(['?', '#'])
        .next()
        .and_then(|path| path.rsplit_once('.'))
        .map(|(_, end)| end.to_ascii_lowercase().replace("jpg", "jpeg"));
    let media_type = IMAGE_TYPES.into_iter().find(|known| match stated {
        Some(stated) => stated == *known,
        None => extension.as_deref() == known.strip_prefix("image/"),
    });
    Part::Image { location, media_type }
}

/// Whether this is one of ATIF's audio types, or an alias of one.
pub(crate) fn is_audio_type(stated: &str) -> bool {
    let stated = stated.trim().to_ascii_lowercase();
    let aliases = ["mp3", "mpga", "x-mpeg", "x-wav", "wave", "vnd.wave", "m4a", "x-m4a", "x-aac", "x-flac", "x-aiff"];
    AUDIO_TYPES.contains(&stated.as_str())
        || stated.strip_prefix("audio/").is_some_and(|subtype| aliases.contains(&subtype))
}

/// The content that these parts make, when they were picked out from among thinking and calls.
pub(crate) fn content_of(parts: &[Node<'_>]) -> Content {
    let texts: Option<Vec<_>> = parts.iter().map(|part| part.get("text").or(*part).as_str()).collect();
    match texts {
        Some(texts) => texts.join("\n").into(),
        None => Json::array(parts.iter().map(|part| part.to_json())).tree().root().into(),
    }
}
