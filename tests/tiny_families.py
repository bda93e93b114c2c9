"""Tiny checkpoints of each family with its own kind of tokenizer, laid out as the published ones are."""

import io
import json
import random
from functools import cache

import sentencepiece
import torch
import transformers
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES as M2M100_CODES

from tests import tiny

NLLB_CODES = ["deu_Latn", "eng_Latn", "fra_Latn"]
UNKNOWN_FIRST = {"unk_id": 0, "bos_id": 1, "eos_id": 2}
PAD_FIRST = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}

AWKWARD = [
    *("", " ", "  ban   den  ", "ban\tden\nkin\r\n", "Ban, den . kin ' s don n't !", "ﬁn ① ｂａｎ ½ ™"),
    *("é é ñ ß İ", "日本語 한국어 مرحبا", "🙂 👩‍👩‍👧 x", "ban den​kin　 mon", "\x00\x07ban﻿", "�"),
    *("ban </s> den", "ban</s>", " <unk>  <pad>den", "<s> ban <mask> den", "<extra_id_0> ban<extra_id_12>", "▁ban ▁"),
    *(">>fra<< ban", ">>xyz<<ban", "ban >>fra<<", "de_DE ban __de__ deu_Latn", "<mask_1> <unk_3> <n>", "ban" * 40),
]


@cache
def pieces(kind="unigram", seed=0, **ids):
    """A trained SentencePiece model's bytes. Another `seed` gives other pieces."""
    rng, model = random.Random(seed), io.BytesIO()
    words = [*rng.sample(tiny.WORDS, 40), "Ban", ",", ".", "'", "s", "n't", "!", "é", "ñ", "日本語", "fin", "aeiou"]
    lines = [" ".join(rng.choices(words, k=8)) for _ in range(300)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type=kind,
        vocab_size=70,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **ids,
    )
    return model.getvalue()


def spelt(model):
    """A SentencePiece model's ordinary pieces."""
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    return [processor.id_to_piece(index) for index in range(3, len(processor))]


def numbered(*tokens):
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}


def marian(codes=(), separate=False):
    source, target = pieces(**UNKNOWN_FIRST), pieces(seed=1, **UNKNOWN_FIRST)
    # As in OPUS-MT, the vocabulary has its own order, lacks a few pieces, and ends with the padding token.
    own, other = spelt(source)[:-2][::-1], spelt(target)
    vocabulary = numbered("</s>", "<unk>", *own, *([] if separate else other), *codes, "<pad>")
    files = {"source.spm": source, "target.spm": target, "vocab.json": vocabulary}
    config = {"vocab_size": len(vocabulary), "eos_token_id": 0, "forced_eos_token_id": 0}
    if separate:
        vocabulary = files["target_vocab.json"] = numbered("</s>", "<unk>", *other[:-9], "<pad>")
        config |= {"share_encoder_decoder_embeddings": False, "decoder_vocab_size": len(vocabulary)}
    pad = vocabulary["<pad>"]
    config |= {"pad_token_id": pad, "decoder_start_token_id": pad, "activation_function": "swish"}
    return "marian", config, files | {"tokenizer_config.json": {"separate_vocabs": separate}}


def mbart(name, languages):
    model = pieces(**UNKNOWN_FIRST)
    config = {"vocab_size": 5 + len(spelt(model)) + languages, "tokenizer_class": name, "decoder_start_token_id": 2}
    return "mbart", config, {"sentencepiece.bpe.model": model}


def m2m100():
    model = pieces("bpe", **UNKNOWN_FIRST)
    vocabulary = numbered("<s>", "<pad>", "</s>", "<unk>", *spelt(model)[:-2][::-1])
    codes = {"additional_special_tokens": [f"__{code}__" for code in M2M100_CODES["m2m100"]]}
    files = {"sentencepiece.bpe.model": model, "vocab.json": vocabulary, "tokenizer_config.json": codes}
    return "m2m_100", {"vocab_size": len(vocabulary) + 108}, files


def nllb(**settings):
    model = pieces("bpe", **UNKNOWN_FIRST)
    first = 4 + len(spelt(model))
    tokens = {first + index: token for index, token in enumerate([*NLLB_CODES, "<mask>"])}
    added = {index: {"content": token, "special": True, "normalized": False} for index, token in tokens.items()}
    settings |= {"added_tokens_decoder": added, "additional_special_tokens": NLLB_CODES}
    files = {"sentencepiece.bpe.model": model, "tokenizer_config.json": settings}
    return "m2m_100", {"vocab_size": first + 4, "tokenizer_class": "NllbTokenizer"}, files


def pegasus():
    model = pieces(**PAD_FIRST)
    return "pegasus", {"vocab_size": 106 + len(spelt(model))}, {"spiece.model": model}


