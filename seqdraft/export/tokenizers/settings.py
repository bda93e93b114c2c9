"""What tokenizer_config.json and its older companions say, and the files that several tokenizers share."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from seqdraft.bundle.manifest import TextFormat
from seqdraft.errors import SeqdraftError
from seqdraft.export.readers.folder import Checkpoint, unreadable

Text = tuple[Mapping[str, str | bytes], TextFormat]  # the bundle's tokenizer files by name, and their format

FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # in the order that transformers adds their tokens


class Settings:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._fields = checkpoint.json("tokenizer_config.json")
        if "added_tokens_decoder" not in self._fields:
            self._fields |= checkpoint.json("special_tokens_map.json")
        for name in ("auto_map", "split_special_tokens", "sp_model_kwargs"):
            if self.get(name):
                raise self.unsupported(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self._fields.get(name, default)

    def unsupported(self, name: str) -> SeqdraftError:
        return SeqdraftError(
            f"The tokenizer of {self.checkpoint.name} sets {name}={self.get(name)!r}, which seqdraft does not "
            "implement. docs/models.md lists what it does."
        )

    def token(self, role: str, default: str) -> str:
        """The text of a special token, such as `eos`."""
        return special(self.get(f"{role}_token") or default).content

    def token_id(self, tokenizer: Tokenizer, role: str, default: str) -> int:
        if (found := tokenizer.token_to_id(token := self.token(role, default))) is None:
            raise SeqdraftError(
                f"The tokenizer of {self.checkpoint.name} lacks its {role} token {token}. Save it again."
            )
        return found

    def special_tokens(self, **defaults: str | AddedToken) -> list[AddedToken]:
        """Those with a role, for which a class has `defaults`, and then the additional ones."""
        named = [self.get(f"{role}_token", defaults.get(role)) for role in ROLES]
        # A class's own flags, such as lstrip, also hold for a token that is given by its text alone.
        flagged = {token.content: token for token in defaults.values() if isinstance(token, AddedToken)}
        named = [flagged.get(token, token) if isinstance(token, str) else token for token in named]
        more = self.get("extra_special_tokens") or self.get("additional_special_tokens") or ()
        return [special(token) for token in (*named, *(more.values() if isinstance(more, dict) else more)) if token]

    def added_tokens(self, saved: Iterable[Mapping[str, Any]] = ()) -> dict[int, AddedToken]:
        """The tokens whose ids are recorded, in order. `saved` are those in tokenizer.json."""
        if (listed := self.get("added_tokens_decoder")) is not None:
            tokens = {int(index): _token(fields) for index, fields in listed.items()}
        else:
            specials = {token.content for token in self.special_tokens()}
            tokens = {
                int(index): special(text) if text in specials else AddedToken(text, normalized=True)
                for text, index in self.checkpoint.json("added_tokens.json").items()
            }
            tokens |= {fields["id"]: _token(fields) for fields in saved}
        return dict(sorted(tokens.items()))

    @cached_property
    def clean_up(self) -> bool:
        return bool(self.get("clean_up_tokenization_spaces"))

    def vocabulary(self, name: str) -> dict[str, int]:
        path = self.checkpoint.require(name)
        vocabulary = self.checkpoint.json(name)
        if not vocabulary or not all(type(index) is int and 0 <= index < 1 << 31 for index in vocabulary.values()):
            raise unreadable(path, "it does not map tokens to ids")
        return vocabulary

    def sentencepiece(self, name: str) -> Any:
        """A SentencePiece model's protocol buffer, once the library has shown that it can load it."""
        import sentencepiece
        from sentencepiece import sentencepiece_model_pb2

        path = self.checkpoint.require(name)
        try:
            data = path.read_bytes()
            sentencepiece.SentencePieceProcessor().LoadFromSerializedProto(data)
        except (OSError, RuntimeError, ValueError) as error:
            raise unreadable(path, "it is not a SentencePiece model") from error
        return sentencepiece_model_pb2.ModelProto.FromString(data)  # type: ignore[attr-defined]


def special(token: str | Mapping[str, Any] | AddedToken) -> AddedToken:
    if isinstance(token, Mapping):
        return _token({**token, "special": True})
    return token if isinstance(token, AddedToken) else AddedToken(token, special=True)


def _token(fields: Mapping[str, Any]) -> AddedToken:
    return AddedToken(fields["content"], **{flag: fields[flag] for flag in FLAGS if flag in fields})
