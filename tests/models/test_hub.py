"""The Hub's client library against a small server that speaks the Hub's protocol."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlparse

import pytest
from huggingface_hub import HfApi, constants

from tests.models.cases import edit_json, write_adapter
from tests.random_checkpoint import write_checkpoint
from twinmac.errors import TwinmacError
from twinmac.models.checkpoint import open_checkpoint, read_graph
from twinmac.runtime.source import ModelSource, read_shape

MODEL = "someone/model"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        hub, path = self.server, urlparse(self.path).path
        hub.requests.append(path)
        latest = f"{len(hub.commits):040x}"
        self.commit = next((part for part in path.split("/") if len(part) == 40), latest)
        files = {file.name: file for file in hub.commits[int(self.commit, 16) - 1].iterdir()}
        if f"/{MODEL}/" not in f"{path}/":
            return self.reply(404, error="RepoNotFound")
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": "0"}
                for name, file in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if path.startswith("/api/"):
            return self.reply(200, json.dumps({"id": MODEL, "sha": latest}).encode())
        name = path.rpartition("/")[2]
        if name in hub.gated:
            return self.reply(403, error="GatedRepo")
        if self.command == "GET" and name in hub.on_download:
            hub.on_download.pop(name)()
        return self.reply(200, files[name].read_bytes())

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", self.commit)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = write_checkpoint(tmp_path / "repository", shards=2)
        server.commits = [server.folder]
        server.requests, server.gated, server.on_download = [], [], {}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
        server.shutdown()


def fetched(hub):
    return {path.rpartition("/")[2] for path in hub.requests if "/resolve/" in path}


def test_a_model_is_downloaded_once_and_without_what_it_does_not_need(hub):
    (hub.folder / "chat_template.jinja").write_text("template")
    needed = {path.name for path in hub.folder.iterdir()}
    for name in ("pytorch_model.bin", "consolidated.safetensors", "custom.py"):
        (hub.folder / name).write_text("unused")
    assert open_checkpoint(MODEL).fingerprint == open_checkpoint(hub.folder).fingerprint
    assert fetched(hub) == needed
    hub.requests.clear()
    assert open_checkpoint(MODEL).name == MODEL
    assert not hub.requests


def test_a_graph_costs_only_the_config_and_the_rest_can_follow(hub):
    assert read_graph(MODEL).vocab_size == 300
    assert fetched(hub) == {"config.json"}
    assert open_checkpoint(MODEL).text.chat_template


def test_a_download_that_stopped_carries_on(hub):
    hub.gated = ["model-00002-of-00002.safetensors"]
    with pytest.raises(TwinmacError, match="is gated"):
        open_checkpoint(MODEL)
    hub.gated = []
    assert open_checkpoint(MODEL).fingerprint == open_checkpoint(hub.folder).fingerprint


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    edit_json(hub.folder / "config.json", model_type="mamba")
    with pytest.raises(TwinmacError, match="mamba"):
        open_checkpoint(MODEL)
    assert fetched(hub) == {"config.json"}


def test_pickled_weights_are_refused_unfetched(hub):
    for path in list(hub.folder.glob("model*")):
        path.rename(hub.folder / f"pytorch_{path.stem}.bin")
    with pytest.raises(TwinmacError, match="pickled weights only"):
        open_checkpoint(MODEL)
    assert fetched(hub) == {"config.json"}


def test_a_misspelt_id_is_named(hub):
    with pytest.raises(TwinmacError, match=r"cannot find the model someone/modle.*spelling"):
        open_checkpoint("someone/modle")


def test_offline_only_the_cache_serves(hub, monkeypatch):
    open_checkpoint(MODEL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(MODEL).graph.vocab_size == 300
    with pytest.raises(TwinmacError, match="HF_HUB_OFFLINE"):
        open_checkpoint("someone/other")


def test_a_config_of_an_earlier_commit_is_not_used_with_later_weights(hub, tmp_path):
    read_graph(MODEL)
    hub.commits.append(write_checkpoint(tmp_path / "new", seed=1, rope_theta=70.0))
    assert open_checkpoint(MODEL).fingerprint == open_checkpoint(tmp_path / "new").fingerprint


def test_a_commit_during_a_download_is_not_mixed_in(hub, tmp_path):
    new = write_checkpoint(tmp_path / "new", seed=1, shards=2, chat_template="new")
    hub.on_download["tokenizer.json"] = lambda: hub.commits.append(new)
    assert open_checkpoint(MODEL).fingerprint == open_checkpoint(hub.folder).fingerprint
    assert len(hub.commits) == 2


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("lacking", ["chat_template.jinja", "generation_config.json"])
def test_what_another_tool_left_out_is_fetched(hub, monkeypatch, lacking, listed):
    (hub.folder / "chat_template.jinja").write_text("template")
    edit_json(hub.folder / "generation_config.json", eos_token_id=7)
    if listed:
        HfApi().snapshot_download(MODEL, ignore_patterns=lacking)
    for name in () if listed else {path.name for path in hub.folder.iterdir()} - {lacking}:
        HfApi().hf_hub_download(MODEL, name)
    with monkeypatch.context() as patch, pytest.raises(TwinmacError, match="give the folder"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        open_checkpoint(MODEL)
    assert open_checkpoint(MODEL).fingerprint == open_checkpoint(hub.folder).fingerprint


def test_what_hf_download_left_needs_no_network(hub):
    HfApi().snapshot_download(MODEL)
    hub.requests.clear()
    assert open_checkpoint(MODEL).fingerprint == open_checkpoint(hub.folder).fingerprint
    assert not hub.requests


@pytest.mark.parametrize("downloaded", [True, False])
def test_an_adapter_on_the_hub_finds_its_base(hub, tmp_path, downloaded):
    local = write_adapter(tmp_path, "plain")
    hub.commits[0] = shutil.copytree(local, tmp_path / "published")
    edit_json(
        hub.commits[0] / "adapter_config.json", base_model_name_or_path=str(tmp_path / "base")
    )
    if downloaded:
        HfApi().snapshot_download(MODEL)
    assert read_graph(MODEL) == read_graph(tmp_path / "base")
    assert open_checkpoint(MODEL).fingerprint == open_checkpoint(local).fingerprint
    hub.requests.clear()
    open_checkpoint(MODEL)
    assert not hub.requests


def test_an_adapter_here_finds_its_base_on_the_hub(hub, tmp_path):
    local = write_adapter(tmp_path, "plain")
    expected = open_checkpoint(local).fingerprint
    edit_json(local / "adapter_config.json", base_model_name_or_path=MODEL)
    assert open_checkpoint(local).fingerprint == expected


@pytest.mark.parametrize("separator", "/:")
def test_a_converted_file_is_fetched_alone_and_once(hub, separator):
    released = Path(__file__).parents[1] / "released" / "model-v2-llama.twinmac"
    shutil.copy(released, hub.folder / "small.twinmac")
    source = ModelSource(f"{MODEL}{separator}small.twinmac")
    assert source.converted.path.read_bytes() == released.read_bytes()
    assert fetched(hub) == {"small.twinmac"}
    hub.requests.clear()
    assert read_shape(f"{MODEL}/small.twinmac") == source.converted.graph
    assert not hub.requests
    with pytest.raises(TwinmacError, match=r"has no file big\.twinmac.*: small\.twinmac"):
        ModelSource(f"{MODEL}{separator}big.twinmac")


def test_a_repository_of_converted_files_names_one(hub, tmp_path):
    hub.commits[0] = tmp_path / "converted"
    hub.commits[0].mkdir()
    (hub.commits[0] / "small.twinmac").write_text("")
    with pytest.raises(TwinmacError, match=f"give {MODEL}/small.twinmac"):
        ModelSource(MODEL)
