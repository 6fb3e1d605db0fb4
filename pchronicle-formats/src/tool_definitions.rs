//! Gathers the tools that a log says were offered to the model, in OpenAI's style.

use std::collections::HashSet;

use pchronicle_core::json::{Fields, Json, Node};

#[derive(Default)]
pub(crate) struct ToolDefinitions {
    /// Each tool's namespace and name.
    known: HashSet<(String, String)>,
    tools: Vec<Json>,
}

impl ToolDefinitions {
    /// Adds those tools of a list that are new. The members of a namespace are listed singly, each with its name.
    pub(crate) fn define(&mut self, list: Node<'_>) {
        for tool in list.items() {
            match tool.get("type").as_str() {
                Some("namespace") => tool.get("tools").items().for_each(|member| self.add(member, tool.get("name"))),
                _ => self.add(tool, tool.get("namespace")),
            }
        }
    }

    fn add(&mut self, tool: Node<'_>, namespace: Node<'_>) {
        let [kind, name, description, parameters, anthropic, mcp] =
            tool.pick(["type", "name", "description", "parameters", "input_schema", "inputSchema"]);
        let Some(known_as) = name.or(kind).as_str() else { return };
        if !self.known.insert((namespace.as_str().unwrap_or_default().to_owned(), known_as.to_owned())) {
            return;
        }
        let schema = parameters.or(anthropic).or(mcp);
        let mut fields = Fields::new();
        if schema.is_null() {
            // It takes free text, or is the provider's own.
            fields = tool.into();
        } else {
            let mut function = Fields::new();
            function.keep_node("name", name);
            function.keep_node("description", description);
            function.keep_node("parameters", schema);
            fields.keep("type", Json::of("function"));
            fields.keep("function", function);
        }
        if !namespace.is_null() {
            fields.set("namespace", namespace);
        }
        self.tools.push(fields.into());
    }

    pub(crate) fn finish(self) -> Option<Json> {
        (!self.tools.is_empty()).then(|| Json::array(self.tools))
    }
}
