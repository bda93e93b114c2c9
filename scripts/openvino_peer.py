"""Time Whisper beside OpenVINO GenAI's WhisperPipeline, which runs in an environment of its own.

python scripts/openvino_peer.py PEER_PYTHON PEER_MODEL AUDIO [--precision int8]

PEER_PYTHON has openvino-genai installed, and PEER_MODEL is the folder that `optimum-cli export openvino` wrote.
Both systems transcribe the start of AUDIO as English, with one beam and no timestamps, and take turns.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from seqdraft import Generator
from seqdraft.speech.audio import open_recording
from seqdraft.speech.recording import RATE

# The peer transcribes the samples once for each line that it reads, and prints the text.
PEER = """
import json, sys, numpy, openvino_genai
model, samples, threads = sys.argv[1:]
pipeline = openvino_genai.WhisperPipeline(model, "CPU", INFERENCE_NUM_THREADS=int(threads))
samples = numpy.load(samples).tolist()
for _ in sys.stdin:
    result = pipeline.generate(samples, language="<|en|>", task="transcribe", return_timestamps=False)
    print(json.dumps(result.texts[0]), flush=True)
"""


def take_turns(systems: dict[str, Callable[[], str]], turns: int) -> dict[str, list[float]]:
    """-> each system's seconds, without a first turn that warms the system up and prints its text"""
    for name, transcribe in systems.items():
        print(f"{name}: {transcribe().strip()}")
    seconds: dict[str, list[float]] = {name: [] for name in systems}
    for turn in range(turns):
        for name in list(systems)[:: -1 if turn % 2 else 1]:
            started = time.perf_counter()
            systems[name]()
            seconds[name].append(time.perf_counter() - started)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer_python")
    parser.add_argument("peer_model")
    parser.add_argument("audio", type=Path)
    parser.add_argument("--model", default="openai/whisper-small", help="seqdraft's model or bundle")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--seconds", type=int, default=28, help="of the audio")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    with closing(open_recording(arguments.audio)) as recording:
        samples = recording.read(0, min(recording.samples, arguments.seconds * RATE))

    with (
        TemporaryDirectory() as folder,
        Generator(arguments.model, "cpu", precision=arguments.precision, threads=arguments.threads) as generator,
    ):
        np.save(stored := Path(folder, "samples.npy"), samples)
        command = [arguments.peer_python, "-c", PEER, arguments.peer_model, str(stored), str(arguments.threads)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

            def theirs() -> str:
                assert peer.stdin
                assert peer.stdout
                print(file=peer.stdin, flush=True)
                if not (answer := peer.stdout.readline()):
                    raise SystemExit("The peer stopped. Its own error is above.")
                return str(json.loads(answer))

            def ours() -> str:
                return generator.transcribe(samples, "en", timestamps=False, num_beams=1, temperature=0).text

            seconds = take_turns({"seqdraft": ours, "OpenVINO GenAI": theirs}, arguments.turns)
    for name, times in seconds.items():
        print(f"{name}: {statistics.median(times):.2f} s")
    print(f"Ratio: {statistics.median(peer / own for own, peer in zip(*seconds.values(), strict=True)):.2f}")


if __name__ == "__main__":
    main()
