import inspect
import json
import re
from collections import Counter
from statistics import fmean

import openai
import pytest

from seqdraft import Generator, export_bundle, generate_document
from seqdraft.serving.parameters import BOOKKEEPING, CHAT, COMMON, COMPLETION, UNSUPPORTED
from tests import tiny
from tests.runtime.support import teacher_forced
from tests.serving.clients import edited

TEXTS = tiny.sentences(8, seed=3)


def test_a_bare_request_is_decoded_as_the_library_would(site, generator):
    server, library = site(), generator("t5")
    results = library.generate(TEXTS)
    assert {result.finish_reason for result in results} == {"stop", "length"}
    assert max(len(result.token_ids) for result in results) > 16  # OpenAI's own default for max_tokens
    for text, result in zip(TEXTS, results, strict=True):
        answer = server.complete(text)
        assert (answer.choices[0].text, answer.choices[0].finish_reason) == (result.text, result.finish_reason)
        assert answer.usage.prompt_tokens == len(library.encode(text))
        assert answer.usage.completion_tokens == len(result.token_ids)


@pytest.mark.parametrize(
    ("parameters", "options"),
    [
        ({"max_tokens": 3}, {"max_new_tokens": 3}),
        ({"max_tokens": 4096}, {}),
        ({"temperature": 0, "top_p": 0.5}, {}),
        ({"temperature": 9.0, "seed": 4}, {"do_sample": True, "temperature": 9.0, "top_k": 0, "seed": 4}),
        (
            {"temperature": 3.0, "top_p": 0.8, "seed": 1, "extra_body": {"top_k": 5}},
            {"do_sample": True, "temperature": 3.0, "top_p": 0.8, "top_k": 5, "seed": 1},
        ),
        ({"extra_body": {"num_beams": 3, "truncate": 4}}, {"num_beams": 3, "truncate": 4}),
        ({"logit_bias": {"9": 4, "1": -100}}, {"sequence_bias": {(9,): 4.0, (1,): -100.0}}),
        (
            {"extra_body": {"prefix": "ban ", "no_repeat_ngram_size": 2, "min_length": 9, "target_prefix": "kin"}},
            {"prefix": "ban ", "no_repeat_ngram_size": 2, "min_length": 9, "target_prefix": "kin"},
        ),
        (
            {
                "n": 1,
                "logit_bias": {},
                "best_of": 1,
                "echo": False,
                "stop": [],
                "frequency_penalty": 0.0,
                "logprobs": None,
            },
            {},
        ),
    ],
)
def test_parameters_reach_the_library(site, generator, parameters, options):
    answer = site().complete(TEXTS, **parameters)
    assert [choice.text for choice in answer.choices] == [r.text for r in generator("t5").generate(TEXTS, **options)]


def test_token_ids_stand_in_for_text(site, generator):
    server, ids = site(), [generator("t5").encode(text) for text in TEXTS[:2]]
    expected = [result.text for result in generator("t5").generate(TEXTS[:2])]
    assert server.text(ids[0]) == expected[0]
    assert [choice.text for choice in server.complete(ids).choices] == expected


def test_several_outputs_are_listed_prompt_by_prompt(site, generator):
    answer = site().complete(TEXTS[:2], n=3, temperature=5, seed=0)
    results = generator("t5").generate(
        TEXTS[:2], num_return_sequences=3, do_sample=True, temperature=5, top_k=0, seed=0
    )
    expected = [each.text for result in results for each in result.hypotheses]
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(expected))
    assert answer.usage.prompt_tokens == sum(len(generator("t5").encode(text)) for text in TEXTS[:2])


def test_the_servers_flags_are_defaults_that_a_request_overrides(site, generator):
    sampling = {"do_sample": True, "temperature": 9.0, "seed": 1}
    server, library = site({"prefix": "ban ", "max_new_tokens": 5, **sampling}), generator("t5")
    assert server.text(TEXTS[0]) == library.generate(TEXTS[0], "ban ", max_new_tokens=5, **sampling).text
    assert (
        server.text(TEXTS[0], temperature=0, max_tokens=9) == library.generate(TEXTS[0], "ban ", max_new_tokens=9).text
    )


