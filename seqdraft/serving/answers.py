"""Results as OpenAI's responses, whole or in chunks."""

import time
import uuid
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from seqdraft.errors import Option
from seqdraft.rewriting import Rewrite
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.request.notices import lost_text
from seqdraft.runtime.request.stream import Piece
from seqdraft.runtime.request.text import TextRequest
from seqdraft.runtime.result import Result
from seqdraft.runtime.settings.groups import Notice
from seqdraft.runtime.text.edits import Edit, edits
from seqdraft.serving.logprobs import Logprobs
from seqdraft.serving.protocol import Question

Json = dict[str, Any]


class Answer:
    """What the responses to all requests for text have in common."""

    def __init__(self, model: str, question: Question, prompt_tokens: int, ignored: Sequence[Notice]) -> None:
        self._question, self.prompt_tokens, self._ignored = question, prompt_tokens, ignored
        kind = "text_completion" if not question.chat else "chat.completion" + ".chunk" * question.stream
        name = f"{'chat' * question.chat}cmpl-{uuid.uuid4().hex}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": model}
        self._opened = False  # a stream has had its first chunk

    def _listed(self, changes: Iterable[Edit]) -> Json:
        return {"edits": [edit._asdict() for edit in changes]} if self._question.edits else {}

    def _choice(self, index: int, text: str, logprobs: Json | None, result: Result | None = None) -> Json:
        choice: Json = {"index": index, "logprobs": logprobs, "finish_reason": result and result.finish_reason}
        if result and (result.unknown_source or result.unknown_output):
            choice |= {"unknown_source": result.unknown_source, "unknown_output": result.unknown_output}
        if not self._question.chat:
            return choice | {"text": text}
        if not self._question.stream:
            return choice | {"message": {"role": "assistant", "content": text}}
        role, self._opened = {} if self._opened else {"role": "assistant"}, True
        return choice | {"delta": role | {"content": text}}

    def _usage(self, results: Sequence[Result]) -> dict[str, int]:
        read, written = self.prompt_tokens, sum(len(each.token_ids) for each in outputs(results))
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def _remarks(self, results: Sequence[Result], notes: Iterable[str]) -> Json:
        """A client cannot see the server's log."""
        question = self._question
        ignored = [
            "".join(question.spell(part) if isinstance(part, Option) else part for part in notice)
            for notice in self._ignored
        ]
        remarks = {"lossy": results[0].lossy, "warnings": [*question.warnings, *ignored, *notes]}
        return {name: value for name, value in remarks.items() if value}


class TextAnswer(Answer):
    """Its text ends before a stop string, where the library's includes it."""

    def __init__(self, model: str, question: Question, request: TextRequest, logprobs: Logprobs | None) -> None:
        super().__init__(
            model, question, sum(len(each.source.ids) for each in request.inputs), request.settings.ignored
        )
        self._request, self._logprobs, self._stops = request, logprobs, request.settings.stopping.strings
        # Of a stream: what has been written, and how many of its characters have been sent.
        self._text, self._sent, self._offset = "", 0, 0
        self._output: Ids = ()

    def whole(self, results: Sequence[Result]) -> Json:
        choices: list[Json] = []
        for prompt, result in enumerate(results):
            for each in self._chosen(result):
                ids, values = tuple(each.token_ids), each.logprobs or ()
                report = self._logprobs.report(prompt, ids, values, 0) if self._logprobs else None
                choices.append(
                    self._choice(len(choices), self._echo(prompt) + self._cut(each.text), report, each)
                    | self._edits(each)
                )
        return (
            self._head
            | {"choices": choices, "usage": self._usage(results)}
            | self._remarks(results, lost_text(results, "prompt"))
        )

    def opening(self) -> Json | None:
        """The chunk that comes before any output."""
        return self._head | {"choices": [self._choice(0, self._echo(0), None)]} if self._question.echo else None

    def chunk(self, piece: Piece) -> Json | None:
        """None while all the new text may be the start of a stop string."""
        self._text += piece
        report, safe = None, self._cut(self._text, unfinished=True)
        if self._logprobs and piece.token_ids:
            self._output += tuple(piece.token_ids)
            report = self._logprobs.report(0, self._output, piece.logprobs or (), self._offset)
            self._offset += len(piece)
        text, self._sent = safe[self._sent :], max(self._sent, len(safe))
        return self._head | {"choices": [self._choice(0, text, report)]} if text or report else None

    def last_chunks(self, result: Result) -> list[Json]:
        choice = self._choice(0, self._cut(result.text)[self._sent :], None, result) | self._edits(result)
        usage = self._head | {"choices": [], "usage": self._usage([result])}
        return [
            self._head | {"choices": [choice]} | self._remarks([result], lost_text([result], "prompt")),
            *[usage] * self._question.usage,
        ]

    def _chosen(self, result: Result) -> Sequence[Result]:
        """Of more samples than were asked for, those with the highest log-probability per token. Beams come ranked."""
        found, count = result.hypotheses or (result,), self._question.choices
        if self._question.candidates == count:
            return found
        ranked = sorted(found, key=lambda each: -fmean(each.logprobs or [0])) if result.score is None else found
        return ranked[:count]

    def _edits(self, result: Result) -> Json:
        return self._listed(edits(result.source or "", self._cut(result.text)) if self._question.edits else ())

    def _echo(self, prompt: int) -> str:
        if not self._question.echo:
            return ""
        given = self._request.inputs[prompt]
        return self._request.text.decode_source(given.source.ids) if given.text is None else given.text

    def _cut(self, text: str, unfinished: bool = False) -> str:
        ends = [found for stop in self._stops if (found := text.find(stop)) >= 0]
        for stop in self._stops if unfinished else ():
            ends += [at for at in range(max(0, len(text) - len(stop)), len(text)) if stop.startswith(text[at:])]
        return text[: min(ends, default=None)]


class DocumentAnswer(Answer):
    def __init__(self, model: str, question: Question, rewrites: Sequence[Rewrite], ignored: Sequence[Notice]) -> None:
        super().__init__(model, question, sum(each.source_tokens for each in rewrites), ignored)
        self._rewrites, self.results = rewrites, [each.result for each in rewrites]

    def whole(self) -> Json:
        choices = [
            self._choice(index, each.result.text, None, each.result) | self._listed(each.edits)
            for index, each in enumerate(self._rewrites)
        ]
        notes = [f"Prompt {index}: {note}" for index, each in enumerate(self._rewrites) for note in each.warnings]
        return (
            self._head | {"choices": choices, "usage": self._usage(self.results)} | self._remarks(self.results, notes)
        )


def outputs(results: Sequence[Result]) -> list[Result]:
    """Every output, prompt by prompt."""
    return [each for result in results for each in result.hypotheses or (result,)]
