//! Finds what a request has the provider reach for, beyond what its body holds.
//!
//! A tool passes only if it is known to stay within the conversation, and a link only where it is known to be mere text.
//! Every member of an object is looked at, in any case of letters, so no provider can read another one than we did.

use std::ops::Range;

use super::{
    Edit, Request,
    object::{Object, snake_case},
};
use crate::json::Json;

/// Tools that the client runs, or that see nothing but the request. An entry that ends in `_` is followed by a date.
const OWN_TOOLS: &str = "function custom namespace local_shell apply_patch computer computer_use computer_use_preview \
    tool_search clock programmatic_tool_calling function_declarations bash_ text_editor_ computer_ computer_toolset_ \
    browser_toolset_ memory_ wait_ advisor_ tool_search_tool_regex tool_search_tool_regex_ tool_search_tool_bm25 \
    tool_search_tool_bm25_";
/// Members of a message that the provider only reads. Keys are in lower case, without underscores.
const TEXT: &str = "text thinking refusal arguments args input response citations annotations action actions operation \
    title context name filename displayname currenturl reasoning reasoningcontent reasoningdetails summary code stdout \
    stderr results error metadata partmetadata providerspecificfields";
/// Parts that tell of a page that was visited. Its address is not fetched again.
const REPORTS: &str = "web_search_result web_fetch_result search_result browser_state";
/// Settings that hold the client's own words or schemas.
const SETTINGS: &str = "model metadata clientmetadata labels user stop stopsequences text responseformat outputformat \
    outputconfig generationconfig functions toolchoice toolconfig prediction paralleltoolcalls maxtoolcalls \
    contextmanagement guidedjson structuredoutputs chattemplatekwargs";
/// Compatible servers switch on their own tools with settings such as `plugins`, `enable_search` or `data_sources`.
const SWITCHES: [&str; 7] = ["search", "web", "plugin", "mcp", "datasource", "connector", "retriev"];
const DEEPEST: usize = 16;

/// One thing outside the request.
#[derive(Debug)]
pub(crate) enum Reach {
    /// A tool or a setting of the provider's, with the server that it is to call if it names one.
    Tool {
        name: String,
        url: Option<String>,
    },
    Link(String),
    /// A file, a cache, a prompt, a container or a reply that the provider keeps.
    Stored(String),
}

/// What a request reaches for.
#[derive(Debug, Default)]
pub(crate) struct Reaches {
    /// Each with its place in a list of tools, if it is a search that is offered beside the client's own tools.
    pub(crate) found: Vec<(Reach, Option<Edit>)>,
    /// Whether any of it is in a message.
    pub(crate) in_history: bool,
}

fn is_in(list: &str, word: &str) -> bool {
    list.split(' ').any(|known| known == word)
}

fn plain(key: &[u8]) -> String {
    String::from_utf8_lossy(key).to_uppercase().to_lowercase().replace('_', "")
}

fn is_set(value: Json<'_>) -> bool {
    value.exists() && !matches!(value.raw(), "false" | "[]" | "\"\"")
}

fn is_link(text: &str) -> bool {
    let start = text.trim_start();
    let scheme = start.bytes().take(16).take_while(u8::is_ascii_alphanumeric).count();
    start[scheme..].starts_with("://")
}

fn is_inline(url: &str) -> bool {
    // Some servers take bare base64, which has neither of the two.
    url.is_empty() || url.starts_with("data:") || (url.len() > 256 && !url.contains([':', '.']))
}

struct Walk<'a> {
    body: &'a str,
    /// The history of a request that reached for nothing. What repeats it is not read again.
    known: Vec<&'a str>,
    reaches: Reaches,
}

