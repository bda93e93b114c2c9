"""Tiny random models of each family that the kernels cover. No width, and no vocabulary, fits a tile."""

import random
from argparse import Namespace
from functools import cache

import torch
import transformers

from seqdraft.evaluation.gpu.scores import Interleaved, Recorder  # noqa: F401
from tests import tiny

VOCABULARY = 203


def t5(kind, width, heads, head_dim, **more):
    sizes = {"d_model": width, "num_heads": heads, "d_kv": head_dim, "d_ff": 104, "num_layers": 2}
    return {"model_type": kind, "decoder_start_token_id": 0, **sizes, **more}


def bart(kind, heads, head_dim, **more):
    sizes = {"layers": 2, "attention_heads": heads, "ffn_dim": 104}
    stacks = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    marks = {"pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2, "forced_eos_token_id": None}
    return {"model_type": kind, "d_model": heads * head_dim, "max_position_embeddings": 320, **stacks, **marks, **more}


FAIRSEQ = bart("fsmt", 3, 32, src_vocab_size=VOCABULARY, tgt_vocab_size=VOCABULARY)
MODELS = {
    "t5": t5("t5", 72, 3, 32),
    "flan-t5": t5("t5", 136, 1, 64, feed_forward_proj="gated-gelu", tie_word_embeddings=False),
    "mt5": t5("mt5", 40, 1, 128),
    "umt5": t5("umt5", 56, 2, 32, tie_word_embeddings=False),
    "bart": bart("bart", 3, 32),
    "mbart": bart("mbart", 1, 64, scale_embedding=True),
    "marian": bart("marian", 3, 32, scale_embedding=True, activation_function="swish"),
    "m2m100": bart("m2m_100", 1, 128),
    "pegasus": bart("pegasus", 3, 32, scale_embedding=True),
    "fairseq": FAIRSEQ,
}
FAMILIES = list(MODELS)
# Layers wide enough for every tile, with more inputs than a warp holds in registers.
MODELS["wide"] = t5("t5", 40, 1, 32, d_ff=4104, num_layers=1, vocab_size=16501)
MODELS["short"] = t5("t5", 40, 2, 32, num_layers=1)
MODELS["drafted"] = t5("t5", 128, 1, 32, num_layers=1)  # whose trained drafters have heads 32 wide


@cache
def build(name):
    config = ({} if name == "fairseq" else {"vocab_size": VOCABULARY}) | MODELS[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(**config))
    fixed = {key: weight.clone() for key, weight in model.state_dict().items() if "embed_positions" in key}
    tiny.randomise(model, seed=1)
    if name == "fairseq":
        model.load_state_dict(fixed, strict=False)
    with torch.no_grad():
        if getattr(model.config, "scale_embedding", False):  # or the embedding would drown the source
            for weight in {weight for key, weight in model.named_parameters() if "shared" in key or "_tokens" in key}:
                weight /= 8
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias.normal_(0, 0.3)
    return model


def save_fairseq(folder):
    state = {key.removeprefix("model."): weight for key, weight in build("fairseq").state_dict().items()}
    state = {key: weight for key, weight in state.items() if "embed_positions" not in key}
    for language in ("en", "de"):
        (folder / f"dict.{language}.txt").write_text("".join(f"w{index} 1\n" for index in range(VOCABULARY - 4)))
    arguments = {name: value for name, value in FAIRSEQ.items() if name.endswith(("layers", "heads"))}
    arguments |= {"arch": "transformer", "task": "translation", "source_lang": "en", "target_lang": "de"}
    torch.save({"args": Namespace(**arguments), "model": state}, folder / "model.pt")
    return folder / "model.pt"


def sources(*lengths):
    draw = random.Random(0)
    return [[draw.randrange(4, VOCABULARY) for _ in range(length)] for length in lengths]


@torch.no_grad()
def oracle(name, source, output):
    """transformers' scores for each token of an output. -> [tokens, vocabulary]"""
    read = torch.tensor([[MODELS[name]["decoder_start_token_id"], *output[:-1]]])
    return build(name)(torch.tensor([source]), decoder_input_ids=read, use_cache=False).logits[0].numpy()
