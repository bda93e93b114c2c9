"""`seqdraft verify`: whether every drafter gives the output of transformers, and if not, why."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest

from seqdraft.cli.comparison import ComparisonFlags, ExactFlags
from seqdraft.cli.console import counted, progress
from seqdraft.cli.flags import Factories, InputFlags, ModelFlags
from seqdraft.cli.inputs import Arguments, Files
from seqdraft.cli.transcribe import SpeechFlags
from seqdraft.errors import SeqdraftError
from seqdraft.evaluation.judge import Difference, Judge, Mismatch
from seqdraft.evaluation.original import NO_CHECKPOINT, find_checkpoint
from seqdraft.evaluation.ranges import check_ranges
from seqdraft.evaluation.verify import Check, Verification
from seqdraft.generator import Generator, session_of

SAMPLES = (
    "The ferry leaves at seven.",
    "She have been working in the harbour since three years.",
    "If it rains tomorrow, we will move the concert into the old library.",
    "My neighbour don't know where he putted the keys of his car.",
    "Zoë paid €12.50 for two coffees, and didn't ask for a receipt!",
    "The council met on Tuesday to discuss the new bridge. Engineers said that the work would take two years, "
    "and that the old bridge would stay open until then. Several residents asked who would pay for it.",
)
SHOWN = 5  # differences of each kind that are shown in full


def command(
    factories: Factories,
    model: ModelFlags,
    source: InputFlags,
    comparison: ComparisonFlags,
    decoding: ExactFlags,
    speech: SpeechFlags,
    files: Files = None,
) -> None:
    """Check that every drafter gives transformers' output. Without -i, text is a few sample sentences."""
    given = Arguments(source, files, speech, decoding, comparison.limit, samples=SAMPLES)
    with model.open(factories) as generator:
        bundle = session_of(generator).bundle
        task, inputs = factories.task(bundle), given.read(bundle.manifest.architecture.task)
        workload, names = task.workload(bundle, inputs.texts, inputs.options), inputs.names
        with inputs.numbering():
            verification = Verification(workload, generator, comparison.drafter or ())
        checkpoint = find_checkpoint(bundle.manifest, comparison.checkpoint)
        oracle = checkpoint and task.oracle(workload, checkpoint, model.threads)
        print(f"{model.model}, {generator.precision} on {generator.device}, {counted(len(names), inputs.unit)}")
        if oracle is None:
            print(f"Checking only against the bundle's own greedy output: {NO_CHECKPOINT}.")
        with progress("Expected outputs", len(names)) as advance:
            mismatches = verification.prepare(oracle, lambda: advance(1))
        faults = _show_mismatches(mismatches, names)
        if generator.precision == "fp16":
            faults += _show_ranges(verification.judge)
        print()
        checks = []
        for check in verification.checks():
            print(_summary(check, len(names), max(map(len, verification.runs))), flush=True)
            checks.append(check)
        faults += _show_differences(checks, names, generator)
    if not checks:
        raise SeqdraftError("Nothing was checked. Name a drafter other than none.")
    if faults:
        raise SeqdraftError(
            f"verify found {counted(faults, 'fault')}. If the checkpoint has changed since the export, "
            "export it again. If not, docs/measuring.md says what each kind means."
        )
    print("\nNo faults.")


def _summary(check: Check, count: int, width: int) -> str:
    kinds = Counter(difference.kind for difference in check.differences.values())
    others = "".join(f", {kind}: {number}" for kind, number in sorted(kinds.items()))
    same = f"{count - len(check.differences)} of {count} same as {check.against}"
    return f"{check.name:{width}}  {check.tokens_per_step:5.2f} tokens/step  {same}{others}"


def _show_differences(checks: Sequence[Check], inputs: Sequence[str], generator: Generator) -> int:
    """Each distinct difference once, with the runs that had it. -> the number of faults"""
    runs: dict[tuple[int, str, Difference], list[str]] = {}
    for check in checks:
        for index, difference in check.differences.items():
            runs.setdefault((index, check.against, difference), []).append(check.name)

    def decoded(token: int | None) -> str:
        return "nothing more" if token is None else f"{generator.decode([token], special_tokens=True)!r} ({token})"

    for kind in ("rounding", "tie", "fault"):
        found = sorted((key for key in runs if key[2].kind == kind), key=lambda key: key[0])
        for index, against, difference in found[:SHOWN]:
            names = "; ".join(runs[index, against, difference])
            if difference.times:
                ours, theirs = (" to ".join(map(str, times)) or "none" for times in difference.times)
                print(
                    f"\n{inputs[index]}: {kind} in the segments of {names}\n  seqdraft has {ours}, {against} {theirs}"
                )
                continue
            where = inputs[index] + ("" if difference.window is None else f", window {difference.window + 1}")
            print(f"\n{where}, output token {len(difference.before) + 1}: {kind} in {names}")
            if difference.before:
                print(f"  after {generator.decode(difference.before[-12:], special_tokens=True)!r}")
            print(f"  seqdraft wrote {decoded(difference.found)}, {against} {decoded(difference.expected)}")
            if beam_gap := difference.beam_gap:
                print(f"  in transformers' search it lost by {beam_gap.behind:.3g} in log-probability")
                if beam_gap.closest < beam_gap.behind:
                    print(f"  the closest call between two beams until then was {beam_gap.closest:.3g}")
            if difference.margin is not None and math.isfinite(difference.margin):
                print(f"  the margin between the top two logits is {difference.margin:.3g}")
            if difference.behind is not None and not math.isfinite(difference.behind):
                print("  the generation settings do not allow that token here")
            elif difference.behind not in (None, difference.margin):
                print(f"  the logits of these two tokens are {difference.behind:.3g} apart")
        if len(found) > SHOWN:
            print(f"\n...and {len(found) - SHOWN:,} more of the kind '{kind}'.")
    return sum(difference.kind == "fault" for _, _, difference in runs)


def _show_mismatches(mismatches: Sequence[Mismatch], inputs: Sequence[str]) -> int:
    for mismatch in mismatches[:SHOWN]:
        start = next(i for i, (a, b) in enumerate(zip_longest(mismatch.found, mismatch.expected)) if a != b)
        end = start + (30 if isinstance(mismatch.found, str) else 8)
        print(f"\n{inputs[mismatch.index]}: fault in the tokenizer's {mismatch.what}, at place {start + 1}")
        print(f"  seqdraft has {mismatch.found[start:end]!r}, transformers {mismatch.expected[start:end]!r}")
    if len(mismatches) > SHOWN:
        print(f"\n...and {len(mismatches) - SHOWN:,} more faults in the tokenizer.")
    return len(mismatches)


def _show_ranges(judge: Judge) -> int:
    ranges = check_ranges(judge.workload.bundle, judge.sources, judge.expected)
    over = [found for found in ranges if not found.peak <= found.limit]
    for found in over[:SHOWN]:
        print(f"fp16 range: fault in {found.name}, which reaches {found.peak:,.0f}, over {found.limit:,.0f}")
    if over:
        print(f"{len(over):,} of {len(ranges):,} tensors would overflow on a GPU. Use --precision bf16 or fp32.")
    else:
        # A mask holds a large constant by design, which says nothing about the model's headroom.
        top = max((found for found in ranges if not found.masked), key=lambda found: found.peak)
        print(f"fp16 range: all {len(ranges):,} tensors fit. The largest is {top.name}, at {top.peak:,.0f}.")
    return len(over)
