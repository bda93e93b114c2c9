"""Flags that several commands share. A command takes a whole group as one parameter."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from seqdraft.errors import InputError, OptionError
from seqdraft.generator import Generator
from seqdraft.lines import Line, line_error, read_lines
from seqdraft.runtime.request.options import FIELDS
from seqdraft.runtime.request.unsupported import UNSUPPORTED, UNSUPPORTED_SAMPLING


def panel(title: str) -> Callable[..., Any]:
    """`Option` for the flags under one heading of the help."""
    return lambda text, *names, **settings: Option(*names, help=text, rich_help_panel=title, **settings)


loading, reading, texts = panel("Model"), panel("Input"), panel("Prefixes and languages")
speed, lengths, constraints = panel("Drafting and batching"), panel("Lengths"), panel("Constraints")
sampling, beams = panel("Sampling"), panel("Beam search")
lossy = panel("Relaxed acceptance (lossy: the output may not be the model's own)")


@dataclass
class ModelFlags:
    model: Annotated[str, Argument(help="A bundle, a checkpoint folder or a Hub id.", show_default=False)]
    device: Annotated[str, loading("auto, cpu, cuda or tensorrt, with an index as in cuda:1.")] = "auto"
    precision: Annotated[str | None, loading("fp32, fp16, bf16 or int8. By default the bundle's.")] = None
    threads: Annotated[int | None, loading("CPU threads. By default one for each core.")] = None
    revision: Annotated[str | None, loading("A branch, tag or commit of a Hub model.")] = None
    max_cache_bytes: Annotated[int | None, loading("A cap on the attention caches, and so on the batch.")] = None

    def open(self) -> Generator:
        return Generator(**asdict(self))


@dataclass
class InputFlags:
    input: Annotated[Path | None, reading("One item a line. By default standard input.", "--input", "-i")] = None
    field: Annotated[str | None, reading("Read JSON Lines, and take the text from this field.")] = None
    encoding: Annotated[str | None, reading("The input's encoding. By default UTF-8, or its BOM's.")] = None

    def __post_init__(self) -> None:
        self.input = self.input and self.input.expanduser()  # a shell leaves --input=~/file alone

    def lines(self) -> Iterator[Line]:
        return read_lines(self.input, self.encoding, self.field)

    @contextmanager
    def numbering(self, lines: Sequence[Line]) -> Iterator[None]:
        """Around a call on the texts of `lines`: an `InputError` then names the file's line, not a list index."""
        try:
            yield
        except InputError as error:
            raise line_error(self.input, lines[error.index].number, error.reason) from error