impl Walk<'_> {
    fn add(&mut self, reach: Reach) {
        self.reaches.found.push((reach, None));
    }

    fn stored(&mut self, value: Json<'_>) {
        if is_set(value) {
            self.add(Reach::Stored(value.get("id").or(value).spelling().into_owned()));
        }
    }

    fn request(&mut self, request: Json<'_>, depth: usize) -> Result<(), String> {
        for (key, value) in Object::parse(request)?.members.into_iter().filter(|(_, value)| is_set(*value)) {
            match &*plain(&key) {
                "messages" | "input" | "contents" | "system" | "instructions" | "systeminstruction" => {
                    self.history(value)?;
                }
                "tools" => self.tools(value, depth)?,
                "generatecontentrequest" if depth == 0 => self.request(value, 1)?,
                "previousresponseid" | "conversation" | "cachedcontent" | "container" => self.stored(value),
                "prompt" if value.is_object() => self.stored(value),
                "thread" => {
                    let ids = Object::parse(value)?.members.into_iter().filter(|(key, _)| plain(key).ends_with("id"));
                    ids.for_each(|(_, id)| self.stored(id));
                }
                "mcpservers" if value.is_array() => {
                    for server in value.items() {
                        let url = Object::parse(server)?.get("url")?.name();
                        self.add(Reach::Tool { name: "mcp_servers".to_owned(), url });
                    }
                }
                name if is_in(SETTINGS, name) => {}
                name if SWITCHES.iter().any(|word| name.contains(word)) => {
                    self.add(Reach::Tool { name: String::from_utf8_lossy(&key).into_owned(), url: None });
                }
                name => self.part(name, value, depth)?,
            }
        }
        Ok(())
    }

    fn history(&mut self, history: Json<'_>) -> Result<(), String> {
        let before = self.reaches.found.len();
        for message in if history.is_array() { history.items() } else { vec![history] } {
            if !message.is_object() || self.known.binary_search(&message.raw()).is_ok() {
                continue;
            }
            // An item that is only an id stands for one that the provider keeps.
            let item = Object::parse(message)?;
            let is_bare = match &*item.get("type")?.text() {
                "" => !item.get("role")?.exists(),
                "reasoning" => !is_set(item.get("encrypted_content")?) && !is_set(item.get("content")?),
                "image_generation_call" => !item.get("result")?.exists(),
                kind => kind == "item_reference",
            };
            if is_bare {
                self.stored(item.get("id")?);
            }
            self.members(&item, 0)?;
        }
        self.reaches.in_history |= self.reaches.found.len() > before;
        Ok(())
    }

    fn part(&mut self, key: &str, value: Json<'_>, depth: usize) -> Result<(), String> {
        if depth > DEEPEST {
            return Err(format!("a message is nested more than {DEEPEST} deep"));
        }
        if value.is_object() {
            return self.members(&Object::parse(value)?, depth + 1);
        }
        if value.is_array() {
            return value.items().into_iter().try_for_each(|item| self.part(key, item, depth + 1));
        }
        if !matches!(key, "content" | "output" | "parts")
            && let Some(text) = value.str()
            && (is_link(&text) || ((key.ends_with("url") || key.ends_with("uri")) && !is_inline(&text)))
        {
            self.add(Reach::Link(text.into_owned()));
        }
        Ok(())
    }

    fn members(&mut self, object: &Object<'_>, depth: usize) -> Result<(), String> {
        let kind = object.get("type")?.text();
        let is_report = is_in(REPORTS, &kind);
        for (key, value) in &object.members {
            match &*plain(key) {
                key if is_in(TEXT, key) || (is_report && matches!(key, "url" | "source" | "tabs" | "statechanges")) => {
                }
                "tools" if kind != "mcp_list_tools" && kind != "mcp_tool_listing" => self.tools(*value, depth + 1)?,
                "tools" => {}
                "definition" => self.tool(*value, depth + 1)?,
                "fileid" | "fileids" | "containerid" => self.stored(*value),
                "audio" if value.get("id").exists() => self.stored(*value),
                key => self.part(key, *value, depth)?,
            }
        }
        Ok(())
    }

    fn tools(&mut self, tools: Json<'_>, depth: usize) -> Result<(), String> {
        if depth > DEEPEST {
            return Err(format!("tools are nested more than {DEEPEST} deep"));
        }
        let tools = if tools.is_array() { tools.items() } else { vec![tools] };
        let (mut searches, mut first_own) = (Vec::new(), None);
        for (position, tool) in tools.iter().enumerate() {
            let before = self.reaches.found.len();
            self.tool(*tool, depth)?;
            match &self.reaches.found[before..] {
                [] => first_own = first_own.or(Some(position)),
                [(Reach::Tool { name, .. }, _)]
                    if name.starts_with("web_search")
                        || (name.starts_with("google_search") && Object::parse(*tool)?.members.len() == 1) =>
                {
                    searches.push((before, position));
                }
                _ => {}
            }
        }
        let span = |position: usize| -> Range<usize> { tools[position].span(self.body) };
        for ((found, position), first_own) in searches.into_iter().zip(first_own.into_iter().cycle()) {
            // It takes the comma on the side of a tool that stays.
            let range = match position < first_own {
                true => span(position).start..span(position + 1).start,
                false => span(position - 1).end..span(position).end,
            };
            self.reaches.found[found].1 = Some((range, String::new()));
        }
        Ok(())
    }

    fn tool(&mut self, tool: Json<'_>, depth: usize) -> Result<(), String> {
        if !tool.is_object() {
            let name = tool.exists().then(|| tool.spelling().into_owned());
            name.into_iter().for_each(|name| self.add(Reach::Tool { name, url: None }));
            return Ok(());
        }
        let tool = Object::parse(tool)?;
        let kinds = match tool.get("type")? {
            kind if kind.exists() => vec![kind.spelling().into_owned()],
            _ if tool.get("name")?.or(tool.get("function")?).exists() => Vec::new(),
            // Gemini names the kinds by keys.
            _ => {
                let keys = tool.members.iter().filter(|(_, value)| value.exists());
                keys.map(|(key, _)| snake_case(&String::from_utf8_lossy(key))).collect()
            }
        };
        for name in kinds {
            let is_own = match &*name {
                "shell" => match tool.inner("environment")? {
                    Some(place) => place.get("type")?.text() == "local",
                    None => !tool.get("environment")?.exists(),
                },
                "video_read" => tool.get("execution")?.text() == "client",
                name => is_in(OWN_TOOLS, name) || is_in(OWN_TOOLS, name.trim_end_matches(|c: char| c.is_ascii_digit())),
            };
            if !is_own {
                let url = if name == "mcp" && !tool.get("connector_id")?.exists() {
                    tool.get("server_url")?.name()
                } else {
                    None
                };
                self.add(Reach::Tool { name, url });
            }
        }
        let inner = tool.get("tools")?;
        if inner.exists() { self.tools(inner, depth + 1) } else { Ok(()) }
    }
}

/// The names of models that search the web whatever they are asked.
pub(crate) fn is_searching_model(model: &str) -> bool {
    let name = model.rsplit('/').next().unwrap_or(model).to_ascii_lowercase();
    name.starts_with("sonar") || [":online", "-search", "deep-research"].iter().any(|word| name.contains(word))
}

impl Request {
    /// `known` is an earlier request with no reach in its history. The error is for the client to read.
    pub(crate) fn reaches(&self, known: Option<&Self>) -> Result<Reaches, String> {
        let known = known.iter().flat_map(|known| known.history().map(|(_, piece)| known.value(piece)));
        let mut walk = Walk { body: &self.text, known: known.collect(), reaches: Reaches::default() };
        walk.known.sort_unstable();
        walk.request(Json::new(&self.text), 0)?;
        Ok(walk.reaches)
    }
}
