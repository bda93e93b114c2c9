"""OpenAI's completions and chat requests as the library's options, and the library's errors as OpenAI's."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec
import numpy as np

from seqdraft.bundle.manifest import Manifest, Task
from seqdraft.errors import InputError, Option, OptionError
from seqdraft.runtime.request.inputs import Item, listed
from seqdraft.runtime.settings.options import for_stream
from seqdraft.serving.parameters import CHAT, COMMON, COMPLETION, SETTINGS, StreamOptions, read_fields, text_of
from seqdraft.serving.refusal import Refusal

COMPLETIONS_ROUTE, CHAT_ROUTE = "/v1/completions", "/v1/chat/completions"
AUDIO = {"/v1/audio/transcriptions": "transcribe", "/v1/audio/translations": "translate"}  # by route, Whisper's task
ROUTES: dict[str, Task] = {COMPLETIONS_ROUTE: "text", CHAT_ROUTE: "text", **dict.fromkeys(AUDIO, "speech")}
RENAMED = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "best_of": "num_return_sequences",
    "n": "num_return_sequences",
    "stop": "stop_strings",
    "logit_bias": "sequence_bias",
    "prediction": "guess",
}
CUTS = ("temperature", "top_p", "top_k", "min_p", "typical_p")
DOCUMENT = ("split", "format", "field", "glossary", "max_line_width")
INSTRUCTED = ("t5", "mt5", "umt5", "t5gemma")  # families that are told their task by the start of their source


class Question:
    """A request's body. What it leaves out or gives as null is left to the server's flags, then to the checkpoint."""

    def __init__(self, body: Mapping[str, Any], chat: bool) -> None:
        self.chat = chat
        self._fields = fields = read_fields(body, (CHAT if chat else COMPLETION) | COMMON)
        self.about = "messages" if chat else "prompt"
        if self.about not in fields:
            raise Refusal(400, "invalid_value", f"The request has no {self.about}. Add that.", self.about)
        self.stream: bool = fields.get("stream", False)
        self.echo: bool = fields.get("echo", False)
        self.edits: bool = fields.get("edits", False)
        self.document = {name: fields[name] for name in DOCUMENT if name in fields}
        self.usage = bool(fields.get("stream_options", StreamOptions()).include_usage)
        self.alternatives: int | None = fields.get("logprobs")  # None if no log-probabilities are wanted
        self.warnings: list[str] = []
        self._instructions = ""
        self.prompts: list[Item] = [self._read_chat()] if chat else listed(fields["prompt"], "prompt")[0]
        self.choices: int = fields.get("n", 1)  # for each prompt, which are the best of its `candidates`
        self.candidates: int = fields.get("best_of", self.choices)
        self.outputs = len(self.prompts) * self.candidates
        self._check()

    def options(self, defaults: Mapping[str, Any], manifest: Manifest) -> dict[str, Any]:
        """For `generate`."""
        given = self._given(manifest.capacity.output)
        replaced = {f"{bound}_new_tokens" for bound in ("max", "min") if f"{bound}_length" in given}
        options = {name: value for name, value in defaults.items() if name not in replaced} | given
        options = for_stream(options) if self.stream else options
        if self.alternatives is not None or self.candidates > self.choices:
            options["logprobs"] = True
        if any(penalties := [self._fields.get(f"{kind}_penalty", 0) for kind in ("frequency", "presence")]):
            options["logits_processor"] = partial(_penalised, *penalties)
        if "prediction" in self._fields and options.get("drafter", "auto") not in ("auto", "input"):
            del options["guess"]
            self.warnings.append(
                "prediction was not used, since this server has another drafter. The text is the same."
            )
        if self._instructions:
            options |= self._instructed(manifest, options.get("prefix"))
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

    def _check(self) -> None:
        for wrong, name, message in (
            (self.stream and len(self.prompts) > 1, "stream", "stream takes one prompt. Send a request for each."),
            (self.candidates < self.choices, "best_of", "best_of must be at least n. Raise it, or leave it out."),
            (self.echo and self.chat, "echo", "echo is for completions. Leave it out."),
            (self.echo and self.alternatives is not None, "echo", "A source has no logprobs, so leave out echo."),
        ):
            if wrong:
                raise Refusal(400, "invalid_value", message, name)
        if self.document:
            self._check_document()
        if self._fields.get("store"):
            self.warnings.append("store has no effect: this server keeps no answers.")
        if self._fields.get("reasoning_effort", "none") not in ("none", "minimal"):
            self.warnings.append("reasoning_effort has no effect: this model does not reason before it answers.")

    def _check_document(self) -> None:
        """Its sentences are decoded apart, so nothing that follows one output can apply."""
        if "field" in self.document and "format" not in self.document:
            raise Refusal(400, "invalid_value", "field names a table's column. Add the format csv or tsv.", "field")
        if not all(isinstance(prompt, str) for prompt in self.prompts):
            raise Refusal(400, "invalid_value", "split, format and glossary need text, not token ids.", self.about)
        asked = {name: self._fields.get(name) for name in ("stream", "echo", "stop", "stop_strings", "prediction")}
        asked |= {"logprobs": self.alternatives is not None, self._name("num_return_sequences"): self.candidates > 1}
        for name in (name for name, value in asked.items() if value):
            message = f"{name} is for a whole text, but split, format and glossary decode it in pieces. Leave it out."
            raise Refusal(400, "invalid_value", message, name)

    def _given(self, capacity: int) -> dict[str, Any]:
        """The request's own options, under the library's names."""
        fields, renamed = self._fields, dict[str, Any]()
        # Clients send a large limit to mean "as many as it takes".
        if limits := [fields[name] for name in ("max_tokens", "max_completion_tokens") if name in fields]:
            renamed["max_new_tokens"] = min(*limits, capacity)
        if self.candidates > 1:
            renamed["num_return_sequences"] = self.candidates
        if fields.get("stop"):
            renamed["stop_strings"] = fields["stop"]
        if fields.get("logit_bias"):
            renamed["sequence_bias"] = [([token], bias) for token, bias in fields["logit_bias"].items()]
        if "prediction" in fields:
            renamed["guess"] = text_of(fields["prediction"].content, "prediction")
        for theirs in map(self._name, renamed.keys() & fields.keys()):
            raise Refusal(400, "invalid_value", f"{theirs} is given under two names. Keep one.", theirs)
        return {name: value for name, value in fields.items() if name in SETTINGS} | renamed

    def _instructed(self, manifest: Manifest, prefix: str | None) -> dict[str, str]:
        """A model that already has its task would translate or summarise the system message too."""
        if manifest.architecture.family in INSTRUCTED and not (manifest.prefix if prefix is None else prefix):
            return {"prefix": self._instructions}
        self.warnings.append(
            "The system message was not read: only a T5 with no prefix takes it as its instruction. "
            'To put text before the source, send it as "prefix".'
        )
        return {}

    def _name(self, ours: str) -> str:
        names = [theirs for theirs, name in RENAMED.items() if name == ours] + [ours]
        return next((name for name in names if name in self._fields), names[0])

    def _read_chat(self) -> str:
        """These models read one source and hold no conversation: it is the last message."""
        *earlier, last = self._fields["messages"]
        if last.role != "user":
            message = "The last message must be the user's. To start the output yourself, use target_prefix."
            raise Refusal(400, "invalid_value", message, "messages")
        system = [text_of(each.content, "messages").strip() for each in earlier if each.role in ("system", "developer")]
        self._instructions = "".join(f"{text} " for text in system if text)
        if len(system) < len(earlier):
            self.warnings.append("Earlier turns were not read: the source is the last message.")
        if "top_logprobs" in self._fields and not self._fields.get("logprobs"):
            raise Refusal(400, "invalid_value", 'top_logprobs needs "logprobs": true. Add that.', "top_logprobs")
        self.alternatives = self._fields.get("top_logprobs", 0) if self._fields.get("logprobs") else None
        return text_of(last.content, "messages")


def _penalised(frequency: float, presence: float, read: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """OpenAI's two penalties on `scores` [1, vocabulary]. `read` [1, length] begins with the start token."""
    tokens, counts = np.unique(read[0, 1:], return_counts=True)
    scores[0, tokens] -= frequency * counts + presence
    return scores
