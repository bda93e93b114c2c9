"""Flags that several commands share. A command takes a whole group as one parameter."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import asdict, dataclass, is_dataclass
from functools import wraps
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, get_args

from typer import Argument, Option

from seqdraft import errors
from seqdraft.bundle.folder import Bundle
from seqdraft.errors import InputError, OptionError
from seqdraft.generator import Generator
from seqdraft.lines import Line, line_error, read_lines
from seqdraft.runtime.settings.options import FIELDS
from seqdraft.runtime.settings.unsupported import UNSUPPORTED, UNSUPPORTED_SAMPLING

if TYPE_CHECKING:
    from seqdraft.evaluation.tasks import Task


def _task_of(bundle: Bundle) -> "Task":
    from seqdraft.evaluation.tasks import task_of  # only the commands that measure wait for this import

    return task_of(bundle)


class Factories(NamedTuple):
    """How the commands open a model, and find the oracle and the benchmark for it. `main` takes others."""

    generator: Callable[..., Generator] = Generator
    task: Callable[[Bundle], "Task"] = _task_of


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
    device: Annotated[str, loading("auto, cpu, cpu-onnx, cuda[:N], cuda-onnx, cuda-portable or tensorrt.")] = "auto"
    precision: Annotated[str | None, loading("fp32, fp16, bf16 or int8. By default the bundle's.")] = None
    threads: Annotated[int | None, loading("CPU threads. By default one for each core.")] = None
    revision: Annotated[str | None, loading("A branch, tag or commit of a Hub model.")] = None
    max_cache_bytes: Annotated[int | None, loading("A cap on the attention caches, drafters' too.")] = None

    def open(self, factories: Factories) -> Generator:
        return factories.generator(**asdict(self))


@dataclass
class InputFlags:
    input: Annotated[Path | None, reading("One item a line. By default standard input.", "--input", "-i")] = None
    field: Annotated[str | None, reading("The field of JSON Lines, or the column of a table, to read.")] = None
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
            raise line_error(self.input, lines[error.index].number, *error.parts) from error


@dataclass
class DecodingFlags:
    """The options of `Generator.generate`. One that is not given is left to the checkpoint."""

    prefix: Annotated[str | None, texts("Text put before each source, such as a task. By default the bundle's.")] = None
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
    stop_strings: Annotated[list[str] | None, lengths("End an output once it has this text. Repeatable.")] = None
    max_time: Annotated[float | None, lengths("Seconds after which a window's outputs are cut off.")] = None
    exponential_decay_length_penalty: Annotated[
        str | None, lengths("Favour ending after START tokens, more by FACTOR each token.", metavar="START,FACTOR")
    ] = None

    repetition_penalty: Annotated[float | None, constraints("Above 1, makes repeating a token less likely.")] = None
    encoder_repetition_penalty: Annotated[float | None, constraints("Above 1, favours the source's tokens.")] = None
    sequence_bias: Annotated[
        list[str] | None, constraints("Add to a sequence's score, as 5,8=-2.5. Repeatable.", metavar="IDS=BIAS")
    ] = None
    forced_decoder_ids: Annotated[str | None, constraints("Tokens at places, as 1=5,2=8.", metavar="PLACE=ID")] = None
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
    min_p: Annotated[float | None, sampling("Sample among tokens with this share of the best's probability.")] = None
    typical_p: Annotated[float | None, sampling("Sample among the most typical tokens with this probability.")] = None
    seed: Annotated[int | None, sampling("Makes samples repeatable.")] = None

    num_beams: Annotated[str | None, beams("Beams: by default the checkpoint's; 1 for greedy.", metavar="N")] = None
    length_penalty: Annotated[float | None, beams("Higher values favour longer outputs.")] = None
    early_stopping: Annotated[str | None, beams("true, false or never, as in transformers.")] = None
    renormalize_logits: Annotated[bool | None, beams("Normalise after the constraints.", "--renormalize-logits")] = None

    accept_top: Annotated[int | None, lossy("Keep a drafted token that is among this many of the best.")] = None
    accept_tolerance: Annotated[float | None, lossy("...and within this log-probability of the best.")] = None
    accept_distance: Annotated[int | None, lossy("Keep a drafted token whose id is this near the best.")] = None
    accept_min_block: Annotated[int | None, lossy("Keep at least this many tokens in a step.")] = None

    def options(self, also: Sequence[str] = ()) -> dict[str, Any]:
        """The keyword arguments for `Generator.generate` that were given. `also` are other names for --unset."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        for name, (parse, form) in PARSED.items():
            try:
                given |= {name: parse(given[name])} if name in given else {}
            except ValueError as error:
                raise OptionError(f"{flag(name)} takes {form}, not {given[name]!r}.") from error
        for name in given.keys() & {"prefix", "target_prefix"}:
            given[name] = typed(name, given[name])
        if self.stop_strings:
            given["stop_strings"] = [typed("stop_strings", text) for text in self.stop_strings]
        for name in (name.replace("-", "_") for name in given.pop("unset", ())):
            if name not in {*FIELDS, *UNSUPPORTED, *UNSUPPORTED_SAMPLING, *also}:
                raise OptionError(f"--unset takes a generation setting, such as min-length, not {name!r}.")
            if given.get(name) is not None:
                raise OptionError(f"{flag(name)} is both set and unset. Leave one out.")
            given[name] = None
        return given


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def as_flag(option: errors.Option) -> str:
    """An option that a message names, as one would type it."""
    if option.value is None:
        return f"--unset {option.name.replace('_', '-')}"
    if option.value is ... or option.value is True:
        return flag(option.name)
    return flag(f"no_{option.name}") if option.value is False else f"{flag(option.name)} {quote(str(option.value))}"


