import json
import re

import openai
import pytest

from tests import tiny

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
        ({"temperature": 0, "top_p": 0.5}, {}),
        ({"temperature": 9.0, "seed": 4}, {"do_sample": True, "temperature": 9.0, "top_k": 0, "seed": 4}),
        (
            {"temperature": 3.0, "top_p": 0.8, "seed": 1, "extra_body": {"top_k": 5}},
            {"do_sample": True, "temperature": 3.0, "top_p": 0.8, "top_k": 5, "seed": 1},
        ),
        ({"extra_body": {"num_beams": 3, "truncate": 4}}, {"num_beams": 3, "truncate": 4}),
        ({"n": 1, "best_of": 1, "echo": False, "stop": [], "frequency_penalty": 0.0, "logprobs": None}, {}),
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
    assert server.ask("/v1/chat/completions", {})[0] == 404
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
    ({"prompt": "ban", "max_tokens": 49}, 400, "^max_tokens is 49"),
    ({"prompt": "ban", "temperature": "hot"}, 400, "temperature"),
    ({"prompt": "ban", "top_p": 0.5}, 400, "top_p needs a temperature"),
    ({"prompt": "ban", "stop": ["\n"]}, 400, "stop is not supported"),
    ({"prompt": "ban", "logprobs": 0}, 400, "logprobs is not supported"),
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
