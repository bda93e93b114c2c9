"""Hub ids, revisions and offline use, with the real client against a Hub of our own on this machine."""

import hashlib
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from seqdraft import SeqdraftError, export_bundle
from seqdraft.export.entry import open_bundle
from tests import tiny
from tests.export.checks import fingerprint

MODEL, OLD, NEW = "someone/tiny", "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, (repository, _, rest) = self.server, self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        hub.requests.append(name)
        commit, body = hub.refs.get(revision, revision), b""
        if name in hub.broken:
            status, headers = 418, {}  # an error that the client does not wait to try again
        elif repository != MODEL:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif commit not in hub.commits:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif not (file := hub.commits[commit] / name).is_file():
            status, headers = 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        else:
            body = file.read_bytes()
            status, headers = 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}
        self.send_response(status)
        for header, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(header, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.commits = {OLD: checkpoint("t5"), NEW: checkpoint("t5-gated")}
    server.refs, server.requests, server.broken = {"main": OLD, "v2": NEW}, [], set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    download = partial(huggingface_hub.hf_hub_download, endpoint=f"http://127.0.0.1:{server.server_port}", token=False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("SEQDRAFT_CACHE", str(tmp_path / "cache"))
    yield server
    server.shutdown()
    server.server_close()


def test_a_revision_is_exported_and_recorded(hub, bundle, tmp_path):
    assert fingerprint(export_bundle(MODEL, tmp_path / "bundle")) == fingerprint(bundle("t5"))
    for revision in ("v2", NEW):
        manifest = open_bundle(MODEL, revision=revision).manifest
        assert (manifest.origin.revision, manifest.fingerprint) == (NEW, fingerprint(bundle("t5-gated")))
    with pytest.raises(SeqdraftError, match="no revision v3"):
        open_bundle(MODEL, revision="v3")


def test_a_model_used_before_opens_without_a_request_until_main_is_asked_for(hub, tmp_path):
    first = open_bundle(MODEL)
    hub.refs["main"], hub.requests = NEW, []
    assert open_bundle(MODEL).path == open_bundle(MODEL, revision=OLD).path == first.path
    assert not hub.requests
    assert open_bundle(MODEL, revision="main").manifest.origin.revision == NEW
    assert open_bundle(MODEL).manifest.origin.revision == NEW


def test_offline_exports_what_was_downloaded_and_names_what_was_not(hub, monkeypatch, tmp_path):
    online = export_bundle(MODEL, tmp_path / "online")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests = []
    assert open_bundle(MODEL).manifest.fingerprint == fingerprint(online)
    with pytest.raises(SeqdraftError, match=r"someone/other.*HF_HUB_OFFLINE"):
        open_bundle("someone/other")
    next((tmp_path / "hub").glob("*/snapshots/*/model.safetensors")).unlink()
    with pytest.raises(SeqdraftError, match=r"no model\.safetensors.*HF_HUB_OFFLINE"):
        export_bundle(MODEL, tmp_path / "offline")
    assert not hub.requests


def test_a_failed_request_is_not_taken_for_a_missing_file(hub, tmp_path):
    hub.commits[OLD] = tiny.save(tmp_path / "model", "t5", generation={"no_repeat_ngram_size": 2})
    hub.broken = {"generation_config.json"}
    with pytest.raises(SeqdraftError, match=r"could not be reached for its generation_config\.json"):
        open_bundle(MODEL)
    hub.broken = set()
    assert open_bundle(MODEL).manifest.generation["no_repeat_ngram_size"] == 2


def test_a_name_that_is_nowhere(hub, tmp_path):
    with pytest.raises(SeqdraftError, match=r"someone/other is neither a folder.*hf auth login"):
        open_bundle("someone/other")
    hub.requests = []
    for name in ("./models/t5", "", tmp_path / "gone"):
        with pytest.raises(SeqdraftError, match="There is no folder"):
            open_bundle(name)
    assert not hub.requests