def test_a_stream_joins_to_the_whole_text_and_ends_with_its_usage(site, generator):
    server = site()
    for text, result in zip(TEXTS, generator("t5").generate(TEXTS), strict=True):
        *chunks, last = server.complete(text, stream=True, stream_options={"include_usage": True})
        assert "".join(chunk.choices[0].text for chunk in chunks) == result.text
        assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [
            result.finish_reason
        ]
        assert (last.choices, last.usage.completion_tokens) == ([], len(result.token_ids))
    assert server.ask("/v1/completions", {"prompt": TEXTS[0], "stream": True})[1].endswith("\n\ndata: [DONE]\n\n")


def test_the_model_is_listed_under_its_name(site):
    server = site(name="team/tiny")
    assert [model.id for model in server.client.models.list()] == ["team/tiny"]
    assert server.client.models.retrieve("team/tiny").id == "team/tiny"
    with pytest.raises(openai.NotFoundError, match="team/tiny"):
        server.complete("ban", model="other")
    assert server.ask("/v1/embeddings", {})[0] == 404
    assert server.ask("/v1/completions")[0] == 405


REFUSED = [
    (b"", 400, "JSON object"),
    (b"[1]", 400, "JSON object"),
    (b'{"prompt": "\xff"}', 400, "UTF-8"),
    (b'{"prompt": "\\ud800"}', 400, "JSON object"),
    (b'{"prompt":' + b"[" * 15_000, 400, "JSON object"),
    ({}, 400, "prompt"),
    ({"prompt": []}, 400, "prompt"),
    ({"prompt": 3}, 400, "prompt"),
    ({"prompt": ["ban", 3]}, 400, "Prompt 1"),
    ({"prompt": [10**30]}, 400, "ids run from"),
    ({"prompt": ["ban", " ".join(["ban"] * 99)]}, 400, 'Prompt 1: it has 100 tokens.*"truncate": 64'),
    ({"prompt": "ban " * 6000}, 413, "20,000 bytes"),
    ({"prompt": ["ban"] * 65}, 400, "65 outputs"),
    ({"prompt": "ban", "n": 10**12, "temperature": 1}, 400, "outputs"),
    ({"prompt": "ban", "n": 2}, 400, "^n needs a temperature above 0"),
    ({"prompt": "ban", "max_tokens": 0}, 400, "max_tokens"),
    ({"prompt": "ban", "temperature": "hot"}, 400, "temperature"),
    ({"prompt": "ban", "echo": True, "logprobs": 1}, 400, "leave out echo"),
    ({"prompt": "ban", "format": "pdf"}, 400, "format"),
    ({"prompt": "ban", "split": "words"}, 400, "^split is 'words'"),
    ({"prompt": "ban", "field": "text"}, 400, "Add the format"),
    ({"prompt": "a,b\n1,2", "format": "csv", "field": "c"}, 400, "'c'"),
    ({"prompt": "ban", "glossary": "terms.csv"}, 400, "glossary is not valid"),
    ({"prompt": [5, 6], "format": "text"}, 400, "need text"),
    ({"prompt": ["ban", "ban\n" + "ban " * 99], "split": "sentences"}, 400, "^Prompt 1: Line 2"),
    ({"prompt": "ban", "format": "text", "stream": True}, 400, "^stream is for a whole text"),
    ({"prompt": "ban", "split": "chunks", "n": 2, "temperature": 1}, 400, "^n is for a whole text"),
    ({"prompt": "ban", "split": "chunks", "min_length": -1}, 400, "^min_length"),
    ({"prompt": "ban", "suffix": "kin"}, 400, "suffix is not supported"),
    ({"prompt": "ban", "best_of": 2}, 400, "^best_of needs a temperature above 0"),
    ({"prompt": "ban", "best_of": 2, "n": 3, "temperature": 1}, 400, "at least n"),
    ({"prompt": "ban", "presence_penalty": 3}, 400, "^presence_penalty is not valid"),
    ({"prompt": "ban", "stop": [""]}, 400, "^stop="),
    ({"prompt": "ban", "logprobs": 21}, 400, "^logprobs is not valid"),
    ({"prompt": "ban", "logit_bias": {"ban": 1}}, 400, "^logit_bias is not valid"),
    ({"prompt": "ban", "logit_bias": {"64": 1}}, 400, "^logit_bias has the token 64"),
    ({"prompt": "ban", "max_new_tokens": 49}, 400, "^max_new_tokens is 49"),
    ({"prompt": "ban", "max_new_tokens": 4, "max_tokens": 5}, 400, "two names"),
    ({"prompt": "ban", "accept_top": 3}, 400, "no parameter 'accept_top'"),
    ({"prompt": "ban", "target_prefix": 5}, 400, "target_prefix"),
    ({"prompt": "ban", "src_lang": []}, 400, "src_lang"),
    ({"prompt": "ban", "tgt_lang": {}}, 400, "tgt_lang"),
    ({"prompt": "ban", "truncate": "x"}, 400, "truncate"),
    ({"prompt": "ban", "drafter": "some/model"}, 400, "no parameter 'drafter'"),
    ({"prompt": "ban", "tgt_lang": "de"}, 400, "multilingual"),
    ({"prompt": ["ban", "ben"], "stream": True}, 400, "one prompt"),
    ({"prompt": "ban", "num_beams": 2, "stream": True}, 400, "num_beams"),
]


