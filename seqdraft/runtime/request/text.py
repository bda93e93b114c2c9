"""One call to `generate`: from its options and inputs to searches, and from the searches to results."""

import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from seqdraft.errors import InputError, Option, OptionError
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.batch import BATCH_SIZE
from seqdraft.runtime.processors.logits import LogitsProcessors
from seqdraft.runtime.request.inputs import Item, Reader, Tokenised, is_blank, one_each
from seqdraft.runtime.request.request import Request
from seqdraft.runtime.result import Result
from seqdraft.runtime.row import RowState
from seqdraft.runtime.scheduler import BATCH_TOKENS, Job
from seqdraft.runtime.search.base import Hypothesis, Search
from seqdraft.runtime.search.choice import open_search
from seqdraft.runtime.search.sampling import noise_key
from seqdraft.runtime.session import Session
from seqdraft.runtime.settings.groups import Settings
from seqdraft.runtime.settings.options import INPUT_OPTIONS, NO_DECODING, as_tuple, resolve
from seqdraft.runtime.text.unknown_letters import UnknownLetters

# The most logits in one forward pass, unless `batch_size` asks for more. Long blocks therefore run in smaller batches.
MOST_LOGITS = 1 << 25


class Input(NamedTuple):
    text: str | None  # None where token ids were given
    source: Tokenised
    searches: list[Search]  # none for a blank text
    lacking: Sequence[UnknownLetters] = ()  # the source's letters that the vocabulary lacks
    lacking_in_prefix: Sequence[UnknownLetters] = ()  # the same for `target_prefix`

    @property
    def restorable(self) -> list[UnknownLetters]:
        return [*self.lacking, *self.lacking_in_prefix]


