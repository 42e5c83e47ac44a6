"""Models from a stand-in for the Hub, on loopback. A failure that may pass is never taken for a missing file."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import timm
import torch
import transformers as hf
from huggingface_hub import constants, hf_hub_download
from support.transformers_models import save_transformers
from support.weights import export

import ssl_models
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.weights.start import read_starting_weights

MODEL = "someone/model"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.rpartition("/")[2]
        file = self.server.folder / name
        status = self.server.failures.get(name, 200 if file.is_file() else 404)
        body = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        if status == 404 and name not in self.server.failures:
            self.send_header("X-Error-Code", "EntryNotFound")
        if status == 403:
            self.send_header("X-Error-Code", "GatedRepo")
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It serves the files in `hub.folder`, and answers for the names in `hub.failures` with that status."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder = tmp_path / "served"
    server.failures = {}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits between its retries.
    yield server
    server.shutdown()
    server.server_close()


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def assert_same_network(location, folder):
    found = ssl_models.load(location)
    wanted = ssl_models.load(folder)
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=0, atol=0)
    assert found.preprocess == wanted.preprocess


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "preprocessor_config.json"])
def test_a_passing_failure_is_refused_and_the_next_try_works(hub, name, status):
    save_transformers("dinov2", hub.folder)
    hub.failures[name] = status
    with pytest.raises(ssl_models.UserError, match=f"{name} could not be fetched.*{status}"):
        ssl_models.load(MODEL)
    hub.failures.clear()
    assert_same_network(MODEL, hub.folder)


@pytest.mark.parametrize(("status", "remedy"), [(403, "Accept its terms"), (429, "Try again in a few minutes")])
def test_a_gated_model_and_a_limit_on_requests_get_their_remedies(hub, status, remedy):
    save_transformers("dinov2", hub.folder)
    hub.failures["model.safetensors"] = status
    with pytest.raises(ssl_models.UserError, match=remedy):
        ssl_models.load(MODEL)


def test_a_card_that_cannot_be_fetched_is_not_one_without_a_licence(hub):
    save_transformers("dinov2", hub.folder)
    (hub.folder / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    hub.failures["README.md"] = 429
    assert "could not be fetched" in read_starting_weights(MODEL).licence
    hub.failures.clear()
    assert read_starting_weights(MODEL).licence == "cc-by-nc-4.0"


def test_a_mirrors_plain_404_is_a_missing_file(hub):
    save_transformers("dinov2", hub.folder)
    hub.failures["README.md"] = 404
    assert read_starting_weights(MODEL).licence is None


def test_shards_are_fetched_and_open_again_offline_without_a_processor(hub, monkeypatch):
    whole = save_transformers("dinov2", hub.folder.with_name("whole"))
    (whole / "preprocessor_config.json").unlink()
    hf.AutoModel.from_pretrained(whole).save_pretrained(hub.folder, max_shard_size="40KB")
    last_shard = max(hub.folder.glob("model-*.safetensors")).name
    hub.failures[last_shard] = 503
    with pytest.raises(ssl_models.UserError, match=f"{last_shard} could not be fetched"):
        ssl_models.load(MODEL)
    hub.failures.clear()
    assert_same_network(MODEL, whole)
    go_offline(monkeypatch)
    assert_same_network(MODEL, whole)


@pytest.mark.parametrize("library", ["timm", "transformers", "ssl_models"])
def test_a_model_that_its_own_library_cached_opens_offline(hub, monkeypatch, library):
    if library == "timm":
        timm.models.save_for_hf(timm.create_model("test_resnet"), hub.folder)
        cached = ["pytorch_model.bin", "config.json"]
    elif library == "transformers":
        save_transformers("vit", hub.folder)
        cached = ["model.safetensors", "config.json", "preprocessor_config.json"]
    else:
        export(hub.folder, BackboneSpec(name="test_resnet"))
        cached = ["model.safetensors"]
    for name in cached:
        hf_hub_download(MODEL, name)
    go_offline(monkeypatch)
    assert_same_network(MODEL, hub.folder)
    assert read_starting_weights(MODEL).backbone == read_starting_weights(str(hub.folder)).backbone


def test_a_model_without_weights_is_refused(hub):
    with pytest.raises(ssl_models.UserError, match=r"has neither model\.safetensors nor pytorch_model\.bin"):
        ssl_models.load(MODEL)