def as_arguments(values: Mapping[str, Any]) -> list[str]:
    """The words that set these fields of a group of flags."""
    words = []
    for name, given in values.items():
        for value in given if isinstance(given, list) else [] if given is None else [given]:
            words += [flag(name if value else f"no_{name}")] if isinstance(value, bool) else [flag(name), str(value)]
    return words


def typed(name: str, text: str) -> str:
    """Under an ASCII locale, Python leaves an argument's other bytes undecoded."""
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError as error:
        raise OptionError(f"{flag(name)} is not valid UTF-8. Set the terminal's locale to match its text.") from error


def _ids(text: str) -> list[int]:
    return [int(token) for token in text.replace(",", " ").split()]


def _biases(entries: list[str]) -> list[list[Any]]:
    return [[_ids(ids), float(bias)] for ids, bias in (entry.split("=") for entry in entries)]


def _places(text: str) -> list[list[int]]:
    return [[int(place), int(token)] for place, token in (pair.split("=") for pair in text.replace(",", " ").split())]


def _decay(text: str) -> tuple[int, float]:
    start, factor = text.split(",")
    return int(start), float(factor)


IDS = _ids, "token ids, as in 5,8"
PARSED: dict[str, tuple[Callable[[Any], Any], str]] = {  # how to read each flag that is not a plain value, and its form
    "suppress_tokens": IDS,
    "begin_suppress_tokens": IDS,
    "eos_token_id": IDS,
    "bad_words_ids": (lambda words: list(map(_ids, words)), IDS[1]),
    "sequence_bias": (_biases, "token ids and a bias, as in 5,8=-2.5"),
    "forced_decoder_ids": (_places, "places and token ids, as in 1=5,2=8"),
    "exponential_decay_length_penalty": (_decay, "a start and a factor, as in 20,1.05"),
    "num_beams": (lambda text: text if text == "checkpoint" else int(text), "a whole number or checkpoint"),
    "early_stopping": (lambda text: {"true": True, "false": False}.get(text.lower(), text), ""),
}


def _hidden(parameter: inspect.Parameter) -> inspect.Parameter:
    kind, option = get_args(parameter.annotation)
    (option := copy(option)).hidden = True
    return parameter.replace(annotation=Annotated[kind, option])


def flatten(command: Callable[..., None], factories: Factories) -> Callable[..., None]:
    """Show typer each field of a dataclass parameter as a flag, and hand the command the dataclass.

    The fields that a group lists in `HIDDEN` are left out of the help. A `Factories` parameter gets `factories`.
    """
    groups: dict[str, Any] = {}
    given = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if parameter.annotation is Factories:
            given[name] = factories
        elif is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            hidden, fields = getattr(groups[name], "HIDDEN", ()), inspect.signature(groups[name]).parameters.values()
            parameters += [_hidden(field) if field.name in hidden else field for field in fields]
        else:
            parameters.append(parameter)

    @wraps(command)
    def flat(**flags: Any) -> None:
        built = {
            name: group(**{field: flags.pop(field) for field in inspect.signature(group).parameters})
            for name, group in groups.items()
        }
        command(**given, **built, **flags)

    flat.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])  # type: ignore[attr-defined]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat
