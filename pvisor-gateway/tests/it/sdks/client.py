"""Uses the official SDKs as an agent would, with nothing but the environment to go by.

usage: client.py API...    It prints one line of JSON for each API.
"""

import json
import sys
from collections.abc import Callable
from typing import Any

MODEL = "smol"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL: dict[str, Any] = {"name": "weather", "description": "The weather in a city"}
# A tiny model calls a tool only after it has seen an example.
FIRST, EXAMPLE, RESULT, SECOND = "Weather in Paris?", {"city": "Paris"}, "Sunny", "Weather in Rome?"

Calls = list[tuple[str, Any]]


def chat() -> Calls:
    import openai

    function = {"name": "weather", "arguments": json.dumps(EXAMPLE)}
    request: dict[str, Any] = {
        "messages": [
            {"role": "user", "content": FIRST},
            {"role": "assistant", "tool_calls": [{"id": "call_0", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": "call_0", "content": RESULT},
            {"role": "user", "content": SECOND},
        ],
        "tools": [{"type": "function", "function": {**TOOL, "parameters": SCHEMA}}],
        "tool_choice": "required",
        "max_tokens": 96,
        "temperature": 0,
    }
    calls: dict[int, list[str]] = {}
    stream: Any = openai.OpenAI().chat.completions.create(model=MODEL, stream=True, **request)
    for chunk in stream:
        # This line would fail on a usage chunk that the client did not ask for.
        for call in chunk.choices[0].delta.tool_calls or []:
            parts = calls.setdefault(call.index, ["", ""])
            parts[0] += call.function.name or ""
            parts[1] += call.function.arguments or ""
    return [(name, json.loads(arguments)) for name, arguments in calls.values()]


def responses() -> Calls:
    import openai

    request: dict[str, Any] = {
        "input": [
            {"role": "user", "content": FIRST},
            {"type": "function_call", "call_id": "call_0", "name": "weather", "arguments": json.dumps(EXAMPLE)},
            {"type": "function_call_output", "call_id": "call_0", "output": RESULT},
            {"role": "user", "content": SECOND},
        ],
        "tools": [{"type": "function", **TOOL, "parameters": SCHEMA}],
        "tool_choice": "required",
        "max_output_tokens": 96,
        "temperature": 0,
    }
    stream: Any = openai.OpenAI().responses.create(model=MODEL, stream=True, **request)
    items = [event.item for event in stream if event.type == "response.output_item.done"]
    return [(item.name, json.loads(item.arguments)) for item in items if item.type == "function_call"]


def messages() -> Calls:
    import anthropic

    request: dict[str, Any] = {
        "messages": [
            {"role": "user", "content": FIRST},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "call_0", "name": "weather", "input": EXAMPLE}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_0", "content": RESULT}]},
            {"role": "user", "content": SECOND},
        ],
        "tools": [{**TOOL, "input_schema": SCHEMA}],
        "tool_choice": {"type": "any"},
        "max_tokens": 96,
        "extra_body": {"temperature": 0},
    }
    with anthropic.Anthropic().messages.stream(model=MODEL, **request) as stream:
        blocks: Any = stream.get_final_message().content
    return [(block.name, block.input) for block in blocks if block.type == "tool_use"]


def gemini() -> Calls:
    from google import genai

    contents: Any = [
        {"role": "user", "parts": [{"text": FIRST}]},
        {"role": "model", "parts": [{"function_call": {"name": "weather", "args": EXAMPLE}}]},
        {"role": "user", "parts": [{"function_response": {"name": "weather", "response": {"output": RESULT}}}]},
        {"role": "user", "parts": [{"text": SECOND}]},
    ]
    config: Any = {"tools": [{"function_declarations": [{**TOOL, "parameters_json_schema": SCHEMA}]}]}
    client = genai.Client()
    chunks = client.models.generate_content_stream(model=MODEL, contents=contents, config=config)
    return [(call.name or "", call.args) for chunk in chunks for call in chunk.function_calls or []]


APIS: dict[str, Callable[[], Calls]] = {"chat": chat, "responses": responses, "anthropic": messages, "gemini": gemini}

for name in sys.argv[1:]:
    try:
        print(json.dumps({"calls": APIS[name]()}))
    except Exception as error:  # noqa: BLE001 - the test reads which SDK's error it was
        print(json.dumps({"error": f"{type(error).__module__}: {error}"}))
