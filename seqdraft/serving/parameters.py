"""The parameters of OpenAI's completions and chat requests: which we honour, pass over or refuse, and their types."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from seqdraft.runtime.settings.groups import Acceptance, Reporting
from seqdraft.runtime.settings.options import FIELDS, INPUT_OPTIONS
from seqdraft.serving.refusal import Refusal

Positive = Annotated[int, Meta(ge=1)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Stops = str | Annotated[list[str], Meta(max_length=64)]  # each is looked for at every token, in a shared step

# These are about OpenAI's accounts, billing and caches. No value of theirs can change an answer.
BOOKKEEPING = (
    "user",
    "safety_identifier",
    "metadata",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
)
# We do not implement these. Each has the values that ask for nothing, which clients send.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "audio": (),
    "moderation": (),
    "web_search_options": (),
}
OFFERS = {"tools": "tool_choice", "functions": "function_call"}  # an offer asks for nothing if the choice is "none"
# The library's options that a request may set. Drafting, batching and lossy rules are the operator's choice.
SETTINGS = [
    name for name in (*INPUT_OPTIONS, *FIELDS) if name not in Acceptance.__struct_fields__ + Reporting.__struct_fields__
]


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # padding that clients never read


class Part(msgspec.Struct):
    type: str
    text: str | None = None


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Part] | None = None


class Prediction(msgspec.Struct):
    type: Literal["content"]
    content: str | list[Part]


READING_TYPES: dict[str, Any] = {"truncate": Positive, "src_lang": str, "tgt_lang": str}
COMMON: dict[str, Any] = dict.fromkeys(SETTINGS, Any) | {  # the library checks its own
    "model": str,
    "max_tokens": Positive,
    "max_completion_tokens": Positive,
    "temperature": Annotated[float, Meta(ge=0)],
    "n": Positive,
    "stop": Stops,
    "stop_strings": Stops,
    "logit_bias": dict[int, Annotated[float, Meta(ge=-100, le=100)]],
    "frequency_penalty": Penalty,
    "presence_penalty": Penalty,
    "prediction": Prediction,
    "best_of": Positive,
    "echo": bool,
    "store": bool,
    "reasoning_effort": str,
    "prefix": str,
    "edits": bool,
    "split": str,
    "format": str,
    "field": str,
    "glossary": list[str | list[str | None]] | dict[str, str | None],  # the terms themselves, and never a path
    "max_line_width": Positive,
    "stream": bool,
    "stream_options": StreamOptions,
}
COMPLETION = {"prompt": str | Annotated[list[str | int | list[int]], Meta(min_length=1)], "logprobs": Alternatives}
CHAT = {"messages": Annotated[list[Message], Meta(min_length=1)], "logprobs": bool, "top_logprobs": Alternatives}


def decode_body(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refusal(400, "invalid_json", f"The body must be a JSON object in UTF-8: {error}.") from error


def read_fields(fields: Mapping[str, Any], types: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters among `types` that a body gives, checked."""
    declined = [offer for offer, choice in OFFERS.items() if fields.get(choice) == "none"]
    checked = {}
    for name, value in fields.items():
        if name in BOOKKEEPING or name in declined:
            continue
        if name in UNSUPPORTED:
            if value is not None and value not in UNSUPPORTED[name]:
                raise Refusal(400, "unsupported_parameter", f"{name} is not supported. Leave it out.", name)
        elif name not in types:
            message = f"There is no parameter {name!r:.60}. Use: {', '.join(types)}."
            raise Refusal(400, "unknown_parameter", message, name[:60])
        elif value is not None:
            try:
                checked[name] = msgspec.convert(value, types[name], str_keys=True)
            except msgspec.ValidationError as error:
                raise Refusal(400, "invalid_value", f"{name} is not valid: {error}.", name) from error
    return checked


def text_of(content: str | list[Part] | None, name: str) -> str:
    """`name` is the parameter that holds it."""
    if isinstance(content, str):
        return content
    if content is None or any(part.type != "text" or part.text is None for part in content):
        raise Refusal(400, "invalid_value", f"This model reads only text, and {name} has other content.", name)
    return "\n".join(part.text or "" for part in content)
