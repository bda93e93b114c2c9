import json
import re
import time
from dataclasses import fields

import pytest

import seqdraft
from seqdraft import Result
from seqdraft.cli.flags import DecodingFlags, as_arguments, as_flag
from seqdraft.cli.items import windows
from seqdraft.cli.results import json_line, plain_line
from seqdraft.errors import Option
from seqdraft.lines import Line
from seqdraft.runtime.settings.options import FIELDS, INPUT_OPTIONS
from tests import tiny
from tests.cli.running import FAST, child, run, write_lines

TEXTS = tiny.sentences(6)
TYPED = "\n".join(TEXTS).encode()


@pytest.fixture
def generate(bundle):
    return lambda *flags, stdin=TYPED: run("generate", bundle("t5"), *FAST, *flags, stdin=stdin)


def records(ran):
    assert ran.status == 0, ran.err
    return [json.loads(line) for line in ran.out.splitlines()]


def test_a_checkpoint_gives_transformers_text_line_for_line(checkpoint):
    texts = tiny.sentences(20)
    tokenizer = tiny.load(str(checkpoint("t5")))[1]
    expected = [
        tokenizer.decode(ids, skip_special_tokens=True)
        for ids in tiny.oracle(checkpoint("t5"), texts, "ban ", max_new_tokens=8)
    ]
    assert len(set(expected)) > 10
    texts[3:3], expected[3:3] = ["", " \t"], ["", ""]
    flags = ("--prefix", "ban ", "--max-new-tokens", 8, "--batch-size", 2, "--threads", 1)
    ran = run("generate", checkpoint("t5"), *flags, stdin="\r\n".join(texts).encode("utf-16"))
    assert (ran.status, ran.out.split("\n")) == (0, [*expected, ""])
    assert re.search(
        r"22 lines, \d+ tokens in .* s on \S+ \(fp32\): [\d.]+ tokens per step, with outputs cut off", ran.err
    )


def test_every_option_has_a_flag():
    own = {"logprobs", "trace", "num_return_sequences", "guess"}  # generate's, since they change what is written
    assert {*FIELDS, *INPUT_OPTIONS} - own <= {field.name for field in fields(DecodingFlags)}


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--do-sample --seed 3 --temperature 2", {"do_sample": True, "seed": 3, "temperature": 2}),
        ("--no-repeat-ngram-size 1 --min-new-tokens 20", {"no_repeat_ngram_size": 1, "min_new_tokens": 20}),
        ("--suppress-tokens 1,4,5 --bad-words-ids 6,7", {"suppress_tokens": [1, 4, 5], "bad_words_ids": [[6, 7]]}),
        ("--target-prefix ban --unset eos-token-id", {"target_prefix": "ban", "eos_token_id": None}),
        ("--sequence-bias 5=30 --sequence-bias 5,8=60", {"sequence_bias": [[[5], 30.0], [[5, 8], 60.0]]}),
        ("--encoder-repetition-penalty 3", {"encoder_repetition_penalty": 3.0}),
        ("--exponential-decay-length-penalty 1,2", {"exponential_decay_length_penalty": (1, 2.0)}),
        ("--accept-top 9", {"accept_top": 9}),
        ("--stop-strings a --stop-strings o", {"stop_strings": ["a", "o"]}),
        ("--forced-decoder-ids 1=5,3=8", {"forced_decoder_ids": [[1, 5], [3, 8]]}),
        (
            "--do-sample --seed 1 --min-p 0.1 --typical-p 0.5",
            {"do_sample": True, "seed": 1, "min_p": 0.1, "typical_p": 0.5},
        ),
    ],
)
def test_flags_reach_the_library(generate, generator, flags, options):
    expected = generator("t5").generate(TEXTS, drafter="input", block_size=4, **options)
    assert tiny.ids(expected) != tiny.ids(generator("t5").generate(TEXTS, drafter="none"))
    ran = generate("--jsonl", *flags.split())
    assert [record["token_ids"] for record in records(ran)] == tiny.ids(expected)
    assert ("lossy" in ran.err) == ("accept_top" in options)