def test_a_bad_request_is_told_the_cause_and_leaves_nothing_behind(site, generator):
    server = site()
    for body, status, cause in REFUSED:
        code, text = server.ask("/v1/completions", body)
        assert code == status, text
        assert re.search(cause, json.loads(text)["error"]["message"]), text
    assert len(server.complete(["ban"] * 64, max_tokens=1).choices) == 64  # the whole queue is free
    assert server.metric("seqdraft_requests_total", status="400") == len(REFUSED) - 1


def test_a_key_guards_all_but_the_health_check(site):
    server = site(api_key="sesame")
    for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": "sesame"}, {"authorization": "Bearer é"}):
        for path, body in (("/v1/completions", {"prompt": "ban"}), ("/v1/models", None), ("/metrics", None)):
            assert server.ask(path, body, headers)[0] == 401
        assert server.ask("/health", None, headers)[0] == 200
    assert server.complete("ban").choices


def test_metrics_count_what_was_generated(site, generator):
    options = {"drafter": "input", "block_size": 4}
    server, results = site(options), generator("t5").generate(TEXTS, **options)
    for text in TEXTS:
        server.complete(text)
    assert server.metric("seqdraft_request_seconds_count") == len(TEXTS)
    assert server.metric("seqdraft_output_tokens_total") == sum(len(result.token_ids) for result in results)
    per_step = sum(len(result.token_ids) / result.steps for result in results)
    assert server.metric("seqdraft_tokens_per_step_sum") == pytest.approx(per_step)


def test_chat_reads_the_last_message(site, generator):
    server, expected = site({"prefix": "ban "}), generator("t5").generate(TEXTS[0], "ban ")
    answer = server.chat(TEXTS[0])
    assert (answer.object, answer.choices[0].message.role) == ("chat.completion", "assistant")
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (
        expected.text,
        expected.finish_reason,
    )
    deltas = [chunk.choices[0].delta for chunk in server.chat(TEXTS[0], stream=True)]
    assert (deltas[0].role, "".join(delta.content for delta in deltas)) == ("assistant", expected.text)
    reply, tool = {"role": "assistant", "content": None}, {"role": "tool", "tool_call_id": "1", "content": "x"}
    answer = server.chat("dan", reply, tool, TEXTS[0], max_completion_tokens=9, max_tokens=99)
    assert answer.choices[0].message.content == generator("t5").generate(TEXTS[0], "ban ", max_new_tokens=9).text
    assert "Earlier turns" in answer.warnings[0]
    for messages in (["dan", reply], [{"role": "user", "content": [{"type": "image_url"}]}], []):
        with pytest.raises(openai.BadRequestError, match="message"):
            server.chat(*messages)


