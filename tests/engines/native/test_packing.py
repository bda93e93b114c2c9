"""fp32 matrices that lose nothing in 16 bits are held so, and no bit of a result changes."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

from seqdraft import Generator, export_bundle
from seqdraft.engines.fused.cpu import packing
from seqdraft.engines.fused.cpu.library import kernels
from seqdraft.evaluation.gpu.scores import Recorder
from seqdraft.generator import session_of
from tests import tiny

TYPES = {packing.FP16: np.float16, packing.BF16: bfloat16}


def narrowed(values, format):
    values, result = np.array(values, np.float32), np.zeros(len(values), TYPES[format])
    return result if kernels().seqdraft_narrow(values.ctypes.data, len(values), format, result.ctypes.data) else None


@pytest.mark.parametrize("format", TYPES)
def test_every_finite_value_is_narrowed_to_itself(format):
    values = np.arange(1 << 16, dtype=np.uint16).view(TYPES[format])
    with np.errstate(invalid="ignore"):
        values = values[np.isfinite(values.astype(np.float32))]
    assert narrowed(values, format).tobytes() == values.tobytes()


@pytest.mark.parametrize("value", [65536, 1 + 2**-11, 2**-25, 3 * 2**-25, 2**-24 + 2**-40, 1e-44, np.inf, np.nan])
def test_a_value_that_fp16_would_change_is_refused(value):
    assert narrowed([1, value, 2], packing.FP16) is None


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_no_bit_of_the_scores_changes(dtype, tmp_path, monkeypatch):
    model, tokenizer = tiny.build("t5-gated", vocab_size=200)
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(weight.to(dtype))
        model.lm_head.weight[-1, -1] = 0.1  # which is found only after most of the head has been packed in 16 bits
    path, found = export_bundle(model, tmp_path, tokenizer=tokenizer), []
    monkeypatch.setattr(packing, "READ_BYTES", 1)
    for in_16_bits in (True, False):
        if not in_16_bits:
            monkeypatch.setattr(kernels(), "seqdraft_narrow", lambda *_: False)
        with Generator(path, "cpu", threads=1) as generator:
            recorder, session = Recorder(generator), session_of(generator)
            generator.generate(tiny.sentences(9), drafter="input", block_size=5, max_new_tokens=6)
            programs = [session.engine.program(session.batch.graphs[role]).program for role in ("body", "head")]
            bits = [{layer.bits for layer in program.packed.values()} for program in programs]
            assert bits == [{16 if in_16_bits else 32}, {32}]
            found.append({key: scores.tobytes() for key, scores in recorder.scores.items()})
        del generator, session, programs  # or the next generator would share their packed weights
    assert found[0] == found[1]