def test_flags_with_several_parts(generate):
    flags = {"sequence_bias": ["5=9", "5,6=-inf"], "exponential_decay_length_penalty": "1,1.5"}
    assert DecodingFlags(**flags).options() == {
        "sequence_bias": [[[5], 9], [[5, 6], -float("inf")]],
        "exponential_decay_length_penalty": (1, 1.5),
    }
    assert generate(*as_arguments(flags)).status == 0


def test_n_best_and_logprobs(bundle, generator):
    options = {"num_beams": 3, "num_return_sequences": 2, "logprobs": True, "early_stopping": True}
    flags = "--num-beams 3 --num-return-sequences 2 --logprobs --early-stopping true --jsonl --threads 1"
    ran = run("generate", bundle("t5"), *flags.split(), stdin=TYPED)
    for record, result in zip(records(ran), generator("t5").generate(TEXTS, **options), strict=True):
        assert [found["token_ids"] for found in record["hypotheses"]] == tiny.ids(result.hypotheses)
        assert record["logprobs"] == pytest.approx(result.logprobs, abs=1e-4)
        assert record["score"] == pytest.approx(result.score, abs=1e-4)


def test_json_lines_keep_their_fields_and_bring_guesses_and_prefixes(generate, generator):
    results = generator("t5").generate(TEXTS, drafter="input", block_size=4)
    result, text = max(zip(results, TEXTS, strict=True), key=lambda pair: pair[0].steps)
    given = [{"id": "é\ud800", "text": text, "old": result.text}, {"text": text, "start": "tur tor"}]
    stdin = "\n\n".join(map(json.dumps, given)).encode()
    flags = ("--jsonl", "--field", "text", "--guess-field", "old", "--target-prefix-field", "start")
    guessed, blank, forced = records(generate(*flags, stdin=stdin))
    assert (guessed["id"], guessed["input_text"], guessed["text"]) == ("é\ud800", text, result.text)
    assert guessed["steps"] < result.steps
    assert (blank["text"], blank["finish_reason"]) == ("", "blank")
    assert forced["text"].startswith("tur tor")


def test_a_line_break_in_the_text_keeps_one_line():
    result = Result(text="é\r\nb\u2028c\x85d\n", token_ids=[1], steps=1, finish_reason="stop", logprobs=[-float("inf")])
    assert plain_line(Line(1, "a"), result).decode() == "é b c d \n"
    (line,) = json_line(Line(1, "a", {"text": 1, "input_text": 2}), result).decode().splitlines()
    record = json.loads(line)
    assert (record["text"], record["logprobs"]) == (result.text, [None])
    assert (record["input_text"], record["input_input_text"]) == (2, 1)


def test_cuts_are_reported_even_when_quiet(generate):
    ran = generate(
        "-q", "--truncate", 4, "--min-new-tokens", 2, "--max-new-tokens", 2, stdin=b"ban\n" * 6 + b"ban " * 9
    )
    assert "Output cut off at the length limit on lines 1, 2, 3, 4, 5 and 2 more." in ran.err
    assert "Source cut by --truncate on line 7." in ran.err
    assert "tokens per step" not in ran.err


def test_the_trace_spells_the_output_and_shows_rejections(generate):
    ran = generate("--trace")
    assert ran.out == generate().out
    assert "[-" in ran.err
    for shown, text in zip(re.split(r"Line \d+: .*\n", ran.err)[1:], ran.out.splitlines(), strict=True):
        rows = "".join(re.findall(r"^ +\d+  (.*)$", shown, re.MULTILINE))
        assert re.sub(r"\[-.*?-]|\{\+|\+}|<.*?>", "", rows).split() == text.split()


