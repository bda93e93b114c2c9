"""One call to generate: its options and inputs turned into searches, and those into results."""

import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from seqdraft.errors import InputError, OptionError
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.request.inputs import Item, Reader, one_each
from seqdraft.runtime.request.options import READING, as_tuple, resolve
from seqdraft.runtime.request.tokenizer import Text
from seqdraft.runtime.result import Result
from seqdraft.runtime.row import Needs, Row
from seqdraft.runtime.search import acceptance as accept
from seqdraft.runtime.search import sampling
from seqdraft.runtime.search.base import Accept, Hypothesis, Search, SingleSearch
from seqdraft.runtime.search.beams import BeamSearch
from seqdraft.runtime.search.rules import Ids, Rules


class Call:
    """Everything is checked here, before the loop does any work for the call."""

    def __init__(self, batch: Batch, text: Text, options: Mapping[str, Any]) -> None:
        manifest, self._text, self._options = batch.bundle.manifest, text, options
        given = {name: value for name, value in options.items() if name not in READING}
        for setting, language in text.target_settings(options.get("tgt_lang")).items():
            if given.get(setting) not in (None, language):
                raise OptionError(f"tgt_lang cannot be combined with {setting}, which it sets. Give one of them.")
            given[setting] = language
        self.settings = resolve(manifest, given)
        self._capacity, self._most_edits = manifest.capacity.output, batch.engine.limit("edits")
        reading = [options.get(name) for name in ("truncate", "src_lang", "tgt_lang")]
        self.reader = Reader(text, manifest, batch.max_source, options.get("prefix") or "", *reading)
        if (beams := self.settings.beams.num_beams) > batch.max_rows:
            raise OptionError(
                f"num_beams is {beams}, but there is room for {batch.max_rows} rows at a time. "
                "Ask for fewer, or raise max_cache_bytes or the engine's largest batch."
            )
        self._inputs: list[tuple[list[Search], bool]] = []
        self._repeats: Counter[Ids] = Counter()
        seed = self.settings.sampling.seed
        self._seed = secrets.randbits(64) if seed is None else seed

    def searches(self, items: Sequence[Item], *, drafting: bool, fixed_block: bool) -> list[Search]:
        settings = self.settings
        prefixes = one_each(self._options.get("target_prefix"), "target_prefix", len(items))
        guesses = one_each(self._options.get("guess"), "guess", len(items))
        lead, ends = as_tuple(settings.constraints.forced_bos_token_id), as_tuple(settings.constraints.eos_token_id)
        for index, (item, prefix, guess) in enumerate(zip(items, prefixes, guesses, strict=True)):
            source = self.reader.source(item, index)
            self._text.check_target(source.ids, self._options)
            guide: Ids = ()
            rules = Rules(settings, self._capacity, source.ids, self.forced_prefix(prefix, index))
            if self._most_edits and not settings.sampling.do_sample and rules.most_edits() > self._most_edits:
                raise OptionError(
                    f"The settings can ban or penalise {rules.most_edits()} tokens at one position, but this engine "
                    f"was built for {self._most_edits}. Ban fewer, or build it again with a larger --max-edits."
                )
            if drafting:
                copied = self.reader.copy_of(item, source, index) if guess is None else self.reader.target(guess, index)
                guide = (*_led(lead, copied), *ends[:1])
            row = Row(source.ids, guide, rules.opening(drafting), fixed_block, rules, self._needs())
            if settings.beams.num_beams > 1:
                searches: list[Search] = [BeamSearch(row, settings.beams)]
            else:
                rows = [replace(row) for _ in range(settings.report.num_return_sequences)]
                searches = [SingleSearch(row, self._accept(row), settings.report) for row in rows]
            self._inputs.append((searches, source.truncated))
        return [search for searches, _ in self._inputs for search in searches]

    def forced_prefix(self, prefix: Item | None, index: int) -> Ids:
        """A `target_prefix` as ids, after the model's forced first token."""
        if prefix is None or not (ids := self.reader.target(prefix, index)):
            return ()
        constraints = self.settings.constraints
        ids = _led(as_tuple(constraints.forced_bos_token_id), ids)
        if set(ids[:-1]) & set(as_tuple(constraints.eos_token_id)):
            raise InputError("its target has an end token before its end. Remove that token.", index)
        if len(ids) > self._capacity:
            raise InputError(
                f"its target has {len(ids):,} tokens, and this bundle holds outputs of at most {self._capacity:,}. "
                "Shorten it, or export with a larger --max-output.",
                index,
            )
        lengths = self.settings.lengths
        if self._options.get("max_length") and not lengths.max_new_tokens and len(ids) + 1 >= (lengths.max_length or 0):
            raise InputError(
                f"its target_prefix has {len(ids):,} tokens, which leaves no room within max_length. "
                "Raise that, or use max_new_tokens.",
                index,
            )
        return ids

    def results(self) -> list[Result]:
        count, results = self.settings.report.num_return_sequences, []
        for searches, truncated in self._inputs:
            found = [(search, hypothesis) for search in searches for hypothesis in search.hypotheses][:count]
            ranked = [self._result(search, hypothesis, truncated) for search, hypothesis in found]
            results.append(replace(ranked[0], hypotheses=tuple(ranked)) if count > 1 else ranked[0])
        return results

    def _result(self, search: Search, hypothesis: Hypothesis, truncated: bool) -> Result:
        return Result(
            text=self._text.decode(hypothesis.output),
            token_ids=list(hypothesis.output),
            steps=search.steps,
            finish_reason=search.rows[0].rules.finish_reason(hypothesis.output),
            truncated=truncated,
            lossy=self.settings.acceptance.lossy,
            logprobs=list(hypothesis.logprobs) if self.settings.report.logprobs else None,
            score=hypothesis.score,
            trace=tuple(search.trace),
        )

    def _needs(self) -> Needs:
        settings = self.settings
        if settings.sampling.do_sample:
            return "logits"
        if settings.beams.num_beams > 1:
            return "beam scores"
        return "scores" if settings.report.logprobs or settings.acceptance.accept_top > 1 else "ids"

    def _accept(self, row: Row) -> Accept:
        if self.settings.sampling.do_sample:
            key = sampling.noise_key(self._seed, row.source, self._repeats[row.source])
            self._repeats[row.source] += 1
            return partial(sampling.sampled, self.settings.sampling, key)
        return partial(accept.relaxed, self.settings.acceptance) if self.settings.acceptance.lossy else accept.exact


def _led(lead: Ids, ids: Ids) -> Ids:
    return ids if ids[: len(lead)] == lead else lead + ids
