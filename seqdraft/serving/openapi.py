"""The server's OpenAPI document. Each request's schema is made from the types that check that request."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import version
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from seqdraft.runtime.settings.options import FIELDS
from seqdraft.serving import audio, parameters
from seqdraft.serving.protocol import AUDIO, CHAT_ROUTE, COMPLETIONS_ROUTE

Json = dict[str, Any]

REFERENCE = "#/components/schemas/{name}"
TEXT = {"schema": {"type": "string"}}


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Choice(Struct):
    index: int
    finish_reason: str | None
    logprobs: Json | None


class CompletionChoice(Choice):
    text: str


class ChatChoice(Choice):
    message: parameters.Message


class Completion(Struct, kw_only=True):
    id: str
    object: str
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: Usage
    warnings: list[str] = []
    lossy: bool = False


class ChatCompletion(Completion, kw_only=True):
    choices: list[ChatChoice]  # type: ignore[assignment]


class Transcription(Struct):
    text: str
    warnings: list[str] = []


class Model(Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class ModelList(Struct):
    object: Literal["list"]
    data: list[Model]


class Health(Struct):
    status: Literal["ok"]


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str


class ErrorResponse(Struct):
    error: ErrorDetail


def document(models: Mapping[str, Sequence[str]], keyed: bool, root: str) -> Json:
    """`models` has the names of the models behind each route that takes a body. `root` is where the app is mounted."""
    paths: Json = {path: {"post": _post(path, names)} for path, names in models.items()}
    name = {"name": "model", "in": "path", "required": True, **TEXT}
    paths |= {
        "/v1/models": {"get": _operation("listModels", _json("ModelList"))},
        "/v1/models/{model}": {"get": _operation("retrieveModel", _json("Model")) | {"parameters": [name]}},
        "/health": {"get": _operation("checkHealth", _json("Health")) | {"security": []}},
        "/metrics": {"get": _operation("readMetrics", {"text/plain": TEXT})},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "seqdraft", "version": version("seqdraft")},
        "servers": [{"url": root or "/"}],
        "paths": paths,
        "components": {"schemas": _schemas(), "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}}},
        "security": [{"apiKey": []}] * keyed,
    }


def _post(path: str, models: Sequence[str]) -> Json:
    if path in AUDIO:
        name, body = f"{AUDIO[path]}Audio", {"multipart/form-data": _reference("AudioRequest")}
        answers = _json("Transcription") | {"text/plain": TEXT, "text/vtt": TEXT}
    else:
        kind = {COMPLETIONS_ROUTE: "Completion", CHAT_ROUTE: "ChatCompletion"}[path]
        name, body, answers = f"create{kind}", _json(f"{kind}Request"), _json(kind)
    about = {"description": f"Models: {', '.join(models)}.", "requestBody": {"required": True, "content": body}}
    return _operation(name, answers | {"text/event-stream": TEXT}) | about


def _operation(name: str, answers: Json) -> Json:
    refused = {"description": "The message names the cause.", "content": _json("ErrorResponse")}
    responses = {"200": {"description": "The answer.", "content": answers}, "default": refused}
    return {"operationId": name, "responses": responses}


def _json(name: str) -> Json:
    return {"application/json": _reference(name)}


def _reference(name: str) -> Json:
    return {"schema": {"$ref": REFERENCE.format(name=name)}}


@cache
def _schemas() -> Json:
    # The library checks its own options, by the types in FIELDS. Null stands for a parameter that is left out.
    library = {name: field.type for name, field in FIELDS.items()} | parameters.READING_TYPES
    common = {name: library.get(name, Any) if kind is Any else kind for name, kind in parameters.COMMON.items()}
    nullable = {name: kind | None for name, kind in common.items()}
    upload = Annotated[str, Meta(extra_json_schema={"format": "binary"})]
    requests = [
        _request("CompletionRequest", "prompt", nullable | parameters.COMPLETION),
        _request("ChatCompletionRequest", "messages", nullable | parameters.CHAT),
        _request("AudioRequest", "file", audio.PARAMETERS | {"file": upload}),
    ]
    answers = [Completion, ChatCompletion, Transcription, ModelList, Health, ErrorResponse]
    return msgspec.json.schema_components([*requests, *answers], ref_template=REFERENCE)[1]


def _request(name: str, required: str, types: Mapping[str, Any]) -> type[Struct]:
    optional = [(field, kind, msgspec.UNSET) for field, kind in types.items() if field != required]
    return msgspec.defstruct(name, [(required, types[required]), *optional])