def test_a_terminal_gets_colours_and_a_bar(generate, bundle, tmp_path, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "200"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("NO_COLOR", raising=False)
    # The console learns of its colours when it is imported.
    with child("generate", bundle("t5"), *FAST, "--trace", "-i", write_lines(tmp_path / "in", TEXTS)) as process:
        out, err = (stream.decode() for stream in process.communicate(timeout=120))
    assert all(part in err for part in ("\x1b[9;31m", "\x1b[1;34m", "Generating", "6/6"))
    assert "[-" not in err
    monkeypatch.undo()
    assert out == generate().out


def test_a_stream_is_answered_up_to_its_bad_line(generate):
    for bad, reason in ((b"ban " * 99 + b"ban", r"101 tokens, .* 64 tokens.*--truncate"), (b"\xff\xff", "--encoding")):
        ran = generate(stdin=b"ban\n\n" + bad + b"\nban\n")
        assert (ran.status, ran.out.count("\n")) == (1, 2)
        assert re.search(f"Line 3 of standard input: .*{reason}", ran.err)


def test_a_file_is_checked_before_any_work(generate, tmp_path):
    path = write_lines(tmp_path / "in", [*TEXTS * 5, "ban " * 2_500_000])
    started = time.process_time()
    ran = generate("-i", path, "--batch-size", 1)
    assert time.process_time() - started < 10
    assert (ran.status, ran.out) == (1, "")
    assert re.search(r"Line 31 of .*10,000,000 characters.*limit is 64.*--truncate", ran.err)
    path.unlink()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sequence-bias 5", "--sequence-bias takes token ids and a bias"),
        ("--num-beams many", "--num-beams takes a whole number or checkpoint"),
        ("--max-new-tokens 999", "--max-new-tokens is 999"),
        ("--batch-size 0", "--batch-size must be"),
        ("--suppress-tokens x", "--suppress-tokens takes token ids"),
        ("--logprobs", "--logprobs needs --jsonl"),
        ("--guess-field a", "--guess-field needs JSON Lines"),
        ("--field a --target-prefix-field b --target-prefix c", "cannot be combined"),
        ("--seed 1 --unset seed", "both set and unset"),
        ("--unset texts", "--unset takes a generation setting"),
        ("--drafter imput", "imput"),
        ("-i absent.txt", "Could not read absent.txt"),
        ("-o absent/out.txt", "does not exist"),
        ("-o .", "is a folder"),
        ("--resume", "--resume needs regular files"),
    ],
)
def test_mistakes_get_one_message_even_without_input(generate, flags, message):
    ran = generate("-q", *flags.split(), stdin=b"")
    assert (ran.status, ran.out, ran.err.count("\n")) == (1, "", 0)
    assert message in ran.err


def test_options_are_spelt_as_flags(generate):
    options = [Option("top_k"), Option("min_p", None), Option("do_sample", False), Option("prefix", "a: ")]
    assert list(map(as_flag, options)) == ["--top-k", "--unset min-p", "--no-do-sample", "--prefix 'a: '"]
    ran = generate("--top-p", 0.5)
    assert ran.status == 0
    assert re.search("--top-p .*--do-sample", ran.err)
    assert "read top_k" in generate("-i", "top_k").err


def test_int8_is_not_called_lossless(bundle):
    ran = run("generate", bundle("t5", "int8"), *FAST, stdin=TYPED)
    assert "equal to plain int8 decoding" in ran.err
    assert "lossless" not in ran.err


def test_the_checkpoints_own_beams(bundle):
    assert DecodingFlags(num_beams="checkpoint").options() == {"num_beams": "checkpoint"}
    assert run("generate", bundle("t5"), "--num-beams", "checkpoint", stdin=TYPED).status == 0


def test_an_argument_that_an_ascii_locale_left_undecoded():
    assert DecodingFlags(prefix="é".encode().decode("ascii", "surrogateescape")).options() == {"prefix": "é"}


def test_windows_are_bounded_in_lines_and_characters():
    assert [len(window) for window in windows([Line(1, "a")] * 40, 2)] == [16, 16, 8]
    assert [len(window) for window in windows([Line(1, "a" * 9000)] * 5, 2)] == [2, 2, 1]


def test_version_and_help():
    assert run("--version") == (0, f"seqdraft {seqdraft.__version__}\n", "")
    assert "lossy" in run("generate", "--help").out


def test_help_does_not_load_onnx_runtime():
    out, err = child("--help", before="import sys; sys.modules['onnxruntime'] = None").communicate()
    assert b"check-gpu" in out, err
