"""Damaged bundles give a clear error or the right text, even where their checksums were made after the damage."""

import json
import random
import shutil
from pathlib import Path

import msgspec
import pytest

from seqdraft import Generator, SeqdraftError, export_bundle
from seqdraft.bundle.folder import checksum, describe_file, graphs_checksum
from seqdraft.bundle.manifest import GraphRecord
from tests import tiny

TEXTS = tiny.sentences(2)
SIZES = ("width", "layers", "heads", "head_dim", "vocab_size", "kv_heads", "max_positions", "encoder_width", "ffn")


def outputs(path, drafter):
    with Generator(path, "cpu", threads=1) as generator:
        calls = ({"drafter": drafter, "block_size": 3}, {"num_beams": 2, "drafter": "none"})
        return [tiny.ids(generator.generate(TEXTS, max_new_tokens=6, **options)) for options in calls]


def edit_json(file, edit):
    edit(fields := json.loads(file.read_text()))
    file.write_text(json.dumps(fields))


def sign(listing):
    """Make a manifest's or a drafter's checksums again."""

    def edit(fields):
        fields["files"] = {name: msgspec.to_builtins(describe_file(listing.parent / name)) for name in fields["files"]}
        fields["graphs_sha256"] = graphs_checksum(msgspec.convert(fields["graphs"], dict[str, GraphRecord]))
        if "architecture" in fields:
            fields["architecture_sha256"] = checksum(fields["architecture"])

    edit_json(listing, edit)


def other_size(size, rng):
    return rng.choice([0, -1, 1, 3, 8, 1 << 21, 1 << 40, *([size - 1, size + 1, size * 2, size // 2] if size else [])])


def damage_header(folder, listing, rng):
    file = rng.choice(sorted(folder.glob("*.safetensors")))
    contents = file.read_bytes()
    length = int.from_bytes(contents[:8], "little")
    header = json.loads(contents[8 : 8 + length])
    aliases = header["__metadata__"]
    name, other = rng.sample(sorted(header.keys() - {"__metadata__"}), 2)
    entry, alias = header[name], rng.choice([*sorted(aliases), "head.bias"])
    rng.choice(
        [
            lambda: header.pop(name),
            lambda: header.update({f"{name}s": header.pop(name)}),
            lambda: header.update({name: rng.choice([None, [], {}, "F32"])}),
            lambda: entry["shape"].reverse(),
            lambda: entry["shape"].append(1),
            lambda: entry.update(shape=[other_size(entry["shape"][0], rng), *entry["shape"][1:]]),
            lambda: entry.update(dtype=rng.choice(["F32", "F16", "BF16", "I8", "U8", "F64", 4])),
            lambda: entry.update(data_offsets=header[other]["data_offsets"]),
            lambda: entry.update(
                data_offsets=[offset + rng.choice([-4, 1, 1 << 40]) for offset in entry["data_offsets"]]
            ),
            lambda: aliases.pop(alias, None),
            lambda: aliases.update({alias: rng.choice([name, "nothing", None])}),
        ]
    )()
    file.write_bytes(contents[:8] + json.dumps(header).encode().ljust(length) + contents[8 + length :])


def damage_size(folder, listing, rng):
    def edit(fields):
        model = fields.get("architecture", fields)
        owners = (model, model.get("encoder", {}), model.get("decoder", {}))
        places = [(owner, name) for owner in owners for name in SIZES if name in owner]
        owner, name = rng.choice(places + [(fields["capacity"], name) for name in fields.get("capacity", ())])
        owner[name] = other_size(owner[name], rng)

    edit_json(listing if listing.name == "manifest.json" else folder / "config.json", edit)


def damage_listing(folder, listing, rng):
    def edit(fields):
        graph = fields["graphs"][name := rng.choice(sorted(fields["graphs"]))]
        at = rng.randrange(len(graph["types"]))
        old, new = rng.choice([("64", "32"), ("32", "16"), ("]", ",2]"), ("16]", "8]"), ("batch", "1"), ("[", "")])
        rng.choice(
            [
                lambda: fields["graphs"].pop(name),
                lambda: fields["files"].pop(rng.choice(sorted(fields["files"]))),
                lambda: fields.update(precision=rng.choice(["fp32", "fp16", "int8"])),
                lambda: fields.get("text", {}).update(after=[rng.choice([-1, -7, 64, 1 << 40])]),
                lambda: fields.get("generation", {}).update(decoder_start_token_id=rng.choice([-1, 64, "0", 1 << 70])),
                lambda: graph.update(role=rng.choice(["encoder", "verify", "head", "other"])),
                lambda: graph["inputs"].reverse(),
                lambda: graph["types"].pop(),
                lambda: graph["types"].__setitem__(at, graph["types"][at].replace(old, new)),
            ]
        )()

    edit_json(listing, edit)


def damage_bytes(folder, listing, rng):
    file = rng.choice(sorted(file for file in folder.iterdir() if file.is_file() and file != listing))
    contents = bytearray(file.read_bytes())
    contents[rng.randrange(len(contents))] ^= 1 << rng.randrange(8)
    rng.choice([file.unlink, lambda: file.write_bytes(contents), lambda: file.write_bytes(contents[:-1])])()


def try_damage(original, copy, seeds, drafter):
    """-> how many of the damaged copies were refused"""
    expected, refused = outputs(original, drafter), 0
    for seed in seeds:
        rng = random.Random(seed)
        shutil.rmtree(copy, ignore_errors=True), shutil.copytree(original, copy)
        listing = copy / ("drafters/ar/files.json" if drafter == "ar" else "manifest.json")
        damage = rng.choice([damage_header, damage_header, damage_size, damage_listing, damage_bytes])
        damage(listing.parent, listing, rng)
        if damage is not damage_bytes:
            sign(listing)
        try:
            assert outputs(copy, drafter) == expected, f"seed {seed}"
        except SeqdraftError:
            refused += 1
    return refused


@pytest.mark.parametrize(("name", "precision"), [("t5", "fp32"), ("bart", "fp32"), ("bart", "int8")])
def test_a_damaged_bundle(name, precision, bundle, tmp_path):
    drafter = "twin" if precision == "fp32" else "input"
    assert try_damage(bundle(name, precision), tmp_path / "copy", range(70), drafter) > 50


def test_a_damaged_drafter(tmp_path):
    original = export_bundle(Path(__file__).parents[1] / "fixtures/format-2/t5-ar", tmp_path / "original")
    assert try_damage(original, tmp_path / "copy", range(30), "ar") > 20
