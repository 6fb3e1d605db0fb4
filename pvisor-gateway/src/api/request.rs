//! What the Gateway needs to know of a request's body, and where in the body it stands.

use std::ops::Range;

use bundle::{
    exchange::{Api, Operation},
    transcript::{Message, Part},
};

use super::{
    Endpoint,
    draft::special_tier,
    object::{Object, Place, snake_case},
    unseen::is_run_by_provider,
};
use crate::json::Json;

/// Text to put in place of a range of the body.
pub(crate) type Edit = (Range<usize>, String);

/// For each message of a request, whether it is the result of a tool that failed. Chat has no field for that.
#[derive(Clone, Debug, Default)]
pub(crate) struct ToolFailures(pub(crate) Vec<Option<bool>>);

/// A stretch of the body. Together the pieces are the body, and each message lies in one of its own.
#[derive(Debug)]
pub(crate) struct Piece {
    pub(crate) range: Range<usize>,
    pub(crate) holds: Holds,
    /// Whether the tool whose result it holds failed, where the host has said so beside the body.
    pub(crate) is_error: Option<bool>,
    value: Range<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Holds {
    System,
    Message,
    Tools,
    Settings,
}

#[derive(Debug)]
pub(crate) struct Request {
    pub(crate) api: Api,
    pub(crate) text: String,
    pub(crate) pieces: Vec<Piece>,
    /// Every model that the body names, with the place of its name. The one to be called comes first.
    pub(crate) models: Vec<(String, Range<usize>)>,
    /// The provider is asked to choose a further model itself.
    pub(crate) any_model: bool,
    pub(crate) stream: bool,
    pub(crate) background: bool,
    pub(crate) continues: Option<String>,
    pub(crate) tier: Option<String>,
    /// How many replies may be paid for.
    pub(crate) copies: u64,
    /// The edit that makes a Chat stream report its usage, unless the client has asked for that.
    pub(crate) ask_for_usage: Option<Edit>,
    /// Each place of an output cap, and the cap unless it is missing.
    caps: Vec<(Place, Option<u64>)>,
    /// Anthropic's thinking budget, which has to stay below the cap.
    thinking: Option<(Place, u64)>,
    /// The types of the tools that the provider would run itself.
    pub(super) provider_tools: Vec<String>,
}

impl Request {
    /// The error is for the client to read.
    pub(crate) fn parse(endpoint: &Endpoint, text: String) -> Result<Self, String> {
        let mut request = Self {
            api: endpoint.api,
            text: String::new(),
            pieces: Vec::new(),
            models: Vec::new(),
            any_model: false,
            stream: endpoint.stream,
            background: false,
            continues: None,
            tier: None,
            copies: 1,
            ask_for_usage: None,
            caps: Vec::new(),
            thinking: None,
            provider_tools: Vec::new(),
        };
        let top = Object::parse(Json::new(&text))?;
        request.read_models(&top, &text)?;
        request.read_settings(&top, &text, endpoint.operation)?;
        request.cut(&top, &text);
        Ok(Self { text, ..request })
    }

    fn read_models(&mut self, top: &Object<'_>, body: &str) -> Result<(), String> {
        let mut named = vec![top.get("model")?];
        if self.api == Api::Gemini {
            named.extend(top.inner("generateContentRequest")?.map(|inner| inner.get("model")).transpose()?);
        } else if !named[0].exists() {
            return Err("the body names no `model`".to_owned());
        }
        let fallbacks = top.get("fallbacks")?;
        self.any_model = fallbacks.exists() && !fallbacks.is_array();
        for fallback in fallbacks.items().into_iter().chain(top.get("models")?.items()) {
            self.copies += 1;
            if !fallback.is_object() {
                named.push(fallback);
                continue;
            }
            let fallback = Object::parse(fallback)?;
            named.push(fallback.get("model")?);
            let own = Some(fallback.get("max_tokens")?).filter(|own| own.exists());
            self.caps.extend(own.map(|own| (Place::of(own, body), own.count())));
        }
        named.extend(self.read_tools(top)?);
        for model in named.into_iter().filter(|model| model.exists()) {
            let name = model.name().filter(|name| name.len() <= 256);
            self.models.push((name.ok_or("a `model` must be a string of 1 to 256 bytes")?, model.span(body)));
        }
        Ok(())
    }

