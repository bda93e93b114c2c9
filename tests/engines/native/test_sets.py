"""Every instruction set gives a plain reference's sums and the same bits: under sanitizers, and for Arm under qemu."""

import os
import platform
import shutil
import struct
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from ml_dtypes import bfloat16

from seqdraft.engines.fused.cpu import build
from seqdraft.engines.fused.cpu.engine import NativeEngine
from seqdraft.engines.fused.cpu.library import instruction_sets, kernels
from seqdraft.engines.fused.cpu.packing import BF16, BLOCK, FP16, FP32, INTEGER, PADDING
from seqdraft.engines.fused.cpu.program import CALL_FIELDS, MOST_BUFFERS, CompiledPlan
from seqdraft.engines.fused.network import network_for

pytestmark = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86 Linux")

HERE = Path(__file__).parent
REPLAY = [f"-I{build.SOURCES}", str(HERE / "replay.c")]
ON_ARM = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")
MODELS = [("odd", "int8"), ("bart", "int8"), ("whisper", "int8"), ("odd", "fp32"), ("whisper", "fp32")]


class Case(NamedTuple):
    regions: list  # as replay.c reads them
    expected: dict  # its tensors afterwards, in order
    file: object = None  # that it reads rows from


def product_case(weights, x, rectified, bits=8, format=INTEGER):
    """One linear layer whose scales are all 1, so that its result is the integer sums."""
    (inputs, outputs), stored = weights.shape, weights.astype(np.int8)
    if bits == 4:
        halves = (weights + 8).astype(np.uint8).reshape(-1, 2, 4, outputs)
        stored = (halves[:, 0] | halves[:, 1] << 4).reshape(-1, outputs)
    padded = -(-outputs // PADDING) * PADDING
    panels, sums = np.zeros(len(stored) * padded, np.int8), np.zeros(padded, np.int32)
    if format != INTEGER:
        stored = weights.T.astype({FP32: np.float32, FP16: np.float16, BF16: bfloat16}[format], "C")
        panels = np.zeros(-(-inputs // BLOCK) * BLOCK * padded * bits // 8, np.int8)
        kernels().seqdraft_pack_floats(stored.ctypes.data, inputs, outputs, bits, False, panels.ctypes.data)
    else:
        kernels().seqdraft_pack(stored.ctypes.data, *stored.shape, bits, False, panels.ctypes.data, sums.ctypes.data)
    stream, result, packed, bias, *arrays = range(1 + MOST_BUFFERS, 7 + MOST_BUFFERS)
    code = struct.pack("29q", *[0] * MOST_BUFFERS, 2, inputs, *[0] * 18, 1)
    code += struct.pack("8q2d2q", 2, 0, stream, 0, 0, 0, inputs, 0, 0.0, 1.0, 0, 0)
    fields = (
        packed,
        bias,
        format,
        bits,
        *arrays,
        0,
        0,
        0,
        result,
        0,
        0,
        0,
        outputs,
        rectified,
        1,
        0,
        0,
        0,
        FP32,
        outputs,
    )
    code += struct.pack(f"{CALL_FIELDS - 12}q", *fields)
    expected = {"x": x.astype(np.float32), "result": (x @ weights).astype(np.float32)}
    regions = [code, struct.pack("10q", 1, len(x), len(x), 1, 1, *[0] * 5), expected["x"], 0 * expected["result"]]
    return Case([*regions, panels, np.zeros(padded, np.float32), np.ones(padded, np.float32), sums], expected)


def product_cases():
    """The largest weights that a bundle can hold meet the largest inputs, in every size of tile."""
    rng, inputs = np.random.default_rng(0), 1096
    for bits, extremes in ((8, [(127, 1), (-127, -1), (127, -127), (1, 0), (64, 64)]), (4, [(7, 7), (-8, -8)])):
        weights = rng.integers(*((-64, 65) if bits == 8 else (-8, 8)), (inputs, 77))
        weights[:, : len(extremes)] = np.tile(np.transpose(extremes), (inputs // 2, 1))
        for rows in range(1, 8):
            low, high = (0, 255) if rows % 2 else (-127, 127)
            x = rng.integers(low, high + 1, (rows, inputs))
            x[0], x[:, 0] = high, high
            yield product_case(weights, x, low == 0, bits)
    yield from grouped_cases(rng)
    yield product_case(np.full((1 << 16, 8), -64), np.full((4, 1 << 16), 255), True)  # the widest, in several bands
    for rows in (*range(1, 8), 101):  # small whole numbers add up exactly as floats too
        weights, x = rng.integers(-64, 65, (328, 77)), rng.integers(-127, 128, (rows, 328))
        yield from (product_case(weights, x, False, *kind) for kind in ((32, FP32), (16, FP16), (16, BF16)))


def grouped_cases(rng):
    """Enough nodes for AVX2 to sum in 16 bits, with groups on both sides of the bound and right at the bound."""
    for rows, rectified in ((16, False), (19, True), (50, False), (29, True)):
        weights = rng.integers(-64, 65, (1088, 77)) // np.repeat(rng.choice([1, 2, 8], 34), 32)[:, None]
        weights[:32, :2], weights[32:64, 20] = (32, -32), np.tile((127, -127), 16)
        x = rng.integers(0 if rectified else -127, 128, (rows, 1088)) // np.repeat(rng.choice([1, 2, 4], 34), 32)
        x[:, :32] = 0
        x[:4, :32], x[4:8, :32], x[8:12, :32] = 63, 64, 65  # 16 * 32 * 64 is the first sum that overflows
        x[:, -1] = 255 if rectified else 127
        weights[:32, 2:] = weights[:32, 2:].clip(-32, 32)
        yield product_case(weights, x, rectified)


def model_cases(calls):
    bundle = calls[0].bundle
    with closing(NativeEngine(bundle, 1, instruction_sets()[-1:])) as engine:
        for call in calls:
            network, graph = network_for(bundle, call.role), engine.graphs(bundle)[call.role]
            program, after = CompiledPlan(graph, network, integer_attention=engine.integer_attention), call.on(engine)
            names, sizes = call.graph.inputs + call.graph.outputs, program.binding(call.bound(engine).tensors)[:80]
            tensors = [call.arrays.get(name, b"") for name in names]
            expected = {name: after[name] for name in names if name in after}
            yield Case([program.code, sizes, *tensors, *program.arrays], expected, program.file)


@pytest.fixture(scope="module")
def cases(recorded):
    return [*product_cases(), *(case for model in MODELS for case in model_cases(recorded(*model)))]


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    compiler = ["cc", *build.FLAGS, "-Wno-psabi", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    flags = ["-mavx2", "-mfma", "-mf16c", "-include", str(HERE / "vnni.h")]
    units = {name: [*flags, *build.set_unit(name)] for name in build.SETS["x86_64"]}
    shared = [str(build.SOURCES / name) for name in build.SHARED if name != "processor.c"]
    program = tmp_path_factory.mktemp("sanitized") / "replay"
    build.link(compiler, units, program, [*shared, str(HERE / "every_set.c"), *REPLAY])
    return program


@pytest.fixture(scope="module")
def for_arm(tmp_path_factory):
    if not (shutil.which(ON_ARM[0]) and os.path.isdir(ON_ARM[2])):
        pytest.skip("Other processors need Debian's qemu-user and libc6-arm64-cross.")
    build.compile_kernels(program := tmp_path_factory.mktemp("arm") / "replay", "aarch64-linux-gnu", REPLAY)
    return program


def listed(*command):
    return subprocess.check_output(command, text=True).splitlines()


def check(cases, *command):
    given = []
    for case in cases:
        regions = [each if isinstance(each, bytes) else each.tobytes() for each in case.regions]
        given += [struct.pack("q", len(regions)), *(struct.pack("q", len(each)) + each for each in regions)]
    descriptors = {case.file.descriptor for case in cases if case.file}
    done = subprocess.run(command, input=b"".join(given), capture_output=True, check=False, pass_fds=descriptors)
    assert not done.returncode, done.stderr.decode()
    at = 0
    for name, expected in (item for case in cases for item in case.expected.items()):
        found = np.frombuffer(done.stdout, expected.dtype, expected.size, at).reshape(expected.shape)
        at += expected.nbytes
        # Only these go through the C library's logarithm.
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * (name == "ranked_logprobs"), err_msg=name)
    assert at == len(done.stdout)


@pytest.mark.parametrize("name", build.SETS["x86_64"])
def test_each_x86_set_under_the_sanitizers(name, sanitized, cases):
    check(cases, sanitized, str(listed(sanitized).index(name)), "2")


def test_arm(for_arm, cases):
    assert listed(*ON_ARM, "-cpu", "neoverse-n1", for_arm) == ["Arm dot products"]
    check(cases, *ON_ARM, "-cpu", "neoverse-n1", for_arm, "0", "2")


def test_older_processors_have_no_set(for_arm):
    ask = f"import ctypes; print(bool(ctypes.CDLL({str(build.library())!r}).seqdraft_set(0)))"
    assert listed("qemu-x86_64", "-cpu", "Nehalem", sys.executable, "-ISc", ask) == ["False"]
    assert listed(*ON_ARM, "-cpu", "cortex-a72", for_arm) == []


def test_the_sets_that_this_processor_has_agree_as_they_were_built(recorded):
    for calls in (recorded(*model) for model in MODELS):
        results = []
        for name in (name for name in instruction_sets() if "AMX" not in name):
            with closing(NativeEngine(calls[0].bundle, 1, [name])) as engine:
                results.append([array.tobytes() for call in calls for array in call.on(engine).values()])
        assert results == results[:1] * len(results) != []


def test_a_failed_build_gives_the_compilers_words(tmp_path):
    (source := tmp_path / "faulty.c").write_text("int main(void) { int unused; }")
    with pytest.raises(build.BuildError, match="unused variable"):
        build.link([*build.ZIG, *build.FLAGS], {"faulty": [str(source)]}, tmp_path / "faulty", [])
