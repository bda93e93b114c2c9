"""A fairseq `transformer` or BART checkpoint, with its dictionaries and BPE codes, as a `ModelDescription`."""

import os
from collections.abc import Sequence
from pathlib import Path

from seqdraft.bundle.cache import digest
from seqdraft.bundle.folder import TARGET_TOKENIZER, TOKENIZER, describe_file
from seqdraft.bundle.manifest import Origin, TextFormat
from seqdraft.errors import OptionError, SeqdraftError
from seqdraft.export.families.description import ModelDescription
from seqdraft.export.readers.fairseq.network import FairseqNetwork
from seqdraft.export.readers.fairseq.saved import Saved
from seqdraft.export.readers.fairseq.tokenizer import GPT2_CODES, GPT2_PIECES, make_tokenizer
from seqdraft.export.readers.fairseq.vocabulary import BOS, EOS, PAD, UNK, read_dictionary

Location = str | os.PathLike[str]

CODES = ("bpecodes", "code", "codes", "*.code", "*.codes", "*.bpecodes", "bpe.[0-9]*", GPT2_CODES)
NO_CODES = "none"

# What fairseq-generate does unless told otherwise. Lengths count the start and end tokens.
GENERATION = {
    "decoder_start_token_id": EOS,
    "eos_token_id": EOS,
    "pad_token_id": PAD,
    "suppress_tokens": [PAD],
    "min_length": 2,  # --min-len 1
    "max_length": 202,  # --max-len-b 200
    "forced_eos_token_id": EOS,
    "top_k": 0,
}


def is_fairseq(model: object) -> bool:
    """Whether this names a `.pt` file, even one that is missing."""
    if not isinstance(model, str | os.PathLike):
        return False
    return Path(model).suffix.lower() == ".pt" and not Path(model).expanduser().is_dir()


class FairseqCheckpoint:
    """The `.pt` file and the text files that go with it: those given, or else those beside it."""

    def __init__(
        self,
        model: Location,
        revision: str | None = None,
        source_dict: Location | None = None,
        target_dict: Location | None = None,
        bpe_codes: Location | None = None,
    ) -> None:
        if revision is not None:
            raise OptionError(f"A revision applies only to a Hub id, and {model} is a fairseq checkpoint.")
        self._saved = saved = Saved(model)
        self.name, self.origin = saved.name, Origin(str(saved.path))
        if saved.arch.startswith("block"):
            raise SeqdraftError(
                f"{self.name} is a SpecDec drafter, which cannot generate alone. "
                f"Run `seqdraft export VERIFIER.pt -o BUNDLE --drafter {self.name}`."
            )
        if not saved.arch.startswith(("transformer", "bart")):
            raise saved.unsupported("arch")
        self._task = saved.get("task", str, "translation")
        if self._task not in ("translation", "denoising"):  # the other tasks add language tokens of their own
            raise saved.unsupported("task")
        self._dictionaries = [self._dictionary("source", source_dict), self._dictionary("target", target_dict)]
        self._codes = None if bpe_codes == NO_CODES else _given(bpe_codes) if bpe_codes else self._find_codes()

    def identity(self) -> str:
        """A value that changes whenever one of the files does."""
        files = [self._saved.path, *self._dictionaries]
        if self._codes:
            files += [self._codes, *self._codes.parent.glob(GPT2_PIECES)]
        return digest([(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files])

    def model(self) -> ModelDescription:
        saved, bart = self._saved, self._saved.arch.startswith("bart")
        network = FairseqNetwork(saved, scaled=not saved.get("no_scale_embedding", bool, bart))
        architecture, weights = network.architecture, network.finish()
        source = self._symbols("source", self._dictionaries[0], architecture.encoder.vocab_size)
        target = self._symbols("target", self._dictionaries[1], architecture.decoder.vocab_size)
        tokenizers = {TOKENIZER: make_tokenizer(source, self._codes, check=True).to_str()}
        if target != source:
            if saved.get("share_all_embeddings", bool, False):
                raise SeqdraftError(
                    f"{self.name} was trained with one joint dictionary, but {self._dictionaries[0]} and "
                    f"{self._dictionaries[1]} differ. Give the same file for both."
                )
            tokenizers[TARGET_TOKENIZER] = make_tokenizer(target, self._codes, check=False).to_str()
        text = TextFormat(before=(BOS,) if bart else (), after=(EOS,), unknown=UNK)  # as BART's `encode` has it
        return ModelDescription(self.origin, architecture, weights, tokenizers, text, GENERATION)

    def _symbols(self, side: str, path: Path, size: int) -> list[str]:
        symbols = read_dictionary(path) + ["<mask>"] * (self._task == "denoising")
        if len(symbols) != size:
            raise SeqdraftError(
                f"{path} gives {len(symbols):,} symbols with the special ones, but {self.name} has {size:,} in its "
                f"{side} vocabulary. Give the dictionary that it was trained with, using --{side}-dict."
            )
        return symbols

    def _dictionary(self, side: str, given: Location | None) -> Path:
        if given:
            return _given(given)
        language, found = self._saved.get(f"{side}_lang", str, ""), self._beside(["dict.*txt"])
        wanted = [f"dict.{language}.txt"] * bool(language) + ["dict.txt"]
        for path in (path for name in wanted for path in found if path.name == name):
            return path
        if not language and _all_alike(found):
            return found[0]
        raise SeqdraftError(
            f"There is no {wanted[0]} beside {self.name}. Put the {side} dictionary there under that name, "
            f"or export with --{side}-dict FILE."
        )

    def _find_codes(self) -> Path:
        saved = self._saved
        kind = saved.get("bpe", str, "gpt2" if saved.arch.startswith("bart") else "subword_nmt")
        if kind not in ("subword_nmt", "fastbpe", "gpt2"):
            raise saved.unsupported("bpe", " (for text that is already split, export with --bpe-codes none)")
        names = (GPT2_CODES,) if kind == "gpt2" else CODES
        found = self._beside(names)
        if _all_alike(found):
            return found[0]
        if found:
            raise SeqdraftError(
                f"There are several BPE codes beside {self.name}: {', '.join(path.name for path in found)}. "
                "Export with --bpe-codes FILE, naming those of the source language."
            )
        raise SeqdraftError(
            f"There are no BPE codes beside {self.name}. Put them there as {names[0]}, or export with "
            f"--bpe-codes FILE, or with --bpe-codes {NO_CODES} if your text is already split into pieces."
        )

    def _beside(self, patterns: Sequence[str]) -> list[Path]:
        folder = self._saved.path.parent
        return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def _given(location: Location) -> Path:
    if not (path := Path(location).expanduser().absolute()).is_file():
        raise SeqdraftError(f"There is no file {os.fspath(location)}. Check the path.")
    return path


def _all_alike(paths: Sequence[Path]) -> bool:
    try:
        return len(paths) == 1 or len({describe_file(path) for path in paths}) == 1
    except OSError as error:
        raise SeqdraftError(f"{error.filename} cannot be read: {error.strerror}. Check its permissions.") from error
