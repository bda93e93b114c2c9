"""Run the workloads of docs/benchmarks.md beside CTranslate2 and faster-whisper, and print that page's tables.

python scripts/benchmark.py DATA RESULTS [--news-bundle BUNDLE] [--captions-bundle BUNDLE] [--only news]

DATA holds the files that docs/benchmarks.md lists. A run whose JSON is already in RESULTS is not repeated.
"""

import argparse
import json
import math
import subprocess
import sys
import wave
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import floor

from seqdraft.speech.audio import open_recording
from seqdraft.speech.recording import RATE

TRANSLATE = "translate English to German: "


class BenchmarkWorkload(NamedTuple):
    model: str
    prefix: str
    file: str
    lines: int
    lines_in_batches: int
    repeats_in_batches: int  # a batched pass is a single turn, so only repeats share the noise out


WORKLOADS = {
    "edit": BenchmarkWorkload(
        "google/flan-t5-base", "Rewrite this sentence in correct English: ", "edit/jfleg-dev.src.txt", 100, 100, 4
    ),
    "news": BenchmarkWorkload("google-t5/t5-small", TRANSLATE, "translate/news-dev.en.txt", 100, 100, 8),
    "trained news": BenchmarkWorkload("google-t5/t5-small", TRANSLATE, "translate/news-dev.en.txt", 100, 100, 8),
    "summary": BenchmarkWorkload("facebook/bart-large-cnn", "", "summarize/cnndm-dev.txt", 10, 32, 1),
    "captions": BenchmarkWorkload("google-t5/t5-small", TRANSLATE, "translate/captions-dev.en.txt", 100, 100, 8),
}
SPEECH = ("clips", "lecture", "batched")
SETTINGS = {"fp32, batch 1": ("fp32", 1), "int8, batch 1": ("int8", 1), "int8, batch 32": ("int8", 32)}
TRAINED = ("trained news", "captions")
BEAMS = 4  # in fp32, on half the lines, for the workloads that have no trained drafter
DRAFTERS = ("input", "twin", "blockwise", "nar", "ar", "auto")

Report = dict[str, Any]


def bench(name: str, precision: str, batch: int, beams: int, arguments: argparse.Namespace) -> Report:
    workload, share = WORKLOADS[name], arguments.share / min(beams, 2)
    result = arguments.results / f"{name}-{precision}-{batch}{'-beams' * (beams > 1)}.json"
    if not result.exists():
        trained = {"trained news": arguments.news_bundle, "captions": arguments.captions_bundle}.get(name)
        flags = {
            "--input": arguments.data / workload.file,
            "--limit": math.ceil(share * workload.lines) if batch == 1 else workload.lines_in_batches,
            "--prefix": workload.prefix,
            "--precision": precision,
            "--batch-size": batch,
            "--repeats": math.ceil(share * workload.repeats_in_batches) if batch > 1 else 1,
            "--num-beams": beams,
            "--max-new-tokens": 128,
            "--truncate": 512,
            "--threads": arguments.threads,
            "--device": "cpu",
            "--peers": "ctranslate2",
            "--json": result,
        }
        command = [
            sys.executable,
            "-m",
            "seqdraft",
            "bench",
            trained or workload.model,
            *(p for f in flags.items() for p in f),
        ]
        command += ["--drafter", "auto"] * (beams > 1 or (precision == "int8" and not trained))
        subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
    return json.loads(result.read_bytes())


def bench_speech(name: str, precision: str, arguments: argparse.Namespace) -> Report:
    result = arguments.results / f"{name}-{precision}-1.json"
    if not result.exists():
        if name == "clips":
            audio = arguments.data / "speech/librispeech"
            references = audio / "transcripts.tsv"
            flags = ["--no-timestamps", "--max-new-tokens", 128, "--limit", arguments.clips]
        else:
            (audio, references), flags = lecture(arguments.data / "speech/ljspeech", arguments.results), []
        if name == "batched":  # the lecture again, with the defaults of faster-whisper's BatchedInferencePipeline
            flags = ["--batched", "--no-timestamps", "--batch-size", 8, "--repeats", 1]
        flags += ["--references", references, "--language", "en", "--temperature", 0, "--precision", precision]
        flags += ["--num-beams", 1, "--threads", arguments.threads, "--device", "cpu", "--json", result]
        flags += [word for drafter in arguments.speech_drafter or () for word in ("--drafter", drafter)]
        command = [sys.executable, "-m", "seqdraft", "bench", arguments.whisper, audio, *flags]
        subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
    return json.loads(result.read_bytes())


def lecture(folder: Path, results: Path) -> tuple[Path, Path]:
    """Join a folder's clips, and their transcripts, in order."""
    lines = sorted(line.split("\t") for line in (folder / "transcripts.tsv").read_text("utf-8").splitlines())
    audio, text = results / "lecture.wav", results / "lecture.txt"
    with wave.open(str(audio), "wb") as joined:
        joined.setparams((1, 2, RATE, 0, "NONE", ""))
        for name, _ in lines:
            with closing(open_recording(folder / name)) as clip:
                joined.writeframes((clip.read(0, clip.samples).clip(-1, 1) * 32767).round().astype("int16").tobytes())
    text.write_text(" ".join(words for _, words in lines) + "\n", "utf-8")
    return audio, text