def t5():
    model = pieces(**PAD_FIRST)
    files = {"spiece.model": model, "tokenizer_config.json": {"extra_ids": 13, "clean_up_tokenization_spaces": True}}
    return "t5", {"vocab_size": 20 + len(spelt(model))}, files


def byt5():
    config = {"vocab_size": 384, "feed_forward_proj": "gated-gelu", "tokenizer_class": "ByT5Tokenizer"}
    return "t5", config, {"special_tokens_map.json": {"eos_token": "</s>"}}


def umt5():
    config = {"vocab_size": tiny.VOCABULARY, "tie_word_embeddings": False, "num_layers": 3, "num_decoder_layers": 2}
    settings = {"tokenizer_class": "T5Tokenizer", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    words = tiny.word_tokenizer("t5").backend_tokenizer.to_str().encode()
    return "umt5", config, {"tokenizer.json": words, "tokenizer_config.json": settings}


def t5gemma(encoder=(), decoder=(), **config):
    """Its window is shorter than its sources and outputs, and its caps are low enough to change them."""
    starts = [f"▁{word[:end]}" for end in (1, 2, 3) for word in tiny.WORDS]
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *sorted(set("".join(tiny.WORDS))), *starts]
    vocabulary = numbered(*tokens, *(f"<0x{byte:02X}>" for byte in "é日".encode()))
    merges = [(start[:-1], start[-1]) for start in dict.fromkeys(starts)]
    tokenizer = transformers.GemmaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)
    stack = {"vocab_size": len(vocabulary), "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    stack |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "sliding_window": 4}
    stack |= {"query_pre_attn_scalar": 9, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 6.0}
    stack |= {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}
    config |= {"encoder": stack | dict(encoder), "decoder": stack | dict(decoder), "vocab_size": len(vocabulary)}
    return "t5gemma", config, {"tokenizer.json": tokenizer.backend_tokenizer.to_str().encode()}


def t5gemma_uneven():
    """As with a large encoder and a small decoder, the stacks differ in every size."""
    encoder = {"hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2, "head_dim": 32}
    decoder = {"num_key_value_heads": 1, "sliding_window": 6, "attention_bias": True}
    return t5gemma(encoder, decoder, tie_word_embeddings=False)


# name -> model_type, configuration and tokenizer files
FAMILIES = {
    "marian": marian,
    "marian-separate": lambda: marian(separate=True),
    "marian-multilingual": lambda: marian([">>fra<<", ">>spa<<"]),
    "mbart": lambda: mbart("MBartTokenizer", 25),
    "mbart50": lambda: mbart("MBart50Tokenizer", 52),
    "m2m100": m2m100,
    "nllb": nllb,
    "nllb-legacy": lambda: nllb(legacy_behaviour=True),
    "pegasus": pegasus,
    "t5-spiece": t5,
    "byt5": byt5,
    "umt5": umt5,
    "t5gemma": t5gemma,
    "t5gemma-uneven": t5gemma_uneven,
}

# name -> the generation setting that takes a target language, and a language's token
TARGETS = {
    "mbart": ("decoder_start_token_id", "de_DE"),
    "mbart50": ("forced_bos_token_id", "de_DE"),
    "m2m100": ("forced_bos_token_id", "__de__"),
    "nllb": ("forced_bos_token_id", "deu_Latn"),
    "nllb-legacy": ("forced_bos_token_id", "deu_Latn"),
}


def save(folder, name, seed=2, target=True):
    """With `target`, a multilingual model's own settings choose a language, as a fine-tuned one's do."""
    kind, config, files = FAMILIES[name]()
    sizes = {"t5": tiny.T5, "umt5": tiny.T5, "t5gemma": {}}.get(kind, tiny.BART | {"scale_embedding": True})
    model = transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(kind, **sizes | config))
    tiny.randomise(model, seed)
    with torch.no_grad():
        if kind not in ("t5", "umt5"):  # undo the scaling, or the embedding would drown the positions and the source
            for weight in {
                weight for name, weight in model.named_parameters() if "shared" in name or "_tokens" in name
            }:
                weight /= 4
        if kind == "t5gemma":  # its norms multiply by 1 + weight
            for weight in (weight for name, weight in model.named_parameters() if name.endswith("norm.weight")):
                weight -= 1
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias.normal_(0, 0.3, generator=torch.Generator().manual_seed(seed))
    model.save_pretrained(folder)
    for file, content in files.items():
        (folder / file).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    if kind in ("marian", "m2m_100"):  # Marian's starts the output, and M2M-100's has no position
        model.generation_config.bad_words_ids = [[model.config.pad_token_id]]
    if target and name in TARGETS:
        setting, token = TARGETS[name]
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        setattr(model.generation_config, setting, tokenizer.convert_tokens_to_ids(token))
    model.generation_config.save_pretrained(folder)
    return folder
