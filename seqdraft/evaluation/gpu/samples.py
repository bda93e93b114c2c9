"""What the check runs when it is given nothing: sentences or sounds, a small model, or a model of random weights."""

from pathlib import Path
from typing import Any

import numpy as np

from seqdraft.bundle.cache import cache_folder, digest, lock
from seqdraft.bundle.staging import staged_folder
from seqdraft.errors import Option, OptionError
from seqdraft.extras import require
from seqdraft.speech.recording import RATE

MODEL, PREFIX = "google-t5/t5-small", "translate English to German: "
SUBJECTS = (
    "The ferry to the island will not leave before seven",
    "The council has put off its vote on the new bridge until the spring",
    "Our neighbours are selling the house that their grandparents built",
    "The library will stay open on Sundays",
    "Engineers say that the repairs to the old railway line will take two years",
    "The concert has been moved into the school",
    "Farmers in the valley expect a smaller harvest than last year",
    "The hospital is looking for forty more nurses",
)
REASONS = (
    ".",
    ", according to a report that was published on Tuesday.",
    ", although nobody has yet explained who is going to pay for it.",
    ", and many of the people who live in the town have written to the newspaper to ask why.",
)
SENTENCES = tuple(subject + reason for reason in REASONS for subject in SUBJECTS)

SPECIAL = ("<pad>", "</s>", "<unk>")
T5 = {"model_type": "t5", "decoder_start_token_id": 0}
GATED = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
BART = {"model_type": "bart", "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
SIZES: dict[str, dict[str, Any]] = {  # transformers' defaults are the sizes of t5-small and bart-large
    "t5-small": T5,
    "flan-t5-base": T5 | GATED | {"d_model": 768, "d_ff": 2048, "num_layers": 12, "num_heads": 12},
    "bart-large": BART | {"bos_token_id": 0, "forced_eos_token_id": None},
    "tiny": T5 | {"vocab_size": 200, "d_model": 64, "d_kv": 32, "d_ff": 96, "num_layers": 1, "num_heads": 2},
}


def sounds(count: int = 8) -> tuple[np.ndarray, ...]:
    """A few seconds each of gliding harmonics in the rhythm of syllables. No words are in them."""
    rng, made = np.random.default_rng(0), []
    for seconds in rng.uniform(3, 8, count):
        times = np.arange(int(seconds * RATE)) / RATE
        pitch = rng.uniform(90, 220) * (1 + 0.2 * np.sin(rng.uniform(2, 5) * times))
        phase = 2 * np.pi * np.cumsum(pitch) / RATE
        voice = sum(rng.random() / harmonic * np.sin(harmonic * phase) for harmonic in range(1, 16))
        made.append((0.2 * voice * np.maximum(0, np.sin(rng.uniform(18, 30) * times))).astype(np.float32))
    return tuple(made)


def random_checkpoint(name: str) -> Path:
    """A checkpoint of a published model's size, from the user's cache. It needs no network."""
    if name not in SIZES:
        raise OptionError(Option("random"), f" takes one of {', '.join(SIZES)}, not {name!r}.")
    require("torch", "A model of random weights", "torch")
    path = cache_folder() / "random" / digest(Path(__file__).read_text("utf-8")) / f"random-{name}"
    with lock(path, "random"):
        if not path.exists():
            model = _model(name)
            with staged_folder(path) as staged:
                model.save_pretrained(staged)
                _tokenizer(model.config.vocab_size).save_pretrained(staged)
    return path


def _model(name: str) -> Any:
    """The usual initialisation repeats one token for ever, which would hide a wrong cache. These outputs vary."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(**SIZES[name]))
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if key.endswith("bias"):
                weight.normal_(0, 0.02)
            elif weight.ndim == 1:  # mixed signs keep a tied head from choosing the token that was just read
                weight.normal_().sign_()
            elif any(part in key for part in ("shared", "embed_", "lm_head", "relative_attention_bias")):
                weight.normal_()
            else:
                gain = 0.15 if key.endswith(".q.weight") else 0.4 if ".o." in key or ".out_proj" in key else 1.0
                weight.normal_(0, gain / weight.shape[1] ** 0.5)
                weight -= weight.mean(1, keepdim=True)  # or ReLU's mean would add up to one direction
        head = model.get_output_embeddings().weight
        if not getattr(model.config, "scale_decoder_outputs", False):  # logits of about 1, as ties are judged in them
            head /= head.shape[1] ** 0.5
        head[model.config.eos_token_id] = 0  # so that it is never the best, and lengths are as asked
    return model


def _tokenizer(size: int) -> Any:
    """One token for each word of the sentences."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    splitter = pre_tokenizers.Whitespace()
    words = [*SPECIAL, *sorted({word for word, _ in splitter.pre_tokenize_str(" ".join(SENTENCES))})]
    words += [f"w{token}" for token in range(len(words), size)]
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = splitter
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    names = dict(zip(("pad_token", "eos_token", "unk_token"), SPECIAL, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names)
