"""The probe as a program, since a kernel fault leaves the CUDA context of its process unusable.

It takes a bundle, a GPU's index, and how the first reference crashed, if it has. The last line that it prints is its
verdict, or after a crash, the device that was running.
"""

import sys
from functools import partial

import msgspec

from seqdraft.bundle.folder import Bundle
from seqdraft.engines.fused.cuda.probe import judge

verdict = judge(Bundle.open(sys.argv[1]), int(sys.argv[2]), announce=partial(print, flush=True), crashes=sys.argv[3:])
print(msgspec.json.encode(verdict).decode(), flush=True)
