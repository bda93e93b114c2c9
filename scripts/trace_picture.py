"""Draw the README's picture: the trace of a real call. FORCE_COLOR=1 python scripts/trace_picture.py docs/trace.svg"""

import sys
from pathlib import Path

from seqdraft import Generator
from seqdraft.cli.console import console
from seqdraft.cli.results import show_trace

SENTENCES = Path(__file__).parent.parent / "examples" / "sentences.txt"
PREFIX = "Rewrite this sentence in correct English: "
# rich's own template fetches a web font, and draws a window around the text.
TEMPLATE = """<svg viewBox="-12 -20 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>text {{ font: {char_height}px monospace; white-space: pre }} {styles}</style>
<defs>{lines}</defs><rect x="-12" y="-20" width="100%" height="100%" fill="#292929"/>{backgrounds}{matrix}
</svg>
"""

console.record, console.width = True, 96
with Generator("google/flan-t5-base") as generator:
    for sentence in SENTENCES.read_text("utf-8").splitlines()[1:3]:
        console.print(sentence, style="dim")
        show_trace(generator, "Corrected", generator.generate(sentence, PREFIX, "input", 24, trace=True))
console.save_svg(sys.argv[1], code_format=TEMPLATE)
