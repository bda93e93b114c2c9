"""The inputs and settings that every system in a measurement is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from seqdraft.bundle.folder import Bundle
from seqdraft.errors import Option, OptionError, SeqdraftError
from seqdraft.runtime.processors.logits import LogitsProcessors
from seqdraft.runtime.request.inputs import Reader
from seqdraft.runtime.settings.groups import Acceptance, Beams, Constraints, Lengths, Settings, Stopping
from seqdraft.runtime.settings.options import resolve
from seqdraft.runtime.settings.unsupported import UNSUPPORTED
from seqdraft.runtime.text.tokenizer import Text

READING = ("prefix", "truncate", "src_lang", "tgt_lang")
SCHEDULING = ("block_size", "batch_size", "batch_tokens")
GROUPS = (Lengths, Constraints, Stopping)
GENERATION = (*(name for group in GROUPS for name in group.__struct_fields__), *UNSUPPORTED)
UNMATCHED = ("forced_decoder_ids", "stop_strings", "max_time")  # no peer repeats them, so they may only be unset
BEAMS = Beams.__struct_fields__
RELAXED = Acceptance.__struct_fields__
VARIABLE = ("block_size", *RELAXED)  # what a variant may set, beside its drafter
NO_TEXT = "The input has no text. Give a file with one item a line."


@dataclass(frozen=True)
class Workload:
    bundle: Bundle
    texts: Sequence[str]
    options: Mapping[str, Any]  # of `Generator.generate`

    @property
    def prefix(self) -> str:
        given = self.options.get("prefix")
        return self.bundle.manifest.prefix if given is None else given

    def pick(self, *groups: Sequence[str]) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if any(name in group for group in groups)}

    def greedy_options(self) -> dict[str, Any]:
        """For exact greedy decoding, even where the checkpoint asks for beams or sampling."""
        fixed = {"num_beams": 1, "do_sample": False, "warn_unknown": False}  # a warning would come with every call
        return self.pick(READING, SCHEDULING, GENERATION) | fixed

    def search_options(self, beams: int) -> dict[str, Any]:
        """For exact decoding with this many beams."""
        return self.greedy_options() | (self.pick(BEAMS) | {"num_beams": beams} if beams > 1 else {})

    def allow(self, command: str, *groups: Sequence[str]) -> None:
        """Refuse the options that would make the outputs impossible to compare."""
        comparable = self.pick(READING, SCHEDULING, GENERATION, *groups).keys() - UNMATCHED
        for name in sorted(self.options.keys() - comparable):
            if self.options[name] not in (None, False):
                advice = ": docs/measuring.md says what it compares. Leave it out."
                raise OptionError(f"{command} does not take ", Option(name), advice)

    def settings(self, text: Text) -> Settings:
        """The checkpoint's settings under the user's, without any relaxed rule."""
        given = self.pick(GENERATION, BEAMS) | text.target_settings(self.options.get("tgt_lang")) | {"do_sample": False}
        return resolve(self.bundle.manifest, given)

    def limit(self, text: Text) -> int:
        """The most tokens in an output."""
        return LogitsProcessors(self.settings(text), self.bundle.manifest.capacity.output, ()).limit

    def copies(self, limit: int) -> list[str] | None:
        """Each input as the model would copy it, if it can. A tokenizer normalises, so the characters may differ."""
        text = Text(self.bundle)
        return [text.decode(text.encode(item, limit, target=True)[0]) for item in self.texts]

    def reader(self, text: Text) -> Reader:
        manifest, reading = self.bundle.manifest, map(self.options.get, ("truncate", "src_lang", "tgt_lang"))
        return Reader(text, manifest, manifest.capacity.source, self.prefix, *reading)

    def sources(self, text: Text) -> list[list[int]]:
        """Each input's token ids. An `InputError` names the first that cannot be used."""
        if not self.texts:
            raise SeqdraftError(NO_TEXT)
        reader = self.reader(text)
        sources = [reader.source(item, index).ids for index, item in enumerate(self.texts)]
        for source in sources:
            text.check_target(source, self.options)
        return [list(source) for source in sources]
