//! Tool definitions in OpenAI's shape, whatever shape the run has them in.

use std::collections::BTreeMap;

use crate::json::{Fields, Json, Kind, Node};

/// The type of each argument that was seen, or none if it had several.
type Arguments = BTreeMap<String, Option<&'static str>>;

#[derive(Clone, Default)]
pub(super) struct Tools {
    /// The `function` of each tool that the run defines.
    defined: BTreeMap<String, Json>,
    /// Tools that were only called. Most logs keep no definitions.
    called: BTreeMap<String, Arguments>,
}

/// A name as the format allows it.
pub(super) fn name(given: &str) -> String {
    let allowed = given.chars().take(64).map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' });
    if given.is_empty() { "unknown".into() } else { allowed.collect() }
}

/// Arguments as an object. Free text, such as a patch, goes under `input`.
pub(super) fn arguments(given: &str) -> Json {
    match Json::decode(given) {
        object if object.is_object() => object,
        nothing if nothing == Json::NULL || given.is_empty() => Json::EMPTY_OBJECT,
        other => object([("input", other)]),
    }
}

fn object<const N: usize>(members: [(&str, Json); N]) -> Json {
    let mut fields = Fields::new();
    members.into_iter().for_each(|(key, value)| fields.keep(key, value));
    fields.into()
}

impl Tools {
    /// Reads definitions in the style of OpenAI's two APIs, Anthropic's or Gemini's.
    pub(super) fn of(definitions: Option<&Json>) -> Self {
        let mut tools = Self::default();
        if let Some(tree) = definitions.map(Json::tree) {
            for tool in tree.root().items() {
                let declared = tool.get("functionDeclarations").or(tool.get("function_declarations"));
                match tool.get("type").as_str() {
                    Some("namespace") => tool.get("tools").items().for_each(|function| tools.define(function)),
                    _ => declared.items().chain([tool.get("function").or(tool)]).for_each(|it| tools.define(it)),
                }
            }
        }
        tools
    }

    fn define(&mut self, function: Node<'_>) {
        let schema =
            function.get("parameters").or(function.get("input_schema")).or(function.get("parametersJsonSchema"));
        let is_free_text = function.get("type").as_str() == Some("custom") && schema.is_null();
        if let Some(name) = function.get("name").as_str().map(name).filter(|_| !is_free_text) {
            let mut fields = Fields::new();
            fields.keep("name", Json::of(&name));
            fields.keep_node("description", function.get("description"));
            fields.keep_node("parameters", schema);
            self.defined.insert(name, fields.into());
        }
    }

    pub(super) fn observe(&mut self, name: &str, arguments: &Json) {
        if self.defined.contains_key(name) {
            return;
        }
        let seen = self.called.entry(name.to_owned()).or_default();
        for (key, value) in arguments.tree().root().entries() {
            let kind = match value.kind() {
                Kind::String => "string",
                Kind::Number => "number",
                Kind::Bool => "boolean",
                Kind::Array => "array",
                Kind::Object => "object",
                _ => continue,
            };
            seen.entry(key.to_owned()).or_insert(Some(kind)).take_if(|known| *known != kind);
        }
    }

    /// These tools, and those that only `other` has.
    pub(super) fn with(&self, other: &Self) -> Self {
        let mut all = other.clone();
        all.defined.extend(self.defined.clone());
        for (name, arguments) in &self.called {
            all.called.entry(name.clone()).or_default().extend(arguments.clone());
        }
        all.called.retain(|name, _| !all.defined.contains_key(name));
        all
    }

    pub(super) fn inferred(&self) -> usize {
        self.called.len()
    }

    pub(super) fn definitions(&self) -> Vec<Json> {
        let inferred = self.called.iter().map(|(name, arguments)| {
            let schema = |kind: &Option<&str>| match *kind {
                Some("array") => object([("type", Json::of("array")), ("items", Json::EMPTY_OBJECT)]),
                Some(kind) => object([("type", Json::of(kind))]),
                None => Json::EMPTY_OBJECT,
            };
            let properties: BTreeMap<_, _> = arguments.iter().map(|(key, kind)| (key, schema(kind))).collect();
            let parameters = object([("type", Json::of("object")), ("properties", Json::of(&properties))]);
            object([("name", Json::of(name)), ("parameters", parameters)])
        });
        let functions = self.defined.values().cloned().chain(inferred);
        functions.map(|function| object([("type", Json::of("function")), ("function", function)])).collect()
    }
}
