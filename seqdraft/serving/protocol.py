"""OpenAI's completions and chat requests as the library's options, and the library's errors as OpenAI's."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from seqdraft.bundle.manifest import Manifest
from seqdraft.errors import InputError, Option, OptionError
from seqdraft.runtime.request.inputs import Item, listed
from seqdraft.runtime.request.options import FIELDS, READING, Acceptance, Reporting, for_stream

Positive = Annotated[int, Meta(ge=1)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Stops = str | Annotated[list[str], Meta(max_length=64)]  # each is looked for at every token, in a shared step

# OpenAI's parameters that we do not implement, each with the values that ask for nothing. Clients send those.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "store": (False,),
}
RENAMED = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "n": "num_return_sequences",
    "stop": "stop_strings",
    "logit_bias": "sequence_bias",
}
# The library's options that a request may set. Drafting, batching and lossy rules are the operator's choice.
SETTINGS = [
    name for name in (*READING, *FIELDS) if name not in Acceptance.__struct_fields__ + Reporting.__struct_fields__
]
CUTS = ("temperature", "top_p", "top_k", "min_p", "typical_p")


def body_limit(given: int | None, manifest: Manifest) -> int:
    """25 MiB is OpenAI's limit for audio, by which its clients already split their files."""
    return given or (25 << 20 if manifest.architecture.audio else 1 << 20)


class Refusal(Exception):
    """An answer other than a completion."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None


class TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)


COMMON: dict[str, Any] = dict.fromkeys(SETTINGS, Any) | {  # the library checks its own
    "model": str,
    "max_tokens": Positive,
    "temperature": Annotated[float, Meta(ge=0)],
    "n": Positive,
    "stop": Stops,
    "stop_strings": Stops,
    "logit_bias": dict[int, Annotated[float, Meta(ge=-100, le=100)]],
    "prefix": str,
    "stream": bool,
    "stream_options": StreamOptions,
    "user": str,
}
COMPLETION = {"prompt": str | Annotated[list[str | int | list[int]], Meta(min_length=1)], "logprobs": Alternatives}
CHAT = {
    "messages": Annotated[list[Message], Meta(min_length=1)],
    "max_completion_tokens": Positive,
    "logprobs": bool,
    "top_logprobs": Alternatives,
}


class Question:
    """A request's body. What it leaves out or gives as null is left to the server's flags, then to the checkpoint."""

    def __init__(self, body: bytes, chat: bool) -> None:
        self.chat = chat
        self._fields = fields = _read(body, (CHAT if chat else COMPLETION) | COMMON)
        self.about = "messages" if chat else "prompt"
        if self.about not in fields:
            raise Refusal(400, "invalid_value", f"The request has no {self.about}. Add that.", self.about)
        self.model: str | None = fields.get("model")
        self.stream: bool = fields.get("stream", False)
        self.usage = bool(fields.get("stream_options", StreamOptions()).include_usage)
        self.alternatives: int | None = fields.get("logprobs")  # None if no log-probabilities are wanted
        self.warnings: list[str] = []
        self._instructions = ""
        self.prompts: list[Item] = [self._read_chat()] if chat else listed(fields["prompt"], "prompt")[0]
        self.outputs: int = len(self.prompts) * fields.get("n", 1)
        if self.stream and len(self.prompts) > 1:
            raise Refusal(400, "invalid_value", "stream takes one prompt. Send a request for each.", "stream")

    def options(self, defaults: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        """For `generate`. `prefix` is the bundle's."""
        given = {name: value for name, value in self._fields.items() if name in SETTINGS}
        for theirs, ours in RENAMED.items():
            if value := self._fields.get(theirs):
                if ours in given:
                    raise Refusal(400, "invalid_value", f"{theirs} is given under two names. Keep one.", theirs)
                given[ours] = [([token], bias) for token, bias in value.items()] if theirs == "logit_bias" else value
        replaced = {f"{bound}_new_tokens" for bound in ("max", "min") if f"{bound}_length" in given}
        options = {name: value for name, value in defaults.items() if name not in replaced} | given
        options = for_stream(options) if self.stream else options
        if self.alternatives is not None:
            options["logprobs"] = True
        if self._instructions:
            options["prefix"] = self._instructions + (prefix if options.get("prefix") is None else options["prefix"])
        if given.get("temperature") == 0 or given.get("do_sample") is False:
            return {name: value for name, value in options.items() if name not in CUTS} | {"do_sample": False}
        if "temperature" in given:  # OpenAI samples from every token, where transformers would keep the likeliest 50
            return {"top_k": 0, **options, "do_sample": True}
        return options

    def spell(self, option: Option) -> str:
        """An option of the library's, as this client knows it."""
        if option.name == "do_sample" and "do_sample" not in self._fields:
            return "a temperature of 0" if option.value is False else "a temperature above 0"
        name = self._name(option.name)
        return name if option.value is ... else f'"{name}": {msgspec.json.encode(option.value, enc_hook=str).decode()}'

    def refusal(self, error: InputError | OptionError) -> Refusal:
        if isinstance(error, InputError):
            return Refusal(400, "invalid_prompt", f"Prompt {error.index}: {error.worded(self.spell)}", self.about)
        return Refusal(400, "invalid_value", error.worded(self.spell), error.option and self._name(error.option))

    def _name(self, ours: str) -> str:
        names = [theirs for theirs, name in RENAMED.items() if name == ours] + [ours]
        return next((name for name in names if name in self._fields), names[0])

    def _read_chat(self) -> str:
        """These models read one source and hold no conversation: it is the last message, after any instructions."""
        *earlier, last = self._fields["messages"]
        if last.role != "user":
            message = "The last message must be the user's. To start the output yourself, use target_prefix."
            raise Refusal(400, "invalid_value", message, "messages")
        instructions = [each.text.strip() for each in earlier if each.role in ("system", "developer")]
        self._instructions = "".join(f"{text} " for text in instructions if text)
        if len(instructions) < len(earlier):
            self.warnings.append("Earlier turns were not read: the source is the last message, after any system ones.")
        if "top_logprobs" in self._fields and not self._fields.get("logprobs"):
            raise Refusal(400, "invalid_value", 'top_logprobs needs "logprobs": true. Add that.', "top_logprobs")
        self.alternatives = self._fields.get("top_logprobs", 0) if self._fields.get("logprobs") else None
        return str(last.text)


def _read(body: bytes, types: Mapping[str, Any]) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refusal(400, "invalid_json", f"The body must be a JSON object in UTF-8: {error}.") from error
    checked = {}
    for name, value in fields.items():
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
