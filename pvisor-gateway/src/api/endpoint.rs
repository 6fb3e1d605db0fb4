//! The paths that are served. The same key opens files, batches and stored conversations, so all others are refused.

use bundle::exchange::{Api, Operation};
use http::{Method, request::Parts};

#[derive(Clone, Debug)]
pub(crate) struct Endpoint {
    pub(crate) api: Api,
    pub(crate) operation: Operation,
    /// The model or the reply that the path names, and where in the path it starts.
    pub(crate) name: Option<(String, usize)>,
    /// The path itself asks for a stream.
    pub(crate) stream: bool,
}

impl Endpoint {
    /// Clients disagree on whether a base URL ends in the API's version, so a path may have none, or two.
    pub(crate) fn complete_path(request: &mut Parts) {
        let Some(target) = request.uri.path_and_query().map(|target| target.as_str()) else { return };
        let is_gemini = || request.headers.contains_key("x-goog-api-key") || request.uri.path().contains(':');
        let mut segments = request.uri.path().split('/').skip(1);
        let completed = match (segments.next(), segments.next()) {
            (Some("v1"), Some("v1" | "v1beta")) => target["/v1".len()..].to_owned(),
            (Some("models"), _) if is_gemini() => format!("/v1beta{target}"),
            (Some("chat" | "embeddings" | "messages" | "models" | "responses"), _) => format!("/v1{target}"),
            _ => return,
        };
        if let Ok(uri) = completed.parse() {
            request.uri = uri;
        }
    }

    /// An unknown path gets the API that its caller seems to speak, for the shape of the refusal.
    pub(crate) fn of(request: &Parts) -> Self {
        use Operation::*;
        let path = request.uri.path();
        let has = |header: &str| request.headers.contains_key(header);
        let in_query = |query: &str| query.split('&').any(|pair| pair.starts_with("key="));
        let caller = || match () {
            () if has("x-goog-api-key") || path.starts_with("/v1beta") => Api::Gemini,
            () if has("anthropic-version") || has("x-api-key") || path.starts_with("/v1/messages") => Api::Anthropic,
            () if request.uri.query().is_some_and(in_query) => Api::Gemini,
            () if path.starts_with("/v1/responses") => Api::Responses,
            () => Api::Chat,
        };
        let plain = |api, operation| Self { api, operation, name: None, stream: false };
        let named = |api, operation, name: &str| {
            let safe = |byte: u8| byte.is_ascii_alphanumeric() || b"-._:@".contains(&byte);
            if name.len() > 256 || !name.starts_with(|c: char| c.is_ascii_alphanumeric()) || !name.bytes().all(safe) {
                return plain(api, Unknown);
            }
            let start = name.as_ptr().addr() - path.as_ptr().addr();
            Self { name: Some((name.to_owned(), start)), ..plain(api, operation) }
        };
        let segments: Vec<_> = path.split('/').skip(1).take(5).collect();
        match (&request.method, segments.as_slice()) {
            (&Method::POST, ["v1", "chat", "completions"]) => plain(Api::Chat, Generate),
            (&Method::POST, ["v1", "embeddings"]) => plain(Api::Chat, Embed),
            (&Method::POST, ["v1", "responses"]) => plain(Api::Responses, Generate),
            (&Method::POST, ["v1", "responses", "compact"]) => plain(Api::Responses, Compact),
            (&Method::POST, ["v1", "responses", "input_tokens"]) => plain(Api::Responses, CountTokens),
            (&Method::GET, ["v1", "responses", id]) | (&Method::POST, ["v1", "responses", id, "cancel"]) => {
                named(Api::Responses, Retrieve, id)
            }
            (&Method::POST, ["v1", "messages"]) => plain(Api::Anthropic, Generate),
            (&Method::POST, ["v1", "messages", "count_tokens"]) => plain(Api::Anthropic, CountTokens),
            (&Method::GET, ["v1" | "v1beta" | "v1alpha", "models"]) => plain(caller(), Models),
            (&Method::GET, ["v1" | "v1beta" | "v1alpha", "models", model]) => named(caller(), Models, model),
            (&Method::POST, ["v1" | "v1beta" | "v1alpha", "models", call]) => match call.rsplit_once(':') {
                Some((model, "generateContent")) => named(Api::Gemini, Generate, model),
                Some((model, "streamGenerateContent")) => Self { stream: true, ..named(Api::Gemini, Generate, model) },
                Some((model, "countTokens")) => named(Api::Gemini, CountTokens, model),
                _ => plain(Api::Gemini, Unknown),
            },
            _ => plain(caller(), Unknown),
        }
    }

    /// Whether a call spends tokens.
    pub(crate) fn is_metered(&self) -> bool {
        matches!(self.operation, Operation::Generate | Operation::Compact | Operation::Embed)
    }

    /// Whether a call has a JSON body.
    pub(crate) fn has_body(&self) -> bool {
        self.is_metered() || self.operation == Operation::CountTokens
    }
}