@pytest.mark.parametrize(
    ("name", "flags", "extra", "read"),
    [
        ("t5", {}, {}, "kin "),
        ("t5", {"prefix": "ban "}, {"prefix": ""}, "kin "),
        ("t5", {"prefix": "ban "}, {}, "ban "),
        ("t5", {}, {"prefix": "ban "}, "ban "),
        ("bart", {}, {}, ""),
    ],
)
def test_a_system_message_is_read_only_where_it_can_be_the_instruction(site, generator, name, flags, extra, read):
    system = {"role": "system", "content": [{"type": "text", "text": "kin"}]}
    answer = site(flags, generator(name)).chat(system, TEXTS[0], extra_body=extra)
    assert answer.choices[0].message.content == generator(name).generate(TEXTS[0], read).text
    assert answer.usage.prompt_tokens == len(generator(name).encode(TEXTS[0], read))
    assert ("system message was not read" in str(getattr(answer, "warnings", ""))) == (read != "kin ")


def test_every_parameter_of_the_client_is_known_and_those_that_ask_for_nothing_are_taken(site):
    server, tool = site(), {"type": "function", "function": {"name": "look_up"}}
    for create, own in ((server.client.completions.create, COMPLETION), (server.client.chat.completions.create, CHAT)):
        names = inspect.signature(create).parameters.keys() - {"extra_headers", "extra_query", "extra_body", "timeout"}
        assert names <= {*own, *COMMON, *BOOKKEEPING, *UNSUPPORTED}
    idle = {"metadata": {"team": "a"}, "service_tier": "flex", "safety_identifier": "u", "prompt_cache_key": "k"}
    idle |= {"modalities": ["text"], "parallel_tool_calls": False, "tools": [tool], "tool_choice": "none"}
    idle |= {"reasoning_effort": "none", "store": False, "stream_options": {"include_obfuscation": False}}
    answer = server.chat(TEXTS[0], **idle)
    assert answer.choices[0].message.content == server.text(TEXTS[0]) == server.text(TEXTS[0], extra_body=idle)
    assert not hasattr(answer, "warnings")
    assert "keeps no answers" in server.chat(TEXTS[0], store=True).warnings[0]
    for name, value in {"tools": [tool], "modalities": ["audio"], "web_search_options": {}, "verbosity": "low"}.items():
        with pytest.raises(openai.BadRequestError, match=f"{name} is not supported"):
            server.chat(TEXTS[0], **{name: value})


def test_a_prediction_is_drafted_from_and_never_changes_the_text(site):
    server = site({"drafter": "input", "block_size": 16})
    text, plain = server.text(TEXTS[0]), server.metric("seqdraft_tokens_per_step_sum")
    for content in (text, [{"type": "text", "text": text}], "kin kin"):
        prediction = {"type": "content", "content": content}
        assert server.chat(TEXTS[0], prediction=prediction).choices[0].message.content == text
    assert server.metric("seqdraft_tokens_per_step_sum") > 8 * plain
    answer = site({"drafter": "none"}).chat(TEXTS[0], prediction=prediction)
    assert (answer.choices[0].message.content, "prediction was not used" in answer.warnings[0]) == (text, True)


