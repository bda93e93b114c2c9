"""Tiny fairseq checkpoints, made from random transformers models that then serve as their oracles."""

from argparse import Namespace
from functools import cache

import torch
import transformers

from tests import tiny

SOURCE = tiny.WORDS
TARGET = [word.upper() for word in tiny.WORDS[:50]]
SIZES = {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 3,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 1,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 40,
    "max_position_embeddings": 64,
}
ARGUMENTS = {name: value for name, value in SIZES.items() if name.endswith(("layers", "heads"))} | {
    "task": "translation",
    "source_lang": "en",
    "target_lang": "de",
    "max_source_positions": 64,
    "max_target_positions": 64,
}
JOINT = {"share_all_embeddings": True, "activation_fn": "gelu", "encoder_learned_pos": True}

# kind -> fairseq's arguments
KINDS = {
    "transformer": ARGUMENTS | {"arch": "transformer"},
    "bart": ARGUMENTS | JOINT | {"arch": "bart_base", "bpe": "subword_nmt"},
    "pre-norm": ARGUMENTS
    | JOINT
    | {"arch": "transformer", "encoder_normalize_before": True, "decoder_normalize_before": True},
}


@cache
def build(kind):
    if kind == "transformer":
        sizes = {"src_vocab_size": 4 + len(SOURCE), "tgt_vocab_size": 4 + len(TARGET)}
        model = transformers.FSMTForConditionalGeneration(transformers.FSMTConfig(**sizes, **SIZES))
    else:
        family = {"bart": "bart", "pre-norm": "mbart"}[kind]
        config = transformers.AutoConfig.for_model(
            family, vocab_size=4 + len(SOURCE), scale_embedding=kind != "bart", **SIZES
        )
        model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    fixed = {name: weight.clone() for name, weight in model.state_dict().items() if "embed_positions" in name}
    tiny.randomise(model, seed=4)
    if kind == "transformer":
        model.load_state_dict(fixed, strict=False)
        for side in (model.model.encoder, model.model.decoder):
            side.embed_tokens.weight.data /= 32**0.5  # so that scaling does not drown the positions
    return model


def weights(kind):
    state = {name.removeprefix("model."): weight for name, weight in build(kind).state_dict().items()}
    state = {name: weight for name, weight in state.items() if name.startswith(("encoder.", "decoder."))}
    for side in ("encoder", "decoder"):
        state[f"{side}.version"] = torch.tensor([3.0])
        if kind == "transformer":
            state.pop(f"{side}.embed_positions.weight", None)
            state[f"{side}.embed_positions._float_tensor"] = torch.zeros(1)
    return state


def write_texts(folder, target=TARGET):
    """Dictionaries, and codes that make each source word one piece."""
    for language, words in (("en", SOURCE), ("de", target)):
        (folder / f"dict.{language}.txt").write_text("".join(f"{word} 1\n" for word in words))
    merges = [f"{word[0]} {word[1]}" for word in SOURCE[::2]] + [f"{word[:2]} {word[2]}</w>" for word in SOURCE]
    (folder / "bpecodes").write_text("\n".join(["#version: 0.2", *merges, ""]))


def save(folder, kind="transformer", state=None, **arguments):
    write_texts(folder, TARGET if kind == "transformer" else SOURCE)
    content = {"args": Namespace(**KINDS[kind] | arguments), "model": state or weights(kind), "extra_state": {}}
    torch.save(content, folder / "model.pt")
    return folder / "model.pt"


def source_ids(text, kind="transformer"):
    return [0] * (kind == "bart") + [4 + SOURCE.index(word) for word in text.split()] + [2]


@cache
@torch.no_grad()
def oracle(kind, text, limit):
    """Greedy decoding by fairseq's rules: no padding, no empty output, and an end token at the limit."""
    source, output = torch.tensor([source_ids(text, kind)]), []
    while output[-1:] != [2]:
        # FSMT masks the future only when it is not caching.
        scores = build(kind)(source, decoder_input_ids=torch.tensor([[2, *output]]), use_cache=False).logits[0, -1]
        scores[[1] if output else [1, 2]] = -torch.inf
        output.append(2 if len(output) == limit - 1 else int(scores.argmax()))
    return output
