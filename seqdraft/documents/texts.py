"""The plain texts of a call to `generate` or `agenerate` that has a glossary."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from seqdraft.documents.glossary_file import GlossarySource, glossary_of
from seqdraft.documents.notes import CUT_OFF, TRUNCATED, UNKNOWN_OUTPUT, UNKNOWN_SOURCE, Notes
from seqdraft.documents.rewriter import Generate, Rewriter
from seqdraft.errors import InputError, Option, OptionError
from seqdraft.runtime.result import Result
from seqdraft.runtime.session import Session


def generate_with_terms(
    session: Session, generate: Generate, texts: Sequence[Any], terms: GlossarySource, options: dict[str, Any]
) -> list[Result]:
    """Each result's `text` has the terms, and its tokens are the model's own, with the stand-ins."""
    if options.get("target_prefix") is not None:  # a text that loses a stand-in is decoded again in pieces
        raise OptionError(Option("target_prefix"), " cannot be combined with ", Option("glossary"), ". Leave one out.")
    for index in (index for index, text in enumerate(texts) if not isinstance(text, str)):
        raise InputError((Option("glossary"), " needs a string, in which to find its terms. Give the text."), index)
    rewriter = Rewriter(session, generate, None, options, glossary_of(terms))
    generate([], **rewriter.options)  # a wrong option fails even if no text has words for the model
    answers, notes = rewriter.lines(texts), Notes("input")
    for index, answer in enumerate(answers):
        notes.add(index, *answer)
    # As in any call, a result's own fields say that its source or its output was cut.
    notes.warn(TRUNCATED, CUT_OFF, *(() if options.get("warn_unknown", True) else (UNKNOWN_SOURCE, UNKNOWN_OUTPUT)))
    return [replace(answer.result, source=str(text)) for text, answer in zip(texts, answers, strict=True)]


async def agenerate_with_terms(
    session: Session,
    agenerate: Callable[..., Coroutine[Any, Any, list[Result]]],
    texts: Sequence[Any],
    terms: GlossarySource,
    options: dict[str, Any],
) -> list[Result]:
    """The terms are found on a thread, which hands each call of the model to the event loop, to be cancelled there."""
    loop, calls, over = asyncio.get_running_loop(), list[Future[list[Result]]](), False

    def generate(sources: list[str], **given: Any) -> list[Result]:
        calls.append(call := asyncio.run_coroutine_threadsafe(agenerate(sources, **given), loop))
        if over:
            call.cancel()
        return call.result()

    thread = ThreadPoolExecutor(1)  # not one of the event loop's, which `agenerate` needs while this one waits
    try:
        return await loop.run_in_executor(thread, generate_with_terms, session, generate, texts, terms, options)
    finally:
        over = True
        for call in calls:
            call.cancel()
        thread.shutdown(wait=False)
