"""OpenAI's transcription and translation requests as options of `transcribe`, and transcripts as its responses."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from concurrent.futures import Executor
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from starlette.datastructures import FormData, Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from seqdraft.errors import InputError, Option, OptionError, SeqdraftError
from seqdraft.generator import Generator, plan_of, session_of
from seqdraft.serving.protocol import Refusal
from seqdraft.speech.subtitles import VTT_HEADER, cue
from seqdraft.speech.transcript import Transcript
from seqdraft.speech.transcription import transcribe

GRANULARITIES = "timestamp_granularities"
PARAMETERS: dict[str, Any] = {
    "model": str,
    "language": str,
    "prompt": str,
    "response_format": Literal["json", "text", "srt", "vtt", "verbose_json"],
    "temperature": Annotated[float, Meta(ge=0, le=1)],
    GRANULARITIES: list[Literal["segment", "word"]],
    "stream": bool,
}
SPELLING = {"word_timestamps": GRANULARITIES, "task": "A translation"}


async def read_form(headers: Headers, body: AsyncGenerator[bytes, None]) -> FormData:
    """Close it after use, since a large file waits on the disk."""
    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise Refusal(400, "invalid_form", "The body must be multipart/form-data, as with curl -F file=@talk.mp3.")
    try:
        return await MultiPartParser(headers, body, max_files=1, max_fields=32).parse()
    except (MultiPartException, ValueError) as error:
        raise Refusal(400, "invalid_form", f"The form is not valid: {error!s:.200} Send one file.") from error


class AudioQuestion:
    def __init__(self, form: FormData, task: str) -> None:
        if not isinstance(upload := form.get("file"), UploadFile):
            raise Refusal(400, "invalid_value", "The request has no file. Upload the audio under that name.", "file")
        self._file, self._task, self._fields = upload.file, task, _read(form)
        self.model: str | None = self._fields.get("model")
        self._format = self._fields.get("response_format", "json")
        self._words = "word" in self._fields.get(GRANULARITIES, ())
        if self._fields.get("stream"):
            raise Refusal(400, "unsupported_parameter", "stream is not supported for audio. Leave it out.", "stream")
        if self._words and self._format != "verbose_json":
            raise Refusal(400, "invalid_value", "Word times need the response_format verbose_json.", GRANULARITIES)

    async def transcript(self, generator: Generator, defaults: Mapping[str, Any], threads: Executor) -> Transcript:
        """Cancelling this frees its row within a step."""
        # As at OpenAI, a temperature of 0 leaves the fallback on.
        given = {name: self._fields[name] for name in ("language", "prompt", "temperature") if self._fields.get(name)}
        options = {**defaults, **given, "task": self._task} | ({"word_timestamps": True} if self._words else {})
        try:
            plan = await asyncio.to_thread(plan_of, generator, options)
            try:
                result = await asyncio.wrap_future(threads.submit(transcribe, plan, self._file))
            finally:
                plan.error = SeqdraftError("The request is over.")
        except InputError as error:
            raise Refusal(400, "invalid_audio", error.reason[0].upper() + error.reason[1:], "file") from error
        except OptionError as error:
            name = GRANULARITIES if error.option == "word_timestamps" else error.option
            raise Refusal(400, "invalid_value", error.worded(_spell), name if name in PARAMETERS else None) from error
        assert isinstance(result, Transcript)
        return result

    def response(self, result: Transcript, generator: Generator) -> tuple[bytes, str]:
        """-> the body and its type"""
        if self._format == "text":
            return f"{result.text}\n".encode(), "text/plain"
        if self._format in ("srt", "vtt"):
            vtt, spoken = self._format == "vtt", [each for each in result.segments if each.text.strip()]
            cues = (cue(number, each, result.duration, vtt=vtt) for number, each in enumerate(spoken, 1))
            return (VTT_HEADER * vtt + "".join(cues)).encode(), "text/vtt" if vtt else "text/plain"
        answer: dict[str, Any] = {"text": result.text} | ({"lossy": True} if result.lossy else {})
        if self._format == "verbose_json":
            answer |= self._details(result, session_of(generator).bundle.manifest.text.languages)
        return msgspec.json.encode(answer), "application/json"

    def _details(self, result: Transcript, languages: Mapping[str, int]) -> dict[str, Any]:
        code = "en" if self._task == "translate" else result.language or ""
        # OpenAI gives the language's name, which is listed after its code.
        names = (name for name, token in languages.items() if token == languages.get(code) and name != code)
        details = {"task": self._task, "language": next(names, "english" if code == "en" else code)}
        marks = ("start", "end", "text", "temperature", "avg_logprob", "compression_ratio", "no_speech_prob")
        segments = [
            {"id": number, "seek": round(100 * each.start), "tokens": each.token_ids}
            | {name: getattr(each, name) for name in marks}
            for number, each in enumerate(result.segments)
        ]
        words = [
            {"word": word.text.strip(), "start": word.start, "end": word.end}
            for each in result.segments
            for word in each.words or ()
        ]
        return details | {"duration": result.duration, "segments": segments} | ({"words": words} if self._words else {})


def _spell(option: Option) -> str:
    return SPELLING.get(option.name, str(option))


def _read(form: FormData) -> dict[str, Any]:
    fields = {}
    for key in (key for key in form if key != "file" and form[key] != ""):
        if (name := key.removesuffix("[]")) not in PARAMETERS:
            message = f"There is no parameter {name!r:.60}. Use: file, {', '.join(PARAMETERS)}."
            raise Refusal(400, "unknown_parameter", message, name[:60])
        try:
            value = form.getlist(key) if name == GRANULARITIES else form[key]
            fields[name] = msgspec.convert(value, PARAMETERS[name], strict=False)
        except msgspec.ValidationError as error:
            raise Refusal(400, "invalid_value", f"{name} is not valid: {error!s:.200}.", name) from error
    return fields