def print_speech(reports: dict[tuple[str, str], Report]) -> None:
    print("\n| Workload | Precision | System | Seconds | Ratio | Decoding | Ratio | Tokens per step | Peak MB | WER |")
    print(f"|---|---|---|{'--:|' * 7}")
    fields = ("seconds", "speed_over_ctranslate2", "decode_seconds", "decode_speed_over_ctranslate2", "tokens_per_step")
    for key, report in reports.items():
        for figures in (figures for figures in report["systems"] if not figures["error"]):
            cells = [*key, figures["name"], *(f"{figures[field]:.2f}" if figures[field] else "" for field in fields)]
            cells += [f"{figures['peak_memory_bytes'] / 1e6:,.0f}", f"{figures['quality']['WER']:.1f}"]
            print(f"| {' | '.join(cells)} |")


def system(report: Report, name: str) -> Report:
    return next(figures for figures in report["systems"] if figures["name"] == name)


def milliseconds(report: Report, name: str) -> float:
    return 1000 * system(report, name)["seconds"] / report["inputs"] / report["repeats"]


def print_tables(reports: dict[tuple[str, str], Report], arguments: argparse.Namespace) -> None:
    rates = floor.measure(arguments.threads)
    print(rates, end="\n\n")
    print("| Workload | Setting | `auto` | Our greedy | CTranslate2 | Ratio | Tokens per step | Floor |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for (name, setting), report in reports.items():
        workload, (precision, batch), auto = WORKLOADS[name], SETTINGS[setting], system(report, "auto")
        texts = (arguments.data / workload.file).read_text("utf-8").split("\n")[: report["inputs"]]
        tokens = auto["tokens"] / report["inputs"] / report["repeats"]
        least = floor.seconds(
            workload.model, [workload.prefix + text for text in texts], tokens, precision, batch, rates
        )
        times = [milliseconds(report, name) for name in ("auto", "greedy", "ctranslate2")]
        cells = [name, setting, *(f"{time:,.0f}" for time in times), f"{auto['speed_over_ctranslate2']:.2f}x"]
        cells += [f"{auto['tokens_per_step']:.1f}", f"{1000 * least:,.0f}"]
        print(f"| {' | '.join(cells)} |")
    measured = {figures["name"] for report in reports.values() for figures in report["systems"]}
    drafters = [drafter for drafter in DRAFTERS if drafter in measured]
    print(f"\n| Workload | Setting | `{'` | `'.join(drafters)}` |\n|---|---|{'--:|' * len(drafters)}")
    for (name, setting), report in reports.items():
        speeds = {figures["name"]: f"{figures['speed_over_greedy']:.2f}" for figures in report["systems"]}
        print(f"| {name} | {setting} | {' | '.join(speeds.get(drafter, '') for drafter in drafters)} |")


def print_beams(reports: dict[str, Report]) -> None:
    print("\n| Workload | `auto` | Undrafted | CTranslate2 | Ratio | Fewer calls |\n|---|--:|--:|--:|--:|--:|")
    names = (f"auto, beam {BEAMS}", f"beam {BEAMS}", "ctranslate2")
    for name, report in reports.items():
        auto, plain = (system(report, each) for each in names[:2])
        cells = [name, *(f"{milliseconds(report, each):,.0f}" for each in names)]
        cells += [
            f"{auto['speed_over_ctranslate2']:.2f}x",
            f"{auto['tokens_per_step'] / plain['tokens_per_step']:.1f}x",
        ]
        print(f"| {' | '.join(cells)} |")


def draw(reports: dict[tuple[str, str], Report], path: Path) -> None:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(name for name, _ in reports))
    figure = Figure(figsize=(8.5, 3.2), layout="constrained")
    axes = figure.subplots()
    for index, (setting, colour) in enumerate(zip(SETTINGS, ("#1f5fa8", "#5b9bd5", "#b4cfea"), strict=True)):
        ratios = [system(reports[name, setting], "auto")["speed_over_ctranslate2"] for name in names]
        bars = axes.bar(
            [place + 0.27 * (index - 1) for place in range(len(names))], ratios, 0.26, label=setting, color=colour
        )
        axes.bar_label(bars, fmt="%.1fx")
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="CTranslate2")
    axes.set_xticks(range(len(names)), [f"{name}\n{WORKLOADS[name].model.split('/')[1]}" for name in names])
    axes.set_ylabel("Speed over CTranslate2")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=2)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--news-bundle", help="t5-small's bundle with a drafter trained on news, for more rows")
    parser.add_argument("--captions-bundle", help="t5-small's bundle with a drafter trained on captions")
    parser.add_argument("--only", action="append", choices=[*WORKLOADS, *SPEECH])
    parser.add_argument("--share", type=float, default=1, help="of each text workload's lines, or repeats in batches")
    parser.add_argument("--clips", type=int, default=20, help="how many the clips workload has")
    parser.add_argument("--whisper", default="openai/whisper-small", help="the model or bundle for speech")
    parser.add_argument("--speech-drafter", action="append", help="a drafter or a smaller Whisper; by default all")
    parser.add_argument("--speech-precision", action="append", help="by default fp32 and int8")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    arguments.results.mkdir(parents=True, exist_ok=True)
    names, precisions = arguments.only or [*WORKLOADS, *SPEECH], arguments.speech_precision or ("fp32", "int8")
    texts = [name for name in names if name in WORKLOADS and (name != "trained news" or arguments.news_bundle)]
    reports = {(name, each): bench(name, *SETTINGS[each], 1, arguments) for name in texts for each in SETTINGS}
    beams = {name: bench(name, "fp32", 1, BEAMS, arguments) for name in texts if name not in TRAINED}
    speech = {
        (name, each): bench_speech(name, each, arguments) for name in names if name in SPEECH for each in precisions
    }
    if reports:
        print_tables(reports, arguments)
    if beams:
        print_beams(beams)
    if speech:
        print_speech(speech)
    if arguments.plot and reports:
        draw(reports, arguments.plot)


if __name__ == "__main__":
    main()