    /// Notes the provider's own tools, and gives the models that they name.
    fn read_tools<'a>(&mut self, top: &Object<'a>) -> Result<Vec<Json<'a>>, String> {
        let (tools, mut named) = (top.get("tools")?, Vec::new());
        for tool in tools.items().into_iter().chain([tools]).filter(|tool| tool.is_object()) {
            let tool = Object::parse(tool)?;
            named.push(tool.get("model")?);
            if self.api == Api::Gemini {
                let kinds = tool.members.iter().filter(|(_, value)| value.exists());
                let kinds = kinds.map(|(kind, _)| String::from_utf8_lossy(kind).into_owned());
                self.provider_tools.extend(kinds.filter(|kind| snake_case(kind) != "function_declarations"));
            } else {
                self.provider_tools.extend(tool.get("type")?.name().filter(|kind| is_run_by_provider(kind)));
            }
        }
        Ok(named)
    }

    fn read_settings(&mut self, top: &Object<'_>, body: &str, operation: Operation) -> Result<(), String> {
        self.stream |= top.get("stream")?.is_true();
        self.tier = special_tier(top.get("speed")?).or(special_tier(top.get("service_tier")?));
        let mut copies = Json::default();
        let cap_names: &[&str] = match self.api {
            Api::Gemini => {
                let (place, value) = top.inner_place("generationConfig", "maxOutputTokens", body)?;
                self.caps.push((place, value.count()));
                copies = top.inner_place("generationConfig", "candidateCount", body)?.1;
                &[]
            }
            Api::Anthropic => {
                if let Some(thinking) = top.inner("thinking")? {
                    let budget = thinking.get("budget_tokens")?;
                    self.thinking = budget.count().map(|count| (Place::of(budget, body), count));
                }
                self.provider_tools.extend(top.get("mcp_servers")?.exists().then(|| "mcp_servers".to_owned()));
                &["max_tokens"]
            }
            Api::Responses => {
                let conversation = top.get("conversation")?;
                self.continues = top.get("previous_response_id")?.or(conversation.get("id")).or(conversation).name();
                self.background = !matches!(top.get("background")?.raw(), "" | "null" | "false");
                &["max_output_tokens"]
            }
            _ => {
                copies = top.get("n")?;
                if self.stream {
                    let (place, asked) = top.inner_place("stream_options", "include_usage", body)?;
                    self.ask_for_usage = (!asked.is_true()).then(|| place.set(true));
                }
                self.provider_tools.extend(top.get("web_search_options")?.exists().then(|| "web_search".to_owned()));
                &["max_completion_tokens", "max_tokens"]
            }
        };
        let before = self.caps.len();
        for name in cap_names {
            let value = Some(top.get(name)?).filter(|value| value.exists());
            self.caps.extend(value.map(|value| (Place::of(value, body), value.count())));
        }
        if let (Some(name), true) = (cap_names.first(), self.caps.len() == before) {
            self.caps.push((top.place(name, body)?, None));
        }
        if operation != Operation::Generate {
            self.caps.clear();
        }
        if copies.exists() {
            let copies = copies.count().ok_or("the number of replies is not a count")?;
            self.copies = self.copies.saturating_mul(copies.max(1));
        }
        Ok(())
    }

    fn cut(&mut self, top: &Object<'_>, body: &str) {
        let mut start = 0;
        let mut add = |holds, value: Range<usize>, end| {
            self.pieces.push(Piece { range: std::mem::replace(&mut start, end)..end, holds, is_error: None, value });
        };
        for (key, value) in &top.members {
            let holds = match (self.api, &**key) {
                (Api::Chat | Api::Anthropic, b"messages") | (Api::Responses, b"input") | (Api::Gemini, b"contents") => {
                    Holds::Message
                }
                (Api::Anthropic, b"system")
                | (Api::Responses, b"instructions")
                | (Api::Gemini, b"systemInstruction" | b"system_instruction") => Holds::System,
                (_, b"tools") if value.raw() != "[]" => Holds::Tools,
                // Schemas and the like come with every call too.
                _ if value.raw().len() > 128 => Holds::Settings,
                _ => continue,
            };
            let values = if holds == Holds::Message && value.is_array() { value.items() } else { vec![*value] };
            for (at, value) in values.into_iter().filter(|value| value.exists()).enumerate() {
                let span = value.span(body);
                if at == 0 {
                    add(Holds::Settings, 0..0, span.start);
                }
                add(holds, span.clone(), span.end);
            }
        }
        add(Holds::Settings, 0..0, body.len());
    }

    /// The JSON value in a piece.
    pub(crate) fn value(&self, piece: &Piece) -> &str {
        &self.text[piece.value.clone()]
    }

    /// The pieces that hold messages, by position, in the order in which the model reads them.
    pub(crate) fn history(&self) -> impl Iterator<Item = (usize, &Piece)> {
        let holding = move |holds| self.pieces.iter().enumerate().filter(move |(_, piece)| piece.holds == holds);
        holding(Holds::System).chain(holding(Holds::Message))
    }

    pub(crate) fn message(&self, piece: &Piece) -> Message {
        let read = if piece.holds == Holds::System { super::system } else { super::message };
        let mut message = read(self.api, Json::new(self.value(piece)));
        if let Some(Part::ToolResult { is_error, .. }) = message.parts.first_mut() {
            *is_error = is_error.or(piece.is_error);
        }
        message
    }

    pub(crate) fn note(&mut self, failures: &ToolFailures) {
        let messages = self.pieces.iter_mut().filter(|piece| piece.holds == Holds::Message);
        messages.zip(&failures.0).for_each(|(piece, is_error)| piece.is_error = *is_error);
    }

    pub(crate) fn tools(&self) -> Option<(usize, &Piece)> {
        self.pieces.iter().enumerate().find(|(_, piece)| piece.holds == Holds::Tools)
    }

    /// The highest output cap, unless one is missing. Zero asks Anthropic for no output, and some other servers for any.
    pub(crate) fn cap(&self) -> Option<u64> {
        self.caps
            .iter()
            .map(|(_, cap)| cap.filter(|cap| *cap > 0 || self.api == Api::Anthropic))
            .collect::<Option<Vec<_>>>()?
            .into_iter()
            .max()
    }

    /// The lowest cap that the provider would accept.
    pub(crate) fn lowest_cap(&self) -> u64 {
        if self.thinking.is_some() { 1025 } else { 16 }
    }

    /// The edits that bring every cap down to `limit`.
    pub(crate) fn lower_cap(&self, limit: u64) -> Vec<Edit> {
        let caps =
            self.caps.iter().filter(|(_, cap)| cap.is_none_or(|cap| cap > limit)).map(|(place, _)| place.set(limit));
        let thinking = self.thinking.iter().filter(|(_, budget)| *budget >= limit);
        caps.chain(thinking.map(|(place, _)| place.set((limit / 2).max(1024)))).collect()
    }
}
