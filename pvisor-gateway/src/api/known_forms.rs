//! Lists the forms of a request whose whole prompt is in its body.
//!
//! The APIs gain members, tools and parts all the time, and any of them may have the provider read more. So a budget
//! trusts the size of a request only if all of it is listed here.

use super::Request;
use crate::json::Json;

/// Members of a request. Names are in lower case, without underscores.
const SETTINGS: &str = "model models fallbacks messages input contents system instructions systeminstruction tools \
    toolchoice toolconfig functions functioncall paralleltoolcalls maxtoolcalls stream streamoptions n maxtokens \
    maxcompletiontokens maxoutputtokens generationconfig safetysettings temperature topp topk minp seed stop \
    stopsequences frequencypenalty presencepenalty repetitionpenalty logitbias logprobs toplogprobs responseformat \
    outputformat outputconfig text verbosity reasoning reasoningeffort thinking include includereasoning usage store \
    truncation metadata clientmetadata labels user safetyidentifier servicetier speed inferencegeo cachecontrol \
    promptcachekey promptcacheretention promptcacheoptions contextmanagement chattemplatekwargs enablethinking \
    dimensions encodingformat background";
/// Types of tools, items and parts. One that ends in `_` is followed by a date.
const TYPES: &str = "function custom namespace local_shell apply_patch computer computer_use_preview bash_ text_editor_ \
    computer_ memory_ message text input_text output_text refusal summary_text reasoning_text reasoning thinking \
    redacted_thinking image image_url input_image input_audio input_file file document base64 tool_use tool_result \
    function_call function_call_output custom_tool_call custom_tool_call_output local_shell_call \
    local_shell_call_output apply_patch_call apply_patch_call_output computer_call computer_call_output \
    computer_screenshot additional_tools agent_message clear_thinking_ clear_tool_uses_";
/// Members of Gemini's parts and tools, which have no type.
const KEYS: &str =
    "role parts text thought thoughtsignature inlinedata functioncall functionresponse functiondeclarations";
/// Members that hold further parts or tools.
const LISTS: &str = "content parts output tools source edits";
const DEEPEST: usize = 8;

fn is_in(list: &str, word: &str) -> bool {
    list.split(' ').any(|known| known == word)
}

fn plain(key: &[u8]) -> String {
    key.iter().filter(|byte| **byte != b'_').map(|byte| char::from(byte.to_ascii_lowercase())).collect()
}

fn is_known(value: Json<'_>, by_keys: bool, depth: usize) -> bool {
    if value.is_array() {
        return depth < DEEPEST && value.items().into_iter().all(|item| is_known(item, by_keys, depth + 1));
    }
    let mut known = depth < DEEPEST;
    let _ = value.members(|key, value| {
        let (key, kind) = (plain(&key), || value.text());
        known = known
            && (!value.exists() || !by_keys || is_in(KEYS, &key))
            && (key != "type" || is_in(TYPES, &kind()) || is_in(TYPES, kind().trim_end_matches(char::is_numeric)))
            && (!is_in(LISTS, &key) || !(value.is_array() || value.is_object()) || is_known(value, by_keys, depth + 1));
    });
    known
}

impl Request {
    /// Whether every member, tool and part is of a kind that adds nothing to the prompt beyond its own text.
    pub(super) fn has_only_known_forms(&self) -> bool {
        let (mut known, by_keys) = (true, self.api == bundle::exchange::Api::Gemini);
        let _ = Json::new(&self.text).members(|key, value| {
            let key = plain(&key);
            let holds_parts = is_in("messages input contents system systeminstruction tools contextmanagement", &key);
            known =
                known && (!value.exists() || is_in(SETTINGS, &key)) && (!holds_parts || is_known(value, by_keys, 0));
        });
        known
    }
}
