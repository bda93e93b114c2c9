"""The inputs and settings that every system in a measurement is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from seqdraft.bundle.folder import Bundle
from seqdraft.errors import OptionError, SeqdraftError
from seqdraft.runtime.request import options as settings
from seqdraft.runtime.request.inputs import Reader
from seqdraft.runtime.request.tokenizer import Text
from seqdraft.runtime.search.rules import Rules

READING = ("prefix", "truncate", "src_lang", "tgt_lang")
SCHEDULING = ("block_size", "batch_size", "batch_tokens")
GENERATION = (*settings.Lengths.__struct_fields__, *settings.Constraints.__struct_fields__, *settings.UNSUPPORTED)
BEAMS = settings.Beams.__struct_fields__
RELAXED = settings.Acceptance.__struct_fields__
VARIABLE = ("block_size", *RELAXED)  # what a variant may set, beside its drafter


@dataclass(frozen=True)
class Workload:
    bundle: Bundle
    texts: Sequence[str]
    options: Mapping[str, Any]  # of `Generator.generate`

    def pick(self, *groups: Sequence[str]) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if any(name in group for group in groups)}

    def greedy_options(self) -> dict[str, Any]:
        """For exact greedy decoding, even where the checkpoint asks for beams or sampling."""
        return self.pick(READING, SCHEDULING, GENERATION) | {"num_beams": 1, "do_sample": False}

    def allow(self, command: str, *groups: Sequence[str]) -> None:
        """Refuse the options that would make the outputs impossible to compare."""
        for name in sorted(self.options.keys() - self.pick(READING, SCHEDULING, GENERATION, *groups).keys()):
            if self.options[name] not in (None, False):
                flag = name.replace("_", "-")
                raise OptionError(
                    f"{command} does not take --{flag}: docs/measuring.md says what it compares. Leave it out."
                )

    def settings(self, text: Text) -> settings.Settings:
        """The checkpoint's settings under the user's, without any relaxed rule."""
        given = self.pick(GENERATION, BEAMS) | text.target_settings(self.options.get("tgt_lang")) | {"do_sample": False}
        return settings.resolve(self.bundle.manifest, given)

    def limit(self, text: Text) -> int:
        """The most tokens in an output."""
        return Rules(self.settings(text), self.bundle.manifest.capacity.output, ()).limit

    def reader(self, text: Text) -> Reader:
        manifest, reading = self.bundle.manifest, map(self.options.get, ("truncate", "src_lang", "tgt_lang"))
        return Reader(text, manifest, manifest.capacity.source, self.options.get("prefix", ""), *reading)

    def sources(self, text: Text) -> list[list[int]]:
        """Each input's token ids. An `InputError` names the first that cannot be used."""
        if not self.texts:
            raise SeqdraftError("The input has no text. Give a file with one item a line.")
        reader = self.reader(text)
        sources = [reader.source(item, index).ids for index, item in enumerate(self.texts)]
        for source in sources:
            text.check_target(source, self.options)
        return [list(source) for source in sources]
