"""The speculator: which drafters to run at each step, and how many of their tokens to verify."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from seqdraft.runtime.draft import Draft
from seqdraft.runtime.drafters.base import BaseDrafter, DrafterSet
from seqdraft.runtime.model.drafts import Drafts
from seqdraft.runtime.model.runner import ModelRunner
from seqdraft.runtime.search.base import Search
from seqdraft.runtime.search.beams import BeamSearch
from seqdraft.runtime.speculation.beams import LevelSelector
from seqdraft.runtime.speculation.calibration import Calibration
from seqdraft.runtime.speculation.selector import Selector
from seqdraft.runtime.speculation.single import TokenSelector
from seqdraft.runtime.speculation.statistics import BatchStatistics, DrafterRecord, DrafterStatistics

log = logging.getLogger("seqdraft")

CONFIDENT = 0.8  # with a fixed block, a row whose first drafted token is less sure than this asks the second drafter
MIN_SPEEDUP = 1.1  # a costly drafter is not tried unless perfect drafts from it would speed the loop up this much
OUTLIER = 4  # a step's time is clipped to about this many times the usual, since a stall is not the drafter's fault

Selected = list[Sequence[Draft]]  # for each search of a group, the drafts to verify


@dataclass(eq=False)
class Speculation:
    """One call's drafting configuration, which all the call's searches share."""

    drafters: DrafterSet
    block_size: int | None  # None leaves the length of drafts to the speculator
    error: Exception | None = None  # raised by the user's own drafter on this call's rows


class DraftGroup(NamedTuple):
    """Searches of one kind, with the same drafters and block size. A drafter is asked about all of them at once."""

    searches: list[Search]
    slots: list[int]
    drafters: DrafterSet
    block_size: int | None
    selector: Selector
    statistics: DrafterStatistics


class DraftTrial(NamedTuple):
    """What was asked for a group at one step, kept until the step's result is known."""

    group: DraftGroup
    statistics: BatchStatistics
    record: DrafterRecord  # the record of the costliest drafter that was asked
    lengths: list[int]  # the outputs' lengths before the step
    drafts: list[tuple[Calibration, Sequence[Any]]]  # the drafts of each drafter that was not deferred
    baseline_rate: float  # the throughput to beat, in tokens per plain step, or 0 if no draft was verified
    seconds: float  # the time spent on drafting and on selecting the drafts