class TextRequest(Request):
    task = "text"
    job: Job  # set by `add`

    def add(self, items: Sequence[Item]) -> Self:
        """Tokenise the call's inputs and make its `job`, which is not yet submitted."""
        size, tokens, block = self.batch_size, self.batch_tokens, self.block_size
        if size is None and (block or self.options.get("target_prefix") is not None):
            each = ((block or self.session.batch.max_block) + 1) * self.manifest.architecture.decoder.vocab_size
            if MOST_LOGITS // each < BATCH_SIZE:
                size, tokens = max(1, MOST_LOGITS // each), tokens or BATCH_TOKENS
        self.job = Job(self._searches(items), self.drafters, block, size, tokens)
        return self

    def _read(self, given: dict[str, Any]) -> Settings:
        self.text, self._capacity = self.session.text, self.manifest.capacity.output
        given = {name: value for name, value in given.items() if name not in INPUT_OPTIONS}
        for setting, language in self.text.target_settings(self.options.get("tgt_lang")).items():
            if given.get(setting) not in (None, language):
                problem = (" cannot be combined with ", Option(setting), ", which it sets. Give one of them.")
                raise OptionError(Option("tgt_lang"), *problem)
            given[setting] = language
        settings = resolve(self.manifest, given)
        reading = [self.options.get(name) for name in ("prefix", "truncate", "src_lang", "tgt_lang")]
        self.reader = Reader(self.text, self.manifest, self.session.batch.max_source, *reading)
        self.inputs: list[Input] = []
        self._repeats: Counter[Ids] = Counter()
        self._seed = secrets.randbits(64) if settings.sampling.seed is None else settings.sampling.seed
        return settings

    def _takes_guess(self, drafter: Any) -> bool:
        return drafter in ("auto", "input")

    def _searches(self, items: Sequence[Item]) -> list[Search]:
        drafting, fixed_block = self.drafters is not None, self.block_size is not None
        settings = self.settings
        prefixes = one_each(self.options.get("target_prefix"), "target_prefix", len(items))
        guesses = one_each(self.options.get("guess"), "guess", len(items))
        bos, ends = as_tuple(settings.constraints.forced_bos_token_id), as_tuple(settings.constraints.eos_token_id)
        for index, (item, prefix, guess) in enumerate(zip(items, prefixes, guesses, strict=True)):
            text, forced = str(item) if isinstance(item, str) else None, self.forced_prefix(prefix, index)
            if is_blank(item) and not (forced and forced[-1] in ends):  # unless the call scores a complete given output
                self.inputs.append(Input(text, Tokenised((), False), []))
                continue
            source = self.reader.source(item, index)
            self.text.check_target(source.ids, self.options)
            guide: Ids = ()
            if drafting:
                copied = self.reader.copy_of(item, source, index) if guess is None else self.reader.target(guess, index)
                guide = (*_starting_with(bos, copied), *ends[:1])
            searches: list[Search] = []
            for _ in range(1 if settings.beams.num_beams > 1 else settings.report.num_return_sequences):
                processors = LogitsProcessors(settings, self._capacity, source.ids, forced, self.shared, index)
                row = RowState(source.ids, guide, processors.initial_forced_tokens(drafting), fixed_block, processors)
                searches.append(open_search(row, settings, self._noise_key(source.ids)))
            lacking = self._lacking(text and self.reader.prefix + text, source.ids, target=False)
            self.inputs.append(Input(text, source, searches, lacking, self._lacking(prefix, forced, target=True)))
        return [search for each in self.inputs for search in each.searches]

    def forced_prefix(self, prefix: Item | None, index: int) -> Ids:
        """A `target_prefix` as ids, after the model's forced first token."""
        if prefix is None or not (ids := self.reader.target(prefix, index)):
            return ()
        constraints = self.settings.constraints
        ids = _starting_with(as_tuple(constraints.forced_bos_token_id), ids)
        if set(ids[:-1]) & set(as_tuple(constraints.eos_token_id)):
            raise InputError("its target has an end token before its end. Remove that token.", index)
        if len(ids) > self._capacity:
            raise InputError(
                f"its target has {len(ids):,} tokens, and this bundle holds outputs of at most {self._capacity:,}. "
                "Shorten it, or export with a larger --max-output.",
                index,
                limit=self._capacity,
            )
        lengths = self.settings.lengths
        if self.options.get("max_length") and not lengths.max_new_tokens and len(ids) + 1 >= (lengths.max_length or 0):
            problem = ("its ", Option("target_prefix"), f" has {len(ids):,} tokens, which leaves no room within ")
            fix = (". Raise that, or use ", Option("max_new_tokens"), ".")
            raise InputError((*problem, Option("max_length"), *fix), index)
        return ids

    def results(self) -> list[Result]:
        count, results = self.settings.report.num_return_sequences, []
        for each in self.inputs:
            found = [(search, hypothesis) for search in each.searches for hypothesis in search.hypotheses][:count]
            ranked = [self._result(each, *pair) for pair in found] or [self._blank(each) for _ in range(count)]
            results.append(replace(ranked[0], hypotheses=tuple(ranked)) if count > 1 else ranked[0])
        return results

    def _lacking(self, item: Item | None, ids: Ids, *, target: bool) -> list[UnknownLetters]:
        if not isinstance(item, str) or not (count := self.text.count_unknown(ids, target=target)):
            return []
        return self.text.lacking(item, len(ids), target=target)[:count]  # `truncate` may have cut off the later words

    def _result(self, given: Input, search: Search, hypothesis: Hypothesis) -> Result:
        text, used = self.text.restored(hypothesis.output, given.restorable)
        letters = {given.restorable[index].letters for index in used}
        return Result(
            text=text,
            token_ids=list(hypothesis.output),
            steps=search.steps,
            finish_reason=search.row.processors.finish_reason(hypothesis.output),
            truncated=given.source.truncated,
            lossy=self.settings.acceptance.lossy,
            logprobs=list(hypothesis.logprobs) if self.settings.report.logprobs else None,
            score=hypothesis.score,
            trace=tuple(search.trace),
            source=self.text.decode_source(given.source.ids) if given.text is None else given.text,
            unknown_source=self.text.count_unknown(given.source.ids, target=False),
            unknown_output=self.text.count_unknown(hypothesis.output, target=True),
            restored_source=sum(each.letters in letters for each in given.lacking),
            restored_output=len(used),
        )

    def _blank(self, given: Input) -> Result:
        """The result for a blank input, for which the model would invent a sentence."""
        return Result(
            text="",
            token_ids=[],
            steps=0,
            finish_reason="stop",
            lossy=self.settings.acceptance.lossy,
            logprobs=[] if self.settings.report.logprobs else None,
            score=0.0 if self.settings.beams.num_beams > 1 else None,
            source=given.text,
        )

    def _fail(self, error: Exception) -> None:
        self.job.error = self.job.error or error

    def _noise_key(self, source: Ids) -> int:
        if not self.settings.sampling.do_sample:
            return 0
        self._repeats[source] += 1
        return noise_key(self._seed, source, self._repeats[source] - 1)


def scoring(session: Session, targets: Sequence[Item], options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that make `generate` read these whole outputs, and report their log-probabilities."""
    for name in options.keys() - {"truncate", "src_lang", "tgt_lang", "batch_size", "batch_tokens", "warn_unknown"}:
        raise OptionError("score does not take ", Option(name), ": the output is given, so nothing is decoded.")
    request = TextRequest(session, NO_DECODING | {name: options.get(name) for name in ("src_lang", "tgt_lang")})
    if not (ends := as_tuple(request.settings.constraints.eos_token_id)):
        raise OptionError("This model has no end token to score. Use generate with target_prefix and logprobs.")
    whole = [request.reader.target(target, index) for index, target in enumerate(targets)]
    whole = [ids if ids and ids[-1] in ends else ids + ends[:1] for ids in whole]
    return {"drafter": "none", "target_prefix": whole, "logprobs": True, **NO_DECODING, **options}


def _starting_with(bos: Ids, ids: Ids) -> Ids:
    """`ids` with the forced first token in front, unless that token is already there."""
    return ids if ids[: len(bos)] == bos else bos + ids
