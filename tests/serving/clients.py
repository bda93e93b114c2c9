"""A server as its users see it: through the openai client, and through plain HTTP."""

import http.client
import json
from contextlib import closing

import openai
from prometheus_client.parser import text_string_to_metric_families


class Site:
    def __init__(self, port, key=None):
        self.port, self.key = port, key
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key=key or "unused",
            max_retries=0,
            timeout=120,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()

    def complete(self, prompt, **parameters):
        return self.client.completions.create(**{"model": "tiny", "prompt": prompt} | parameters)

    def chat(self, *messages, **parameters):
        messages = [{"role": "user", "content": each} if isinstance(each, str) else each for each in messages]
        return self.client.chat.completions.create(model="tiny", messages=messages, **parameters)

    def text(self, prompt, **parameters):
        return self.complete(prompt, **parameters).choices[0].text

    def send(self, path, body=None, headers=None, method=None):
        """-> the open connection, with the response still to be read"""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        if headers is None:
            headers = {"authorization": f"Bearer {self.key}"} if self.key else {}
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def ask(self, path, body=None, headers=None):
        """-> status, text"""
        with closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def samples(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        every = [sample for family in families for sample in family.samples]
        return [sample for sample in every if sample.name == name and labels.items() <= sample.labels.items()]

    def metric(self, name, **labels):
        return sum(sample.value for sample in self.samples(name, **labels))


def edited(source, edits):
    """The source after an answer's edits."""
    for edit in reversed(edits):
        assert source[edit["start"] : edit["end"]] == edit["old"]
        source = source[: edit["start"]] + edit["new"] + source[edit["end"] :]
    return source
