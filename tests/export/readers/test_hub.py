"""Hub ids, revisions and offline use, with the real client against a Hub of our own on this machine."""

import hashlib
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

from seqdraft import Generator, SeqdraftError, export_bundle
from seqdraft.bundle.folder import Bundle
from seqdraft.export.entry import open_bundle
from tests import tiny
from tests.cli.running import run
from tests.export.checks import TEXTS, fingerprint
from tests.test_released_formats import RELEASED

MODEL, OLD, NEW = "someone/tiny", "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, (repository, _, rest) = self.server, self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        hub.requests.append(name)
        commit, body = hub.refs.get(revision, revision), b""
        if name in hub.broken:
            status, headers = hub.broken[name], {}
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
    server.refs, server.requests, server.broken = {"main": OLD, "v2": NEW}, [], {}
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


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer_config.json", "added_tokens.json"])
@pytest.mark.parametrize("status", [401, 403, 418])  # the client does not wait to try these again
def test_a_failed_request_is_not_taken_for_a_missing_file(name, status, hub, tmp_path):
    hub.commits[OLD] = tiny.save(tmp_path / "model", "t5", generation={"no_repeat_ngram_size": 2})
    hub.broken = {name: status}
    with pytest.raises(SeqdraftError, match=name):
        open_bundle(MODEL)
    hub.broken = {}
    assert open_bundle(MODEL).manifest.generation["no_repeat_ngram_size"] == 2


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer_config.json"])
def test_nor_is_one_that_a_partial_cache_lacks(name, hub, monkeypatch, tmp_path):
    export_bundle(MODEL, tmp_path / "online")
    next((tmp_path / "hub").glob(f"*/snapshots/*/{name}")).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SeqdraftError, match=f"no {name}.*HF_HUB_OFFLINE.*{OLD}"):
        open_bundle(MODEL)


@pytest.mark.parametrize("record", ["a mirror's 404", "the list of files"])
def test_offline_knows_what_is_absent_from_other_records(record, hub, bundle, monkeypatch, tmp_path):
    hub.broken = {"added_tokens.json": 404} if "404" in record else {}
    export_bundle(MODEL, tmp_path / "online")
    if not hub.broken:  # as `hf download` leaves the cache
        shutil.rmtree((root := next((tmp_path / "hub").glob("models--*"))) / ".no_exist")
        files = {file.name: TreeCacheEntry(size=1, blob_id=OLD) for file in hub.commits[OLD].iterdir()}
        write_tree_cache(str(root), OLD, files)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_bundle(MODEL).manifest.fingerprint == fingerprint(bundle("t5"))


def test_the_model_card_names_the_source_and_its_licence(hub, tmp_path):
    hub.commits[OLD] = tiny.save(tmp_path / "model", "t5")
    (tmp_path / "model" / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n# Tiny")
    card = huggingface_hub.ModelCard.load(export_bundle(MODEL, tmp_path / "bundle", precision="int8") / "README.md")
    assert (card.data.license, card.data.base_model) == ("cc-by-nc-4.0", MODEL)
    assert all(fact in card.text for fact in (OLD, "cc-by-nc-4.0", "int8"))


def test_a_bundle_opens_by_its_id_with_its_drafters(hub, bundle, monkeypatch, tmp_path):
    hub.commits = {OLD: export_bundle(RELEASED, tmp_path / "shipped"), NEW: bundle("bart")}
    with Generator(hub.commits[OLD], "cpu", threads=1) as local:
        expected, drafters = local.generate(TEXTS, max_new_tokens=8), local.drafters
    assert {"ar", "nar", "blockwise"} < set(drafters)
    with Generator(MODEL, "cpu", threads=1) as generator:
        assert generator.drafters == drafters
        assert tiny.ids(generator.generate(TEXTS, drafter="nar", max_new_tokens=8)) == tiny.ids(expected)
    hub.requests = []
    ran = run("generate", MODEL, "--device", "cpu", "--max-new-tokens", 8, stdin=TEXTS[0].encode())
    assert (ran.out, hub.requests) == (expected[0].text + "\n", [])
    assert open_bundle(MODEL, "int8", "v2").manifest.fingerprint == fingerprint(bundle("bart"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert run("export", MODEL, "-o", tmp_path / "copy").status == 0
    assert Bundle.open(tmp_path / "copy").manifest == Bundle.open(hub.commits[OLD]).manifest


@pytest.mark.parametrize("name", ["weights.safetensors", "drafters/ar/model.safetensors"])
def test_a_bundle_that_was_uploaded_in_part_is_not_kept(name, hub, tmp_path):
    hub.commits[OLD] = shutil.copytree(RELEASED, tmp_path / "shipped")
    (hub.commits[OLD] / name).unlink()
    with pytest.raises(SeqdraftError, match=f"has no {name}. Upload the whole"):
        open_bundle(MODEL)
    assert not (tmp_path / "cache" / "bundles").exists()


def test_a_name_that_is_nowhere(hub, tmp_path):
    with pytest.raises(SeqdraftError, match=r"someone/other is neither a folder.*hf auth login"):
        open_bundle("someone/other")
    hub.requests = []
    for name in ("./models/t5", "", tmp_path / "gone"):
        with pytest.raises(SeqdraftError, match="There is no folder"):
            open_bundle(name)
    assert not hub.requests