def test_penalties_count_the_tokens_written_so_far(site, checkpoint):
    def penalise(read, scores):
        for token, count in Counter(read[0, 1:].tolist()).items():
            scores[0, token] -= 0.5 * count + 1.5
        return scores

    server, tokenizer = site({"max_new_tokens": 20}), tiny.load(str(checkpoint("t5")))[1]
    expected = tiny.oracle(checkpoint("t5"), TEXTS, logits_processor=[penalise], max_new_tokens=20)
    texts = [choice.text for choice in server.complete(TEXTS, frequency_penalty=0.5, presence_penalty=1.5).choices]
    assert texts == tokenizer.batch_decode(expected, skip_special_tokens=True)
    assert texts != [choice.text for choice in server.complete(TEXTS).choices]


def test_best_of_keeps_the_likeliest_samples_and_echo_puts_the_prompt_first(site):
    server, sampling = site(), {"temperature": 5, "seed": 0, "max_tokens": 6}
    every = server.complete(TEXTS[0], n=5, logprobs=0, **sampling).choices
    ranked = sorted(every, key=lambda choice: -fmean(choice.logprobs.token_logprobs))
    best = server.complete(TEXTS[0], n=2, best_of=5, **sampling).choices
    assert [(choice.index, choice.text) for choice in best] == [(0, ranked[0].text), (1, ranked[1].text)]
    streamed = "".join(chunk.choices[0].text for chunk in server.complete(TEXTS[0], echo=True, stream=True))
    assert server.text(TEXTS[0], echo=True) == streamed == TEXTS[0] + server.text(TEXTS[0])


def test_a_request_gets_the_checkpoints_beams_unless_it_streams_or_samples(site, generator, tmp_path):
    folder = tiny.save(tmp_path / "checkpoint", "t5", generation={"num_beams": 3})
    with Generator(export_bundle(folder, tmp_path / "bundle", max_output=48), "cpu", threads=1) as model:
        server, library = site(model=model), generator("t5")
        greedy, beams = ([each.text for each in library.generate(TEXTS, num_beams=count)] for count in (1, 3))
        assert [choice.text for choice in server.complete(TEXTS, temperature=0).choices] == beams != greedy
        assert ["".join(each.choices[0].text for each in server.complete(t, stream=True)) for t in TEXTS] == greedy
        assert server.text(TEXTS[0], temperature=2, seed=1) == site().text(TEXTS[0], temperature=2, seed=1)


def test_edits_turn_the_prompt_into_the_text(site):
    server, asked = site(), {"extra_body": {"edits": True}}
    choice = server.complete(TEXTS[0], stop=server.text(TEXTS[0])[12:17], **asked).choices[0]
    assert edited(TEXTS[0], choice.edits) == choice.text != TEXTS[0]
    *_, last = server.chat(TEXTS[0], stream=True, **asked)
    assert edited(TEXTS[0], last.choices[0].edits) == server.text(TEXTS[0])
    assert not hasattr(server.complete(TEXTS[0]).choices[0], "edits")


@pytest.mark.parametrize(
    ("page", "reading"),
    [
        (f"# {TEXTS[0]}\r\n\r\n```\r\nban\r\n```\r\n\r\n- {TEXTS[1]}\r\n", {"format": "markdown"}),
        (f"id,text\n1,{TEXTS[0]}\n2,{TEXTS[1]}\n", {"format": "csv", "field": "text"}),
        (" ".join(f"{text}. Ban" for text in TEXTS * 2), {"split": "sentences"}),
        (f'<html><p title="{TEXTS[0]}">{TEXTS[1]}</p>', {"format": "html", "tgt_lang": "de"}),
        (f"{TEXTS[0]} Pixel", {"glossary": {"Pixel": "Dot"}}),
        ("", {"format": "text"}),
    ],
    ids=["page", "table", "paragraph", "html", "glossary", "nothing"],
)
def test_a_paragraph_or_a_page_is_rewritten_as_the_library_would(site, generator, page, reading):
    server, extra = site({"prefix": "ban "}), reading | {"edits": True}
    expected = generate_document(generator("t5"), page, **reading, prefix="ban ", max_new_tokens=5)
    answer = server.complete([page, page], max_tokens=5, extra_body=extra)
    assert [choice.text for choice in answer.choices] == [expected] * 2
    # A table gains a column for its outputs, and its edits are to the cells that were read.
    in_place = re.sub(",[^,]*,", ",", expected).replace("output", "text") if "field" in reading else expected
    assert edited(page, answer.choices[1].edits) == in_place
    assert (expected != page) == (answer.usage.prompt_tokens > 0) == (answer.usage.completion_tokens > 0) == bool(page)
    assert server.chat(page, max_tokens=5, extra_body=extra).choices[0].message.content == expected