class Speculator:
    """Maximises the tokens made in a unit of time. The unit is a plain step: a forward pass with one token a row.

    With `b` beams, a pass that verifies `n` drafted positions after each beam takes

        time = 1 + slope * (b - 1) + slope * b * n

    where `LatencyModel` fits the slope. Let `rate` be the loop's recent throughput, in tokens per row per plain step.
    Then one more position is worth verifying if its calibrated probability of acceptance exceeds

        threshold = rate * slope * b

    and the net gain of a whole step, in tokens, is

        surplus = expected tokens - rate * (time of the pass + time of drafting)

    The first and cheapest drafter is asked first. At most one costlier drafter is asked as well: the one whose steps
    have had the highest surplus, if that is higher than the surplus expected from the first drafter's drafts.

    Each drafter has a balance of the time that it has saved or lost against the best alternative. While the balance is
    negative the drafter is paused, and a small share of the passing time pays the loss off. Any other costly drafter
    that is not paused is tried whenever the first drafter's drafts have no surplus. The first drafter can cut its
    own pause short, through `expects_a_match`.

    With a fixed block size nothing measured is used, so that every run verifies the same blocks.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._batch, self._clock = runner, runner.batch, runner.clock
        self._token_selector, self._beam_selector = (
            TokenSelector(runner, runner.latency),
            LevelSelector(runner, runner.beam_latency),
        )
        self._statistics = WeakKeyDictionary[DrafterSet, dict[Selector, DrafterStatistics]]()
        self._searches: Sequence[Search] = ()
        self._groups: list[DraftGroup] = []

    def propose(self, searches: Sequence[Search], max_tokens: int) -> Drafts:
        """Drafts for the search in each slot. The verifier adds a token, so a draft is shorter than `max_tokens`."""
        if searches != self._searches:
            self._searches, self._groups = searches, self._grouped(searches)
        drafts = Drafts(len(searches))
        if not self._groups or max_tokens <= 1:
            return drafts
        started, limit = self._clock(), min(max_tokens - 1, self._batch.max_block)
        for group in self._groups:
            try:
                selected = self._draft(group, limit, drafts)
            except Exception as error:
                if not group.drafters.custom:
                    raise
                selected = self._draft_each_call(group, limit, error)
            if len(selected) == len(searches):
                drafts.by_slot = selected
            else:
                for slot, own in zip(group.slots, selected, strict=False):
                    drafts.by_slot[slot] = own
        drafts.seconds = self._clock() - started
        return drafts

    def update(self, drafts: Drafts) -> None:
        """Learn from a step whose tokens the searches have accepted."""
        for trial in drafts.trials:
            self._learn(trial)

    def _grouped(self, searches: Sequence[Search]) -> list[DraftGroup]:
        groups: dict[tuple[DrafterSet, int | None, Selector], DraftGroup] = {}
        for slot, search in enumerate(searches):
            if (speculation := search.speculation) is None:
                continue
            drafters, selector = (
                speculation.drafters,
                self._beam_selector if isinstance(search, BeamSearch) else self._token_selector,
            )
            if (group := groups.get(key := (drafters, speculation.block_size, selector))) is None:
                by_selector = self._statistics.setdefault(drafters, {})
                if selector not in by_selector:
                    by_selector[selector] = DrafterStatistics(drafters.members)
                group = groups[key] = DraftGroup([], [], *key, by_selector[selector])
            group.searches.append(search)
            group.slots.append(slot)
        return list(groups.values())

    def _draft(self, group: DraftGroup, limit: int, drafts: Drafts) -> Selected:
        """An empty list means that no search of the group has a draft."""
        if group.block_size is not None:
            drafts.every_step = True
            return self._draft_fixed(group, min(group.block_size, limit), drafts)
        drafts.every_step |= group.drafters.custom
        if group.selector is self._beam_selector and not self._batch.takes_trees:
            # On this engine drafts change the rounding of beam scores, so adaptive drafts would make the output depend
            # on timing.
            return []
        return self._draft_adaptive(group, limit, drafts)

    def _draft_fixed(self, group: DraftGroup, size: int, drafts: Drafts) -> Selected:
        searches, members = group.searches, group.drafters.members
        found, deferred = self._ask(group, members[0], searches, size, size, drafts)
        if len(members) > 1 and not deferred:
            unsure = [at for at, draft in enumerate(found) if not draft.confidence or draft.confidence[0] < CONFIDENT]
            if unsure:
                second, _ = self._ask(group, members[1], [searches[at] for at in unsure], size, size, drafts)
                for at, draft in zip(unsure, second, strict=True):
                    found[at] = draft if draft.confidence else found[at]
        return group.selector.select_all(searches, found, size)

    def _draft_adaptive(self, group: DraftGroup, limit: int, drafts: Drafts) -> Selected:
        started, searches, selector, custom = self._clock(), group.searches, group.selector, group.drafters.custom
        beams, slope = selector.nodes_per_position(searches), selector.latency.slope(self._batch.size)
        undrafted_time = 1 + slope * (beams - 1)
        statistics = group.statistics.at(self._batch.size, undrafted_time)
        record, average = statistics.records[0], statistics.throughput
        paused = not custom and record.is_paused(statistics.elapsed) and not record.drafter.expects_a_match(searches)
        if paused and len(statistics.records) == 1:
            statistics.elapsed += undrafted_time
            return []

        undrafted_speedup = 1.0 if custom else self._runner.undrafted_speedup(searches)
        tokens_to_beat = max(undrafted_speedup, average.tokens / average.time * undrafted_time)
        rate = tokens_to_beat / undrafted_time
        threshold, baseline_rate = rate * slope * beams, undrafted_speedup / undrafted_time
        if paused and not self._second_drafter(statistics, rate, slope, beams, 1 - tokens_to_beat):
            statistics.elapsed += undrafted_time
            average.add(undrafted_speedup, undrafted_time)
            return []

        lengths, to_calibrate = [len(search.leading()) for search in searches], []
        found, deferred = self._ask(group, record.drafter, searches, limit, _useful_depth(record), drafts)
        if deferred:
            selected = selector.select_all(searches, found, limit)
        else:
            to_calibrate.append((record.calibration, selector.snapshot(searches, found)))
            scored = selector.score(found, record.calibration, threshold)
            if len(statistics.records) > 1:
                surplus = 1 + selector.surplus(scored, threshold) - tokens_to_beat
                if second := self._second_drafter(statistics, rate, slope, beams, surplus):
                    record, baseline_rate = second, max(rate, statistics.best_rate_without(second))
                    found, deferred = self._ask(group, record.drafter, searches, limit, _useful_depth(record), drafts)
                    if not deferred:
                        to_calibrate.append((record.calibration, selector.snapshot(searches, found)))
                        scored = list(
                            map(selector.better, selector.score(found, record.calibration, threshold), scored)
                        )
            if deferred:
                selected = selector.select_with_deferred(searches, scored, found, threshold, limit)
            elif undrafted_speedup == 1 or 1 + selector.surplus(scored, threshold) > undrafted_speedup:
                selected = selector.select(searches, scored, threshold)
            else:
                selected = []
        if not (deferred or any(selected)):
            baseline_rate = 0.0
        drafts.trials.append(
            DraftTrial(group, statistics, record, lengths, to_calibrate, baseline_rate, self._clock() - started)
        )
        return selected

    def _ask(
        self,
        group: DraftGroup,
        drafter: BaseDrafter,
        searches: Sequence[Search],
        limit: int,
        depth: int,
        drafts: Drafts,
    ) -> tuple[list[Any], bool]:
        """-> a draft for each search, and whether drafting was deferred to the verifier's launch"""
        # Deferred work runs last, so no other drafter may touch the caches after that work has been laid out.
        may_defer = drafter.can_defer and group is self._groups[-1] and self._runner.can_defer(searches)
        if may_defer and (answer := group.selector.defer(drafter, searches, limit, depth)):
            found, drafts.deferred = answer
            return found, True
        return group.selector.ask(drafter, searches, limit), False

    def _second_drafter(
        self, statistics: BatchStatistics, rate: float, slope: float, beams: int, surplus: float
    ) -> DrafterRecord | None:
        """The costly drafter to ask, if any, given the `surplus` that is expected from the first drafter alone."""
        best, best_surplus = None, surplus
        for record in statistics.records[1:]:
            past = record.throughput
            if past.steps and past.tokens - rate * past.time > best_surplus:
                best, best_surplus = record, past.tokens - rate * past.time
        for record in statistics.records[1:] if surplus <= 0 else ():
            if record is not best and not record.is_paused(statistics.elapsed):
                time_per_token = slope * beams + record.drafter.token_cost(slope, beams)
                if MIN_SPEEDUP * rate * time_per_token < 1:
                    return record
        return best

    def _learn(self, trial: DraftTrial) -> None:
        started, (group, statistics, record, lengths, to_calibrate, baseline_rate, seconds) = self._clock(), trial
        selector, latency = group.selector, group.selector.latency
        for calibration, snapshots in to_calibrate:
            selector.learn(group.searches, lengths, snapshots, calibration)
        if record.drafter not in group.statistics.loaded:  # a first draft's time includes loading the graphs
            group.statistics.loaded.add(record.drafter)
            return
        tokens = selector.tokens_added(group.searches, lengths)
        drafting = latency.in_steps(seconds + self._clock() - started)
        time = latency.latest_steps + drafting
        if record.throughput.steps >= 2:
            time = min(time, OUTLIER * (record.throughput.time + 1))
        statistics.elapsed += time
        statistics.throughput.add(tokens, time)
        saved = tokens / baseline_rate - time if baseline_rate else -drafting
        if baseline_rate and record is statistics.records[0] and not record.drafter.predicts_matches:
            # The caller named this drafter, which cannot end a pause early. A stall such as capturing a CUDA graph must
            # not pause the drafter, so only steps that verified none of its tokens count as a loss.
            saved = max(saved, 0.0)
        record.add(statistics.elapsed, tokens, time, saved)

    def _draft_each_call(self, group: DraftGroup, limit: int, error: Exception) -> Selected:
        """After a user's drafter has raised, ask it again for each call separately.

        Such a drafter cannot corrupt the caches, so only the calls that make it raise need to fail.
        """
        calls: dict[Speculation, list[Search]] = {}
        for search in group.searches:
            calls.setdefault(search.speculation, []).append(search)
        if len(calls) == 1:
            next(iter(calls)).error = error
            return []
        selected: dict[Search, Sequence[Draft]] = {}
        for call, searches in calls.items():
            try:  # the times of these partial drafts say nothing, so their trials are dropped
                selected |= zip(
                    searches, self._draft(group._replace(searches=searches), limit, Drafts(0)), strict=False
                )
            except Exception as own:
                call.error = own
        if not any(call.error for call in calls):
            log.warning("The drafter raised %r for several calls together, but for none alone. They go on.", error)
        return [selected.get(search, ()) for search in group.searches]


def _useful_depth(record: DrafterRecord) -> int:
    """The depth of a deferred draft. Each level takes time, so a draft goes only a little past what is usually kept."""
    return 2 * math.ceil(record.throughput.tokens / 2 + 0.25) if record.throughput.steps else 4