@dataclass
class DecodingFlags:
    """The options of `Generator.generate`. One that is not given is left to the checkpoint."""

    prefix: Annotated[str, texts("Text put before each source, such as a task prefix.", show_default=False)] = ""
    target_prefix: Annotated[str | None, texts("Text that every output must start with.")] = None
    src_lang: Annotated[str | None, texts("The source's language code, for a multilingual model.")] = None
    tgt_lang: Annotated[str | None, texts("The output's language code, for a multilingual model.")] = None

    block_size: Annotated[int | None, speed("Tokens drafted in a step. By default it adapts.")] = None
    batch_size: Annotated[int | None, speed("Inputs decoded together.")] = None
    batch_tokens: Annotated[int | None, speed("The most padded source tokens decoded together.")] = None

    max_new_tokens: Annotated[int | None, lengths("The most tokens in an output.")] = None
    min_new_tokens: Annotated[int | None, lengths("The fewest tokens in an output.")] = None
    max_length: Annotated[int | None, lengths("As --max-new-tokens, but counting the start token.")] = None
    min_length: Annotated[int | None, lengths("As --min-new-tokens, but counting the start token.")] = None
    truncate: Annotated[int | None, lengths("Cut longer sources to this many tokens.")] = None

    repetition_penalty: Annotated[float | None, constraints("Above 1, makes repeating a token less likely.")] = None
    no_repeat_ngram_size: Annotated[int | None, constraints("Never repeat this many tokens in a row.")] = None
    encoder_no_repeat_ngram_size: Annotated[int | None, constraints("Never copy this many source tokens.")] = None
    bad_words_ids: Annotated[list[str] | None, constraints("A banned sequence, as 5,8. Repeatable.", metavar="IDS")] = (
        None
    )
    suppress_tokens: Annotated[str | None, constraints("Token ids never to write, as 5,8.", metavar="IDS")] = None
    begin_suppress_tokens: Annotated[str | None, constraints("Token ids never to start with.", metavar="IDS")] = None
    eos_token_id: Annotated[str | None, constraints("Token ids that end an output.", metavar="IDS")] = None
    decoder_start_token_id: Annotated[int | None, constraints("The token that the decoder starts from.")] = None
    forced_bos_token_id: Annotated[int | None, constraints("The first token of every output.")] = None
    forced_eos_token_id: Annotated[int | None, constraints("The last token of an output at the limit.")] = None
    unset: Annotated[list[str] | None, constraints("Ignore a checkpoint's setting. Repeatable.", metavar="NAME")] = None

    do_sample: Annotated[bool | None, sampling("Sample each token.", "--do-sample/--no-do-sample")] = None
    temperature: Annotated[float | None, sampling("Below 1 sharpens the distribution, above 1 flattens it.")] = None
    top_k: Annotated[int | None, sampling("Sample among this many of the likeliest tokens; 0 for all.")] = None
    top_p: Annotated[float | None, sampling("Sample among the likeliest tokens with this much probability.")] = None
    seed: Annotated[int | None, sampling("Makes samples repeatable.")] = None

    num_beams: Annotated[int | None, beams("Beams. One by default, whatever the checkpoint asks.")] = None
    length_penalty: Annotated[float | None, beams("Higher values favour longer outputs.")] = None
    early_stopping: Annotated[str | None, beams("true, false or never, as in transformers.")] = None
    renormalize_logits: Annotated[bool | None, beams("Normalise after the constraints.", "--renormalize-logits")] = None

    accept_top: Annotated[int | None, lossy("Keep a drafted token that is among this many of the best.")] = None
    accept_tolerance: Annotated[float | None, lossy("...and within this log-probability of the best.")] = None
    accept_distance: Annotated[int | None, lossy("Keep a drafted token whose id is this near the best.")] = None
    accept_min_block: Annotated[int | None, lossy("Keep at least this many tokens in a step.")] = None

    def options(self) -> dict[str, Any]:
        """The keyword arguments for `Generator.generate` that were given."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        for name in given.keys() & {"suppress_tokens", "begin_suppress_tokens", "eos_token_id"}:
            given[name] = _ids(name, given[name])
        for name in given.keys() & {"prefix", "target_prefix"}:
            given[name] = _typed(name, given[name])
        if self.bad_words_ids:
            given["bad_words_ids"] = [_ids("bad_words_ids", words) for words in self.bad_words_ids]
        if stopping := self.early_stopping:
            given["early_stopping"] = {"true": True, "false": False}.get(stopping.lower(), stopping)
        for name in (name.replace("-", "_") for name in given.pop("unset", ())):
            if name not in {*FIELDS, *UNSUPPORTED, *UNSUPPORTED_SAMPLING}:
                raise OptionError(f"--unset takes a generation setting, such as min-length, not {name!r}.")
            if given.get(name) is not None:
                raise OptionError(f"{name} is both set and unset. Leave one out.")
            given[name] = None
        return given


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def as_flags(message: str) -> str:
    """The library names options as Python does. Name them as the command line does."""
    names = [field.name for group in (ModelFlags, DecodingFlags) for field in fields(group) if "_" in field.name]
    names += [
        "max_source",
        "max_output",
        "max_block",
        "num_return_sequences",
        "source_dict",
        "target_dict",
        "bpe_codes",
        "fine_tune",
        "own_encoder",
    ]
    message = re.sub(r"\bpass (\w+)=None\b", lambda match: f"pass --unset {match[1].replace('_', '-')}", message)
    return re.sub(rf"(?<![\w/\\'.-])({'|'.join(names)})(=True)?(?![\w/\\'-])", lambda match: flag(match[1]), message)


def _typed(name: str, text: str) -> str:
    """Under an ASCII locale, Python leaves an argument's other bytes undecoded."""
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError as error:
        raise OptionError(f"{flag(name)} is not valid UTF-8. Set the terminal's locale to match its text.") from error


def _ids(name: str, text: str) -> list[int]:
    try:
        return [int(token) for token in text.replace(",", " ").split()]
    except ValueError as error:
        raise OptionError(f"{flag(name)} takes token ids, as in 5,8, not {text!r}.") from error


def flatten(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each field of a dataclass parameter as a flag, and hand the command the dataclass."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def flat(**flags: Any) -> None:
        built = {
            name: group(**{field: flags.pop(field) for field in inspect.signature(group).parameters})
            for name, group in groups.items()
        }
        command(**built, **flags)

    flat.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])  # type: ignore[attr-defined]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat
