"""OpenAI's completions format: a request as the library's options, and results as a response."""

import re
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from seqdraft.errors import InputError, OptionError
from seqdraft.runtime.request.inputs import Item, listed
from seqdraft.runtime.result import Result

Positive = Annotated[int, Meta(ge=1)]

# OpenAI's parameters that we do not implement, each with the values that ask for nothing. Clients send those.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (),
    "presence_penalty": (0,),
    "stop": ([], ""),
    "suffix": ("",),
}
RENAMED = {"max_tokens": "max_new_tokens", "n": "num_return_sequences"}
PASSED = ("max_tokens", "n", "seed", "top_p", "top_k", "num_beams", "truncate", "src_lang", "tgt_lang")
# The library's messages, in the names that a client knows.
WORDING = {ours: theirs for theirs, ours in RENAMED.items()} | {"do_sample=True": "a temperature above 0"}
WORDING |= {"do_sample": "a temperature above 0"}


class Refusal(Exception):
    """An answer other than a completion."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None


class Completion(msgspec.Struct):
    """A request. None is "not given", and leaves the matter to the server's flags and then to the checkpoint."""

    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    model: str | None = None
    max_tokens: Positive | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    n: Positive | None = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None
    # The rest are not OpenAI's.
    top_k: Annotated[int, Meta(ge=0)] | None = None
    num_beams: Positive | None = None
    truncate: Positive | None = None
    src_lang: str | None = None
    tgt_lang: str | None = None

    def prompts(self) -> list[Item]:
        return listed(self.prompt, "prompt")[0]

    def options(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        given = {RENAMED.get(name, name): value for name in PASSED if (value := getattr(self, name)) is not None}
        options = {**defaults, **given}
        if self.temperature:
            # OpenAI samples from every token, where transformers would keep the likeliest 50.
            return {"top_k": 0, **options, "do_sample": True, "temperature": self.temperature}
        if self.temperature == 0:
            kept = options.keys() - {"temperature", "top_p", "top_k"}  # neither cut can remove the likeliest token
            return {name: options[name] for name in kept} | {"do_sample": False}
        return options


def read_request(body: bytes) -> Completion:
    try:
        fields = msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refusal(400, "invalid_json", f"The body must be a JSON object in UTF-8: {error}.") from error
    for name, value in fields.items():
        if name in UNSUPPORTED:
            if value is not None and value not in UNSUPPORTED[name]:
                raise Refusal(400, "unsupported_parameter", f"{name} is not supported. Leave it out.", name)
        elif name not in Completion.__struct_fields__:
            known = ", ".join(Completion.__struct_fields__)
            raise Refusal(400, "unknown_parameter", f"There is no parameter {name!r:.60}. Use: {known}.", name[:60])
    try:
        return msgspec.convert(fields, Completion)
    except msgspec.ValidationError as error:
        param = re.search(r"`\$\.(\w+)|field `(prompt)`", str(error))
        raise Refusal(400, "invalid_value", f"{error}.", param and (param[1] or param[2])) from error


def refusal_for(error: InputError | OptionError) -> Refusal:
    if isinstance(error, InputError):
        reason = re.sub(r"--truncate (\d+) \(.*?\)", r'"truncate": \1', error.reason)
        return Refusal(400, "invalid_prompt", f"Prompt {error.index}: {reason}", "prompt")
    return Refusal(400, "invalid_value", re.sub("|".join(WORDING), lambda found: WORDING[found[0]], str(error)))


def envelope(model: str) -> dict[str, Any]:
    """What a response, or every chunk of a stream, starts with."""
    return {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion", "created": int(time.time()), "model": model}


def choice(text: str, finish_reason: str | None, index: int = 0) -> dict[str, Any]:
    return {"index": index, "text": text, "logprobs": None, "finish_reason": finish_reason}


def usage(prompt_tokens: int, results: Sequence[Result]) -> dict[str, int]:
    written = sum(len(result.token_ids) for result in results)
    return {"prompt_tokens": prompt_tokens, "completion_tokens": written, "total_tokens": prompt_tokens + written}
