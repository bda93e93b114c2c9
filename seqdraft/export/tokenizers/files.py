"""The files that transformers would read for a checkpoint's tokenizer.

They are gathered here because transformers takes a file that it could not fetch for one that does not
exist, and without a vocabulary it builds a tokenizer that knows no word.
"""

import codecs
import io
import json
import logging
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seqdraft.bundle.folder import TOKENIZER
from seqdraft.bundle.through_transformers import quiet_transformers
from seqdraft.export.readers.folder import Checkpoint, is_lfs_pointer, unreadable

log = logging.getLogger("seqdraft")

SETTINGS = "tokenizer_config.json"
OLDER_SETTINGS = ("special_tokens_map.json", "added_tokens.json")  # read only where SETTINGS lists no added tokens
ANY_MODEL = "tokenizer.model"  # stands in for the vocabulary file of any class
ADVICE = "Save its tokenizer there too, or seqdraft.id_tokenizer(size) if its tokens are not text."


def gather(checkpoint: Checkpoint, config: Mapping[str, Any]) -> dict[str, bytes]:
    settings = checkpoint.json(SETTINGS)
    if settings.get("auto_map"):
        log.warning(
            "The tokenizer of %s names code of its own (auto_map). That is never run, so transformers' is used.",
            checkpoint.name,
        )
    choice = {name: config[name] for name in ("model_type", "tokenizer_class") if config.get(name)}
    kind = _class(settings.get("tokenizer_class") or choice.get("tokenizer_class"), config["model_type"])
    names = [SETTINGS, *(() if "added_tokens_decoder" in settings else OLDER_SETTINGS)]
    names += _vocabulary_files(checkpoint, kind)
    files = {name: _content(checkpoint, path) for name in names if (path := checkpoint.find(name))}
    if TOKENIZER in files and _is_another_kind(json.loads(files[TOKENIZER]).get("model"), kind):
        files[SETTINGS] = json.dumps(settings | {"tokenizer_class": "TokenizersBackend"}).encode()
    return files | {"config.json": json.dumps(choice).encode()}


def archived(files: Mapping[str, bytes]) -> bytes:
    """A zip file that records no times, so that the same files give the same checksum."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def _class(named: object, model_type: str) -> Any:
    with quiet_transformers() as transformers:
        auto = transformers.models.auto.tokenization_auto
        named = named or auto.TOKENIZER_MAPPING_NAMES.get(model_type)
        kind = auto.tokenizer_class_from_name(str(named).removesuffix("Fast"))
        return kind if hasattr(kind, "vocab_files_names") else transformers.TokenizersBackend


def _is_another_kind(saved: object, kind: Any) -> bool:
    """Such as someone's own BPE for a T5. The class would misread it, so it is taken as it was saved."""
    usual = getattr(getattr(kind, "model", None), "__name__", None)
    return usual is not None and isinstance(saved, dict) and saved.get("type", usual) != usual


def _vocabulary_files(checkpoint: Checkpoint, kind: Any) -> list[str]:
    own = {role: name for role, name in kind.vocab_files_names.items() if name not in (TOKENIZER, SETTINGS)}
    if hasattr(kind, "backend_tokenizer"):
        if checkpoint.find(TOKENIZER):
            return [TOKENIZER]
        needed = [own.get("vocab_file", ANY_MODEL), *filter(None, [own.get("merges_file")])]
        if not checkpoint.find(needed[0]) and checkpoint.find(ANY_MODEL):
            return [ANY_MODEL]
        for name in needed:
            checkpoint.first((TOKENIZER, name), ADVICE)
    elif kind.__name__ in ("MarianTokenizer", "M2M100Tokenizer"):  # these classes fail without naming the missing file
        if not checkpoint.json(SETTINGS).get("separate_vocabs"):
            own.pop("target_vocab_file", None)
        return [checkpoint.require(name).name for name in own.values()]
    elif own:  # for any other class, the files that it needs depend on its settings
        checkpoint.first(tuple(own.values()), ADVICE)
    return [TOKENIZER, *own.values()]


def _content(checkpoint: Checkpoint, path: Path) -> bytes:
    """A file's bytes once they have been checked, without what an editor may have added to them."""
    from sentencepiece import SentencePieceProcessor

    try:
        content = path.read_bytes()
        if is_lfs_pointer(path):
            raise ValueError
        if path.suffix == ".json":
            return json.dumps(checkpoint.json(path.name)).encode()
        # Such a file may be tiktoken's and not SentencePiece's.
        if path.suffix in (".model", ".spm") and path.name != ANY_MODEL:
            SentencePieceProcessor().LoadFromSerializedProto(content)
        elif path.suffix == ".txt":
            content = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n" if b"\n" in content else b"\r", b"\n")
            if not content.decode():
                raise ValueError("it is empty")
    except (OSError, RuntimeError, ValueError) as error:
        raise unreadable(path, error) from error
    return content
