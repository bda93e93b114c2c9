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
    sizes = tiny.T5 if kind == "t5" else tiny.BART | {"scale_embedding": True}
    model = transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(kind, **sizes | config))
    tiny.randomise(model, seed)
    with torch.no_grad():
        if kind != "t5":  # undo the scaling, or the embedding would drown the positions and the source
            for weight in {
                weight for name, weight in model.named_parameters() if "shared" in name or "_tokens" in name
            }:
                weight /= 4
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
