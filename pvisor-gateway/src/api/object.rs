//! Reading the members of a request's objects, and finding where to edit them.

use std::{borrow::Cow, ops::Range};

use super::Edit;
use crate::json::Json;

/// A place for a value: an existing one, or a new member with the text around it.
#[derive(Clone, Debug)]
pub(super) struct Place {
    range: Range<usize>,
    before: String,
    after: &'static str,
}

impl Place {
    pub(super) fn of(value: Json<'_>, body: &str) -> Self {
        Self { range: value.span(body), before: String::new(), after: "" }
    }

    pub(super) fn set(&self, value: impl std::fmt::Display) -> Edit {
        (self.range.clone(), format!("{}{value}{}", self.before, self.after))
    }
}

/// An object whose members are looked up strictly, so that the provider cannot read another value than we did.
pub(super) struct Object<'a> {
    json: Json<'a>,
    pub(super) members: Vec<(Cow<'a, [u8]>, Json<'a>)>,
}

impl<'a> Object<'a> {
    pub(super) fn parse(json: Json<'a>) -> Result<Self, String> {
        let mut members = Vec::with_capacity(8);
        let walked = json.members(|key, value| members.push((key, value)));
        walked.map(|()| Self { json, members }).map_err(|cause| format!("the body is not a JSON object: {cause}"))
    }

    pub(super) fn inner(&self, key: &str) -> Result<Option<Self>, String> {
        Some(self.get(key)?).filter(|value| value.is_object()).map(Self::parse).transpose()
    }

    /// Case and underscores are ignored, as they are by some servers.
    pub(super) fn get(&self, key: &str) -> Result<Json<'a>, String> {
        fn letters(key: &[u8]) -> impl Iterator<Item = u8> {
            key.iter().filter(|&&byte| byte != b'_').map(u8::to_ascii_lowercase)
        }
        let mut found = self.members.iter().filter(|(own, _)| letters(own).eq(letters(key.as_bytes())));
        match (found.next(), found.next()) {
            (_, Some(_)) => Err(format!("the body gives `{key}` twice")),
            (Some((own, _)), _) if **own != *key.as_bytes() && **own != *snake_case(key).as_bytes() => {
                Err(format!("the body spells `{key}` as `{}`", String::from_utf8_lossy(own)))
            }
            (found, None) => Ok(found.map(|(_, value)| *value).unwrap_or_default()),
        }
    }

    pub(super) fn place(&self, key: &str, body: &str) -> Result<Place, String> {
        let (value, start) = (self.get(key)?, self.json.span(body).start + 1);
        if !value.raw().is_empty() {
            return Ok(Place::of(value, body));
        }
        Ok(Place {
            range: start..start,
            before: format!("\"{key}\":"),
            after: if self.members.is_empty() { "" } else { "," },
        })
    }

    /// The place and value of a member of an inner object, which may not be there yet.
    pub(super) fn inner_place(&self, outer: &str, key: &str, body: &str) -> Result<(Place, Json<'a>), String> {
        if let Some(inner) = self.inner(outer)? {
            return Ok((inner.place(key, body)?, inner.get(key)?));
        }
        let Place { range, before, after } = self.place(outer, body)?;
        let after = if after.is_empty() { "}" } else { "}," };
        Ok((Place { range, before: format!("{before}{{\"{key}\":"), after }, Json::default()))
    }
}

pub(super) fn snake_case(key: &str) -> String {
    let letters = key.chars().flat_map(|c| [c.is_ascii_uppercase().then_some('_'), Some(c.to_ascii_lowercase())]);
    letters.flatten().collect()
}
