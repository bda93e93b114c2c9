"""Transcripts as OpenAI's responses, whole or as events."""

from collections.abc import Sequence
from typing import Any

import msgspec

from seqdraft.cues import VTT_HEADER
from seqdraft.runtime.session import Session
from seqdraft.serving.audio import AudioQuestion
from seqdraft.serving.logprobs import Logprobs
from seqdraft.speech.audio import describe_loss
from seqdraft.speech.subtitles import CueWriter
from seqdraft.speech.transcript import Segment, Transcript
from seqdraft.speech.vocabulary import Vocabulary

Json = dict[str, Any]

WARNING_HEADER = "x-seqdraft-warning"
MARKS = ("start", "end", "text", "language", "temperature", "avg_logprob", "compression_ratio", "no_speech_prob")


class AudioAnswer:
    def __init__(self, question: AudioQuestion, session: Session) -> None:
        self._question, self._session = question, session
        self._opened = False  # a stream has had some text

    def whole(self, result: Transcript) -> tuple[bytes, str]:
        """-> the body and its type"""
        kind = self._question.format
        if kind == "text":
            return f"{result.text}\n".encode(), "text/plain"
        if kind in ("srt", "vtt"):
            writer = CueWriter(self._question.layout, vtt=(vtt := kind == "vtt"))
            cues = (cue for each in result.segments for cue in writer.cues(each, result.duration))
            return (VTT_HEADER * vtt + "".join(cues)).encode(), "text/vtt" if vtt else "text/plain"
        details = self._details(result) if kind == "verbose_json" else {}
        return msgspec.json.encode(self._summary(result) | details), "application/json"

    def headers(self, result: Transcript) -> dict[str, str]:
        """Text and subtitles have no place of their own for a warning."""
        return {WARNING_HEADER: " ".join(warnings)} if (warnings := self._warnings(result)) else {}

    def delta(self, segment: Segment) -> Json:
        text = segment.text if self._opened else segment.text.lstrip()
        self._opened = self._opened or bool(text)
        return {"type": "transcript.text.delta", "delta": text} | self._logprobs([segment])

    def done(self, result: Transcript) -> Json:
        return {"type": "transcript.text.done"} | self._summary(result)

    def _summary(self, result: Transcript) -> Json:
        remarks = {
            "lossy": result.lossy,
            "lost": [each._asdict() for each in result.lost],
            "warnings": self._warnings(result),
        }
        remarks = {name: value for name, value in remarks.items() if value}
        return {"text": result.text} | self._logprobs(result.segments) | remarks

    def _warnings(self, result: Transcript) -> list[str]:
        warnings = [describe_loss("The file", result.lost)] if result.lost else []
        named, heard = self._question.languages, {each.language for each in result.segments if each.language}
        if named and (others := sorted(heard.difference(named))):
            warnings.append(f"The model heard {', '.join(others)}, which languages does not list.")
        return warnings

    def _logprobs(self, segments: Sequence[Segment]) -> Json:
        """Of the tokens that have text, which leaves out the times."""
        if not self._question.logprobs:
            return {}
        end = Vocabulary(self._session.bundle.manifest, self._session.text).end
        pairs = [pair for each in segments for pair in zip(each.token_ids, each.logprobs or (), strict=True)]
        spoken = [(token, value) for token, value in pairs if token < end]
        ids, values = tuple(token for token, _ in spoken), [value for _, value in spoken]
        entries = Logprobs(self._session.text, 0, chat=True).report(0, ids, values, 0)["content"]
        return {"logprobs": [{name: entry[name] for name in ("token", "logprob", "bytes")} for entry in entries]}

    def _details(self, result: Transcript) -> Json:
        languages, task = self._session.bundle.manifest.text.languages, self._question.task
        code = "en" if task == "translate" else result.language or ""
        # OpenAI gives the language's name, which is listed after its code.
        names = (name for name, token in languages.items() if token == languages.get(code) and name != code)
        details = {"task": task, "language": next(names, "english" if code == "en" else code)}
        segments = [
            {"id": number, "seek": round(100 * each.start), "tokens": each.token_ids}
            | {name: getattr(each, name) for name in MARKS}
            for number, each in enumerate(result.segments)
        ]
        words = [
            {"word": word.text.strip(), "start": word.start, "end": word.end}
            for each in result.segments
            for word in each.words or ()
        ]
        return (
            details
            | {"duration": result.duration, "segments": segments}
            | ({"words": words} if self._question.words else {})
        )
