"""OpenAI's transcription and translation requests as options of `transcribe`."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from concurrent.futures import Executor
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from starlette.datastructures import FormData, Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from seqdraft.errors import InputError, Option, OptionError, SeqdraftError
from seqdraft.generator import Generator, session_of, speech_request_of
from seqdraft.linebreaks import WIDEST, checked_layout
from seqdraft.serving.parameters import BOOKKEEPING
from seqdraft.serving.refusal import Refusal
from seqdraft.serving.service import Service
from seqdraft.speech.request import SpeechRequest
from seqdraft.speech.subtitles import with_word_times
from seqdraft.speech.transcript import Segment, Transcript
from seqdraft.speech.transcription import Segments, transcribe

GRANULARITIES = "timestamp_granularities"
PARAMETERS: dict[str, Any] = {
    "model": str,
    "language": str,
    "languages": list[str],
    "prompt": str,
    "keywords": list[str],
    "response_format": Literal["json", "text", "srt", "vtt", "verbose_json"],
    "temperature": Annotated[float, Meta(ge=0, le=1)],
    GRANULARITIES: list[Literal["segment", "word"]],
    "include": list[Literal["logprobs"]],
    "vad_filter": bool,
    "chunking_strategy": Literal["auto", "server_vad"],
    "stream": bool,
    "max_line_width": Annotated[int, Meta(ge=1, le=WIDEST)],
    "max_line_count": Annotated[int, Meta(ge=1, le=WIDEST)],
}
LISTS = ("languages", "keywords", GRANULARITIES, "include")
LAYOUT = ("max_line_width", "max_line_count")
SPEAKERS = ("known_speaker_names", "known_speaker_references")
SPELLING = {"word_timestamps": GRANULARITIES, "hotwords": "keywords"}
MOST_FIELDS = 256  # each entry of a list is one


async def read_form(headers: Headers, body: AsyncGenerator[bytes, None]) -> FormData:
    """Close it after use, since a large file waits on the disk."""
    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise Refusal(400, "invalid_form", "The body must be multipart/form-data, as with curl -F file=@talk.mp3.")
    try:
        return await MultiPartParser(headers, body, max_files=1, max_fields=MOST_FIELDS).parse()
    except (MultiPartException, ValueError) as error:
        raise Refusal(400, "invalid_form", f"The form is not valid: {error!s:.200} Send one file.") from error


class AudioQuestion:
    def __init__(self, form: FormData, task: str) -> None:
        if not isinstance(upload := form.get("file"), UploadFile):
            raise Refusal(400, "invalid_value", "The request has no file. Upload the audio under that name.", "file")
        self._file, self.task, self._fields = upload.file, task, (fields := _read(form))
        self.format: str = fields.get("response_format", "json")
        self.stream: bool = fields.get("stream", False)
        self.words, self.logprobs = "word" in fields.get(GRANULARITIES, ()), "include" in fields
        self.languages: list[str] = fields.get("languages", [])  # those that may be spoken, once checked as codes
        self.layout = checked_layout(*map(fields.get, LAYOUT))
        self._subtitles = self.format in ("srt", "vtt")
        for wrong, name, message in (
            *((name in fields and not self._subtitles, name, f"{name} needs srt or vtt.") for name in LAYOUT),
            (self.words and self.format != "verbose_json", GRANULARITIES, "Word times need verbose_json."),
            (self.stream and self.format not in ("json", "text"), "stream", "stream needs json or text."),
            (self.logprobs and "json" not in self.format, "include", "logprobs need json or verbose_json."),
        ):
            if wrong:
                raise Refusal(400, "invalid_value", f"{message} Change the response_format.", name)
        if self.languages and "language" in fields:
            raise Refusal(400, "invalid_value", "Send language or languages, but not both.", "languages")

    async def transcript(
        self, service: Service, defaults: Mapping[str, Any], tell: Callable[[Segment], Awaitable[None]]
    ) -> Transcript:
        """A stream's segments go to `tell` as they are settled. Cancelling this frees its row within a step."""
        generator, threads = service.generator, service.threads
        try:
            plan = await service.prepare(self._plan, generator, defaults)
            try:
                if self.stream:
                    return await self._streamed(Segments(plan, self._file, generator), threads, tell)
                result = await asyncio.wrap_future(threads.submit(transcribe, plan, self._file))
            finally:
                plan.error = SeqdraftError("The request is over.")
        except InputError as error:
            raise Refusal(400, "invalid_audio", error.reason[0].upper() + error.reason[1:], "file") from error
        except OptionError as error:
            name = error.option and self._spell(Option(error.option))
            raise Refusal(
                400, "invalid_value", error.worded(self._spell), name if name in PARAMETERS else None
            ) from error
        assert isinstance(result, Transcript)
        return result

    def _plan(self, generator: Generator, defaults: Mapping[str, Any]) -> SpeechRequest:
        fields, options = self._fields, dict(defaults)
        # As at OpenAI, a temperature of 0 leaves the fallback on.
        options |= {name: fields[name] for name in ("language", "prompt", "temperature") if fields.get(name)}
        options |= {"word_timestamps": True} if self.words else {}
        options |= {"logprobs": True} if self.logprobs else {}
        if "vad_filter" in fields or "chunking_strategy" in fields:
            options["vad_filter"] = fields.get("vad_filter", True)
        if self.languages:  # of several, the model chooses
            options["language"] = self.languages[0] if len(self.languages) == 1 else None
        if "keywords" in fields:
            options["hotwords"] = ", ".join(fields["keywords"])
        if self._subtitles:
            options = with_word_times(options, session_of(generator).bundle.manifest)
        plan = speech_request_of(generator, options)
        self.languages = [plan.vocabulary.language(name) or name for name in self.languages]
        # Naming a task overrides the language that a checkpoint saved with its own, so it is named only if it differs.
        return plan if plan.whisper_task == self.task else speech_request_of(generator, options | {"task": self.task})

    async def _streamed(
        self, segments: Segments, threads: Executor, tell: Callable[[Segment], Awaitable[None]]
    ) -> Transcript:
        while segment := await asyncio.wrap_future(threads.submit(next, segments, None)):
            await tell(segment)
        assert segments.result is not None
        return segments.result

    def _spell(self, option: Option) -> str:
        own = {"task": "A translation"} | ({"language": "languages"} if self.languages else {})
        return (SPELLING | own).get(option.name, str(option))


def _read(form: FormData) -> dict[str, Any]:
    """The client writes a list as `name[]`, and an object as `name[field]`."""
    fields = {}
    for key in (key for key in form if key != "file" and form[key] != ""):
        name, _, part = key.removesuffix("]").partition("[")
        if name in BOOKKEEPING:
            continue
        if name in SPEAKERS or (name == "chunking_strategy" and part not in ("", "type")):
            raise Refusal(400, "unsupported_parameter", f"{key:.60} is not supported. Leave it out.", name)
        if name not in PARAMETERS:
            message = f"There is no parameter {name!r:.60}. Use: file, {', '.join(PARAMETERS)}."
            raise Refusal(400, "unknown_parameter", message, name[:60])
        try:
            value = form.getlist(key) if name in LISTS else form[key]
            fields[name] = msgspec.convert(value, PARAMETERS[name], strict=False)
        except msgspec.ValidationError as error:
            raise Refusal(400, "invalid_value", f"{name} is not valid: {error!s:.200}.", name) from error
    return fields
