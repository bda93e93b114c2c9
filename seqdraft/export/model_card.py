"""A bundle's README.md, which the Hugging Face Hub shows as its model card."""

import json
import textwrap
from pathlib import Path

from seqdraft.bundle.cache import digest
from seqdraft.bundle.manifest import Manifest

CARD = "README.md"
SIGNATURE = "\n<!-- Written by seqdraft, which leaves it alone once it is edited: "


def write_card(folder: Path, destination: Path, manifest: Manifest) -> None:
    """Write the card into `folder`, unless the bundle that it will replace at `destination` has a user's own."""
    old = destination / CARD
    if old.is_symlink() or (old.exists() and not (old.is_file() and _untouched(old))):
        return
    (folder / CARD).write_text(_signed(_card(manifest)), "utf-8")


def _untouched(card: Path) -> bool:
    text = card.read_text("utf-8", errors="replace")
    return text == _signed(text.rpartition(SIGNATURE)[0])


def _signed(text: str) -> str:
    return f"{text}{SIGNATURE}{digest(text)} -->\n"


def _card(manifest: Manifest) -> str:
    origin, most = manifest.origin, manifest.capacity
    metadata = {"library_name": "seqdraft", "tags": ["seqdraft", "onnx"], "license": origin.licence}
    if origin.revision:
        metadata["base_model"] = origin.model
    facts = {
        # A card gets published, so it gives a folder's name and not its path.
        "Source": f"{origin.model} at {origin.revision}" if origin.revision else Path(origin.model).name,
        "Licence": origin.licence or "not stated by the source; find it out before you share this",
        "Precision": manifest.precision,
        "Family": manifest.architecture.family,
        "Capacity": f"sources of {most.source} tokens, outputs of {most.output}",
        "Prefix": json.dumps(manifest.prefix, ensure_ascii=False) if manifest.prefix else "none",
    }
    # JSON values are YAML too, and an indented block is never read as Markdown.
    front = "".join(f"{key}: {json.dumps(value)}\n" for key, value in metadata.items() if value)
    table = textwrap.indent("".join(f"{name:<10} {value}\n" for name, value in facts.items()), "    ")
    return (
        f"---\n{front}---\n\n# A seqdraft bundle\n\n{table}\n"
        "Give this folder's path or its Hub id as BUNDLE:\n\n    seqdraft generate BUNDLE -i lines.txt\n"
    )
