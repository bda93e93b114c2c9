"""Tiny random checkpoints, saved by transformers, and transformers' own output as the oracle."""

import json
import random
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

WORDS = [f"{first}{vowel}{last}" for first in "bdkmst" for vowel in "aeiou" for last in "nr"]
VOCABULARY = 4 + len(WORDS)

T5 = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
BART = {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "max_position_embeddings": 64,
}

# name -> model_type and configuration
MODELS = {
    "t5": ("t5", T5),
    "t5-gated": (
        "t5",
        T5
        | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_layers": 3, "num_decoder_layers": 2},
    ),
    "mt5": ("mt5", T5),
    "bart": ("bart", BART),
}


def sentences(count, seed=0, longest=14):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(1, longest))) for _ in range(count)]


def word_tokenizer(kind):
    specials = ["<s>", "<pad>", "</s>", "<unk>"] if kind == "bart" else ["<pad>", "</s>", "<unk>", "<s>"]
    vocabulary = {token: index for index, token in enumerate(specials + [f"▁{word}" for word in WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>" if kind == "bart" else "$A </s>",
        special_tokens=[(token, vocabulary[token]) for token in ("<s>", "</s>")],
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    )


def randomise(model, seed=0):
    """The usual initialisation repeats one token for ever. These weights give outputs that vary and end."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in sorted(model.named_parameters()):
            if not weight.requires_grad:  # a fixed table of positions
                continue
            noise = torch.randn(weight.shape, generator=generator)
            if weight.ndim == 1:
                # Mixed signs keep a tied head from simply choosing the token that was just read.
                signs = torch.randint(2, weight.shape, generator=generator) * 2 - 1
                weight.copy_(0.05 * noise if name.endswith("bias") else signs * (1 + 0.2 * noise))
            elif any(part in name for part in ("shared", "embed_", "lm_head", "relative_attention_bias")):
                weight.copy_(noise)
            else:
                gain = 0.4 if name.endswith(".q.weight") else 0.6 if ".o" in name else 1.2
                weight.copy_(noise * gain / weight.shape[1] ** 0.5)
        model.get_output_embeddings().weight[model.config.eos_token_id] *= 1.5
    return model.eval()


def build(name, seed=2, **config):
    """-> a transformers model and its tokenizer"""
    kind, sizes = MODELS[name]
    configuration = transformers.AutoConfig.for_model(kind, **{"vocab_size": VOCABULARY, **sizes, **config})
    return randomise(transformers.AutoModelForSeq2SeqLM.from_config(configuration), seed), word_tokenizer(kind)


def save(folder, name, seed=2, generation=None, **config):
    model, tokenizer = build(name, seed, **config)
    for setting, value in (generation or {}).items():
        setattr(model.generation_config, setting, value)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@cache
def load(checkpoint):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(checkpoint, dtype=torch.float32).eval()
    return model, transformers.AutoTokenizer.from_pretrained(checkpoint)


_ANSWERS = {}  # many tests ask the same, and transformers takes far longer to answer than we do


def oracle(checkpoint, texts, prefix="", **options):
    """transformers' token ids for each text (or list of ids) alone, without the start token."""
    model, tokenizer = load(str(checkpoint))
    outputs = []
    for text in texts:
        source = torch.tensor([tokenizer(prefix + text).input_ids if isinstance(text, str) else text])
        question = _question(checkpoint, source, {"do_sample": model.generation_config.do_sample, **options})
        if question is None or question not in _ANSWERS:
            with torch.inference_mode():
                output = model.generate(source, attention_mask=torch.ones_like(source), **{"num_beams": 1, **options})
            _ANSWERS[question] = output[0, 1:]
        outputs.append(_ANSWERS[question].tolist())
    return outputs


def _question(checkpoint, source, settings):
    """None where the answer may change, with sampling or a callback."""
    try:
        return None if settings["do_sample"] else json.dumps([str(checkpoint), source.tolist(), settings])
    except TypeError:
        return None


def ids(results):
    return [result.token_ids for result in results]