def test_the_text_ends_before_a_stop_string_and_a_stream_never_sends_part_of_one(site, generator):
    server = site({"drafter": "none"})
    text, whole = max(zip(TEXTS, generator("t5").generate(TEXTS), strict=True), key=lambda pair: len(pair[1].text))
    for stop in (whole.text[9:19], [whole.text[5:8] + "?", whole.text[14:16]]):
        expected = whole.text[: whole.text.index(stop if isinstance(stop, str) else stop[1])]
        answer = server.complete(text, stop=stop)
        assert (answer.choices[0].text, answer.choices[0].finish_reason) == (expected, "stop")
        assert answer.usage.completion_tokens < len(whole.token_ids)
        assert "".join(chunk.choices[0].text for chunk in server.complete(text, stop=stop, stream=True)) == expected
    almost = server.complete(text, stop=whole.text[-5:] + "?", stream=True)
    assert "".join(chunk.choices[0].text for chunk in almost) == whole.text


@pytest.mark.parametrize("count", [0, 3])
def test_logprobs_are_the_models_own_in_both_forms(site, generator, checkpoint, count):
    server, options = site({"repetition_penalty": 1.5}), {"max_tokens": 9}
    result = generator("t5").generate(TEXTS[0], repetition_penalty=1.5, max_new_tokens=9)
    every = teacher_forced(checkpoint("t5"), TEXTS[0], result.token_ids)[:-1]
    own = pytest.approx(every[range(len(every)), result.token_ids].tolist(), abs=1e-4)
    best = pytest.approx(every.topk(count).values.flatten().tolist(), abs=1e-4)
    report = server.complete([TEXTS[1], TEXTS[0]], logprobs=count, **options).choices[1].logprobs
    assert ("".join(report.tokens), report.token_logprobs) == (result.text, own)
    assert all(result.text.startswith(token, at) for token, at in zip(report.tokens, report.text_offset, strict=True))
    assert all(count <= len(top) <= count + 1 for top in report.top_logprobs)
    options |= {"logprobs": True, "top_logprobs": count}
    chunks = [chunk.choices[0].logprobs for chunk in server.chat(TEXTS[0], stream=True, **options)]
    streamed = [entry for chunk in chunks if chunk for entry in chunk.content]
    for entries in (server.chat(TEXTS[0], **options).choices[0].logprobs.content, streamed):
        assert [(entry.token, bytes(entry.bytes).decode()) for entry in entries] == [(t, t) for t in report.tokens]
        assert [entry.logprob for entry in entries] == own
        assert [other.logprob for entry in entries for other in entry.top_logprobs] == best


def test_a_client_is_told_of_unknown_text_and_ignored_settings_and_blank_stays_blank(site):
    server = site({"suppress_tokens": [2]})
    answer = server.complete(["ban", "晶 ban", " "], top_p=0.5)
    assert [getattr(choice, "unknown_source", 0) for choice in answer.choices] == [0, 1, 0]
    assert answer.choices[2].text == server.chat("").choices[0].message.content == ""
    assert re.search("top_p is ignored without a temperature.*prompt 1", " ".join(answer.warnings))
    assert [chunk.choices[0].text for chunk in server.complete("", stream=True)] == [""]
    assert not hasattr(server.complete("ban"), "warnings")
