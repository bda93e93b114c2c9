"""Memory is bounded, flat over many requests, and given back on closing."""

import json
import subprocess
import sys

import pytest

from seqdraft import export_bundle
from tests import tiny

# In a process of its own, where nothing else has been loaded.
PROGRAM = """
import json, random, sys, psutil, seqdraft
used = lambda: psutil.Process().memory_info().rss / 1e6
sentence = lambda: " ".join(random.choices(["ban", "ten", "house", "is"], k=random.randint(1, 30)))
random.seed(0)
model, cycles, requests, tokens = sys.argv[1], *map(int, sys.argv[2:])
running, closed = [], []
for _ in range(cycles):
    with seqdraft.Generator(model, "cpu", threads=1) as generator:
        for _ in range(requests):
            generator.generate(sentence(), max_new_tokens=tokens)
            running.append(used())
    closed.append(used())
print(json.dumps([running, closed]))
"""


def measure(model, cycles, requests, tokens):
    command = [sys.executable, "-c", PROGRAM, *map(str, (model, cycles, requests, tokens))]
    return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def test_memory_is_flat_over_2000_requests(bundle):
    running, _ = measure(bundle("t5"), 1, 2000, 6)
    assert running[-1] - running[500] < 3


def test_memory_is_flat_over_20_openings(tmp_path):
    wide = tiny.save(tmp_path / "wide", "t5", d_model=256, d_ff=2048)  # 17 MB, so that one leaked copy shows
    _, closed = measure(export_bundle(wide, tmp_path / "bundle"), 20, 2, 6)
    assert closed[-1] - closed[2] < 15


@pytest.mark.real
def test_a_real_model_stays_within_its_bound_and_closing_frees_it(tmp_path):
    bundle = export_bundle("google-t5/t5-small", tmp_path / "bundle")
    weights = (bundle / "weights.safetensors").stat().st_size / 1e6
    running, closed = measure(bundle, 1, 4, 24)
    assert max(running) < 1.5 * weights + 300
    # Most of this model's matrices lose nothing in 16 bits and are held so, and its embedding stays in the file.
    assert closed[0] < max(running) - 0.6 * weights
