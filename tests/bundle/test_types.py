"""bfloat16 is there when a bundle needs it, and costs no other bundle its import."""

import subprocess
import sys

PROGRAM = """
import sys
from seqdraft import Generator
from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import Graphs

assert Generator(sys.argv[1], "cpu", threads=1).generate("ban den").token_ids
assert "ml_dtypes" not in sys.modules
half = Bundle.open(sys.argv[2])
signature = Graphs(half.path, half.manifest.graphs, ["portable"])["verify"].signature
assert "bfloat16" in {each.dtype.name for each in signature.values()}
"""


def test_only_bf16_imports_ml_dtypes(bundle):
    subprocess.run([sys.executable, "-c", PROGRAM, bundle("t5"), bundle("t5", "bf16")], check=True)
