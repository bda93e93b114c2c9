"""From a call's arguments to a job for the loop: its drafter, its block and its share of the batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from seqdraft.errors import Option, OptionError
from seqdraft.runtime.loop import BATCH_SIZE, BATCH_TOKENS, Job
from seqdraft.runtime.planning.planner import Planner
from seqdraft.runtime.request.inputs import Item
from seqdraft.runtime.request.request import Request
from seqdraft.runtime.rules.callbacks import Observer
from seqdraft.runtime.session import Session
from seqdraft.runtime.settings.groups import Settings
from seqdraft.runtime.settings.options import NO_DECODING, RUNNING, as_tuple, whole_number

LOSSY_BLOCK = 8  # a relaxed rule's output depends on the block, so that is never left to the clock
MOST_LOGITS = 1 << 25  # in one call, unless batch_size asks for more: long blocks then come in smaller batches


def schedule(
    session: Session,
    items: Sequence[Item],
    options: Mapping[str, Any],
    planner_for: Callable[[Any], Planner | None],
    observer: Observer | None = None,
) -> Request:
    """A checked request with its `job`, which has not been submitted. Any thread may call this."""
    session.scheduler.check_open()
    settings = {name: value for name, value in options.items() if name not in RUNNING}
    if settings.get("max_new_tokens") is None:
        settings.pop("max_new_tokens", None)  # not given, so the checkpoint's own stands
    request, most = Request(session.batch, session.text, settings, observer), session.batch.max_block
    planner, block_size = drafting(session, request.settings, options, planner_for)
    batch_size, batch_tokens = (whole_number(name, options.get(name)) for name in ("batch_size", "batch_tokens"))
    if batch_size is None and (block_size or options.get("target_prefix") is not None):
        each = ((block_size or most) + 1) * session.bundle.manifest.architecture.decoder.vocab_size
        if MOST_LOGITS // each < BATCH_SIZE:
            batch_size, batch_tokens = max(1, MOST_LOGITS // each), batch_tokens or BATCH_TOKENS
    searches = request.searches(items, drafting=planner is not None, fixed_block=block_size is not None)
    request.job = Job(searches, planner, block_size, batch_size, batch_tokens)
    return request


def drafting(
    session: Session, settings: Settings, options: Mapping[str, Any], planner_for: Callable[[Any], Planner | None]
) -> tuple[Planner | None, int | None]:
    """A call's planner, and its block if that is fixed."""
    most = session.batch.max_block
    if (block_size := whole_number("block_size", options.get("block_size"), 0)) and block_size > most:
        raise OptionError(
            Option("block_size"),
            f" is {block_size}, but this bundle takes blocks of at most {most} tokens. "
            "Ask for fewer, or export (and build) with a larger --max-block.",
            limit=most,
        )
    _check_drafter(settings, drafter := options.get("drafter", "auto"), options)
    planner = None if block_size == 0 else planner_for(drafter)
    if settings.acceptance.lossy and block_size is None:
        block_size = min(LOSSY_BLOCK, most)
    return planner, block_size


def scoring(session: Session, targets: Sequence[Item], options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that make `generate` read these whole outputs, and report their log-probabilities."""
    for name in options.keys() - {"truncate", "src_lang", "tgt_lang", "batch_size", "batch_tokens", "warn_unknown"}:
        raise OptionError("score does not take ", Option(name), ": the output is given, so nothing is decoded.")
    languages = {name: options.get(name) for name in ("src_lang", "tgt_lang")}
    request = Request(session.batch, session.text, NO_DECODING | languages)
    if not (ends := as_tuple(request.settings.constraints.eos_token_id)):
        raise OptionError("This model has no end token to score. Use generate with target_prefix and logprobs.")
    whole = [request.reader.target(target, index) for index, target in enumerate(targets)]
    whole = [ids if ids and ids[-1] in ends else ids + ends[:1] for ids in whole]
    return {"drafter": "none", "target_prefix": whole, "logprobs": True, **NO_DECODING, **options}


def _check_drafter(settings: Settings, drafter: Any, options: Mapping[str, Any]) -> None:
    name = drafter if isinstance(drafter, str) else "a drafter"
    if options.get("guess") is not None and name not in ("auto", "input"):
        raise OptionError(
            Option("guess"), " cannot be combined with ", Option("drafter", drafter), ". Use auto or input."
        )
    if name == "none" and settings.acceptance.lossy:
        none = Option("drafter", "none")
        raise OptionError("Relaxed acceptance cannot be combined with ", none, ": there is no draft to accept.")
