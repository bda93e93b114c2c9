"""SpecDec's `block` drafter in plain torch, one sentence at a time, on a state dict with fairseq's names."""

from argparse import Namespace

import torch
from torch.nn import functional

from tests.export.readers.fairseq import saving

WIDTH, HEADS, MASKS, UNK = 64, 2, 6, 3
LAYERS = {"encoder": 1, "decoder": 2}
ARGUMENTS = {
    "arch": "block",
    "activation_fn": "gelu",
    "no_scale_embedding": False,
    **{f"{side}_layers": count for side, count in LAYERS.items()},
    **{f"{side}_attention_heads": HEADS for side in LAYERS},
    **{f"{side}_learned_pos": True for side in LAYERS},
}


def weights(copies=True, target=saving.TARGET):
    shapes = {"decoder.output_projection.weight": (4 + len(target), WIDTH)}
    if copies:
        shapes["decoder.copy_attn.weight"] = (WIDTH, WIDTH)
    for side, words in (("encoder", saving.SOURCE), ("decoder", target)):
        shapes[f"{side}.embed_tokens.weight"] = (4 + len(words), WIDTH)
        shapes[f"{side}.embed_positions.weight"] = (2 + 40, WIDTH)
        modules = {"fc1": (24, WIDTH), "fc2": (WIDTH, 24), "final_layer_norm": (WIDTH,)}
        for attention in ["self_attn", *["encoder_attn"] * (side == "decoder")]:
            modules |= {f"{attention}.{part}_proj": (WIDTH, WIDTH) for part in ("q", "k", "v", "out")}
            modules[f"{attention}_layer_norm"] = (WIDTH,)
        for layer in range(LAYERS[side]):
            for name, shape in modules.items():
                shapes[f"{side}.layers.{layer}.{name}.weight"] = shape
                shapes[f"{side}.layers.{layer}.{name}.bias"] = shape[:1]
    generator, state = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        scale = 0.7 if "embed_" in name else 0.1 if len(shape) == 1 else shape[1] ** -0.5
        state[name] = noise * scale + name.endswith("norm.weight")
    return state


def save(path, state, **arguments):
    model = Namespace(**ARGUMENTS | {"src_embedding_copy": "decoder.copy_attn.weight" in state} | arguments)
    task = {"_name": "translation_lev_modified", "block_size": MASKS}
    torch.save({"args": None, "cfg": {"model": model, "task": task}, "model": state}, path)
    return path


def probabilities(state, source, output):
    """[MASKS, vocabulary] for the places after `output`."""
    return (features(state, source, output) @ state["decoder.output_projection.weight"].T).softmax(-1)


def teach(state, sources, outputs):
    """Solve for a head that knows how these outputs start, so that some drafts are accepted."""
    inputs = torch.cat([features(state, source, [])[: len(out)] for source, out in zip(sources, outputs, strict=True)])
    head = state["decoder.output_projection.weight"]
    wanted = functional.one_hot(torch.tensor([token for output in outputs for token in output[:MASKS]]), len(head))
    return state | {"decoder.output_projection.weight": (torch.linalg.pinv(inputs) @ (3.0 * wanted)).T}


def features(state, source, output):
    def linear(x, name):
        return functional.linear(x, state[f"{name}.weight"], state.get(f"{name}.bias"))

    def add_and_norm(x, branch, name):
        return functional.layer_norm(x + branch, (WIDTH,), state[f"{name}.weight"], state[f"{name}.bias"])

    def attend(x, memory, name):
        heads = [
            linear(y, f"{name}.{part}_proj").unflatten(1, (HEADS, -1)).transpose(0, 1)
            for part, y in (("q", x), ("k", memory), ("v", memory))
        ]
        mixed = functional.scaled_dot_product_attention(*heads).transpose(0, 1).flatten(1)
        return add_and_norm(x, linear(mixed, f"{name}.out_proj"), f"{name}_layer_norm")

    def layer(x, name, memory=None):
        x = attend(x, x, f"{name}.self_attn")
        x = x if memory is None else attend(x, memory, f"{name}.encoder_attn")
        inner = functional.gelu(linear(x, f"{name}.fc1"))
        return add_and_norm(x, linear(inner, f"{name}.fc2"), f"{name}.final_layer_norm")

    def embed(side, ids):
        return state[f"{side}.embed_tokens.weight"][ids], state[f"{side}.embed_positions.weight"][2 : 2 + len(ids)]

    raw, source_positions = embed("encoder", torch.tensor(source))
    memory = raw + source_positions
    for index in range(LAYERS["encoder"]):
        memory = layer(memory, f"encoder.layers.{index}")
    tokens = torch.tensor([*output, *[UNK] * MASKS])
    x, positions = embed("decoder", tokens)
    if "decoder.copy_attn.weight" in state:
        copied = (linear(positions, "decoder.copy_attn") @ (raw + source_positions).T).softmax(-1) @ raw
        x = torch.where(tokens[:, None] == UNK, copied, x)
    for index in range(LAYERS["decoder"]):
        x = layer(x + positions, f"decoder.layers.{index}", memory)
    return x[len(output) :]
