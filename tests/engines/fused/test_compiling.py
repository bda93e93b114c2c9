"""NVRTC compiles every kernel for each generation of card, within that card's limits."""

import re
import subprocess
from importlib.metadata import files

import pytest

from seqdraft import SeqdraftError
from seqdraft.engines.fused.cuda import compiler
from seqdraft.engines.fused.cuda.launches import HEAD_DIMS, kernel_names
from seqdraft.engines.fused.cuda.tiling import DECODER_TILES, ENCODER_TILES, MOST_SHARED, GemmShape, Tiling

pytest.importorskip("cuda.bindings")

REGISTERS = 1 << 16  # of a multiprocessor, on all of these
SHARED = {(8, 0): 164 << 10, (8, 9): 100 << 10, (9, 0): 228 << 10, (12, 0): 100 << 10}
RESERVED = 1 << 10  # bytes of shared memory that the system takes for each block
USE = re.compile(
    r"entry function '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers([^\n]*)", re.S
)


@pytest.mark.parametrize(("capability", "precision"), [*((each, "fp16") for each in SHARED), ((9, 0), "bf16")], ids=str)
def test_every_kernel_fits_without_spilling(capability, precision):
    options = (*compiler.options(precision, capability), "--ptxas-options=--verbose")
    symbols, _, ptx, log = compiler.compile_kernels(kernel_names(HEAD_DIMS), options)
    threads = dict(re.findall(r"\.entry (\w+)\(.*?\.maxntid (\d+)", ptx, re.S))
    used = USE.findall(log)
    assert sorted(symbol.encode() for symbol, *_ in used) == sorted(symbols)
    for symbol, stack, spilt, registers, rest in used:
        assert (stack, spilt) == ("0", "0"), symbol
        assert int(threads[symbol]) * -(-int(registers) // 8) * 8 <= REGISTERS, symbol
        fixed = sum(map(int, re.findall(r"(\d+) bytes smem", rest)))  # launches add at most MOST_SHARED
        assert fixed == 0, symbol
    assert SHARED[capability] >= MOST_SHARED + RESERVED
    assert "warning" not in log
    assert "ld.global.nc" not in ptx  # such a load may move above the wait for the kernel before
    assert ptx.count("griddepcontrol.wait") == len(symbols) * (capability >= (9, 0))


def main_loop(kernel, folder):
    """The mnemonics of the first innermost loop that uses the tensor cores, on an H100."""
    (cubin := folder / "kernel.cubin").write_bytes(compiler.compiled([kernel], "fp16", (9, 0))[0].code)
    (nvdisasm,) = [file.locate() for file in files("nvidia-cuda-nvdisasm") if file.stem == "nvdisasm"]
    mnemonics, labels = [], {}
    for line in subprocess.check_output([nvdisasm, "--print-code", cubin], text=True).splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(mnemonics)
        elif instruction := re.match(r"\s+/\*\w+\*/\s+(?:@\S+\s+)?(\w+)[^`]*(?:`\((\S+)\))?", line):
            mnemonics.append(instruction[1])
            if instruction[2] in labels and "HMMA" in (loop := mnemonics[labels[instruction[2]] :]):
                return loop
    raise AssertionError(f"{kernel} has no such loop")


@pytest.mark.parametrize(
    ("kernel", "most"),
    [
        (ENCODER_TILES[0].kernel, 3),
        (DECODER_TILES[0].kernel, 3),
        ("encoder_attention<64>", 10),
        ("encoder_attention<128>", 10),
    ],
)
def test_instructions_for_each_tensor_core_product(kernel, most, shared_cubins, tmp_path):
    loop = main_loop(kernel, tmp_path)
    assert len(loop) <= most * loop.count("HMMA")


@pytest.mark.parametrize("encoder", [False, True])
@pytest.mark.parametrize(("tokens", "least"), [(64, 32), (128, 32), (256, 32), (512, 32), (1000, 32), (16384, 64)])
def test_arithmetic_for_each_byte_read_from_l2(tokens, least, encoder):
    for columns, inputs in [(3072, 1024), (1024, 1024), (4096, 1024), (1024, 4096)]:  # bart-large's layers
        tile = Tiling(132).plain(GemmShape(tokens, columns, inputs), encoder=encoder)
        assert tile.stages > 2
        assert tile.columns * tile.tokens / (tile.columns + tile.tokens) >= least


def test_a_kernel_is_compiled_once_and_again_if_its_file_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("SEQDRAFT_CACHE", str(tmp_path))
    first = compiler.compiled(["splice<>"], "fp16", (8, 0))
    (file,) = (tmp_path / "cubins").iterdir()
    written, content = file.stat().st_mtime_ns, file.read_bytes()
    assert compiler.compiled(["splice<>"], "fp16", (8, 0)) == first
    assert file.stat().st_mtime_ns == written
    file.write_bytes(content[:-9] + b"damaged..")
    assert compiler.compiled(["splice<>"], "fp16", (8, 0)) == first
    assert file.read_bytes() == content


def test_a_card_that_the_compiler_does_not_know():
    with pytest.raises(SeqdraftError, match="could not compile splice"):
        compiler.compiled(["splice<>"], "fp16", (99, 0))
