"""--push-to-hub against a stand-in for the Hub on loopback, and --log-with against MLflow's local store."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.files import metrics
from support.methods import METHODS, Trainer, method_named
from support.processes import run_python

import ssl_models
from ssl_models.training.reporting import trackers

TOKEN = "hf_" + "made4tests" * 3


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.endswith("/auth-check/write") and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.answer({"error": "This token may only read"}, 403)
        else:
            self.answer({"id": "ann/model", "private": self.server.is_private})

    def do_POST(self):
        hub = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.answer({"error": "Invalid credentials"}, 401)
        elif self.path == "/api/repos/create":
            if hub.is_private is None:
                request = json.loads(body)
                hub.is_private = request.get("private", request.get("visibility") == "private")
            self.answer({"url": f"{hub.url}/ann/model"})
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            self.answer({"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]})
        elif "/commit/" in self.path and hub.is_full:
            self.answer({"error": "The storage is full"}, 400)
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.files = {file["path"]: base64.b64decode(file["content"]) for file in files}
            self.answer({"commitUrl": f"{hub.url}/ann/model/commit/{'a' * 40}", "commitOid": "a" * 40})
        else:
            self.answer({})

    def answer(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.is_private = None
        server.is_full = False
        server.files = {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def push(hub, images, folder, extra="", method=METHODS[0], token=TOKEN):
    """It is launched, since the Hub's client reads its address when it is imported."""
    environment = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": None, "HF_TOKEN": token, "no_proxy": "127.0.0.1"}
    flags = f"--max-steps 2 --push-to-hub ann/model {extra}"
    return Trainer(method, images).launch(folder, flags, config="cpu", environment=environment).wait()


def test_a_failed_upload_loses_nothing_and_the_same_command_finishes_it(hub, images, tmp_path):
    hub.is_full = True
    assert "The same command again only uploads it" in push(hub, images, tmp_path).output
    hub.is_full = False
    assert "already finished" in push(hub, images, tmp_path).succeeded().output
    assert hub.is_private
    assert hub.files == {file.name: file.read_bytes() for file in (tmp_path / "backbone").iterdir()}
    assert not any(TOKEN.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert "ann/model" not in (tmp_path / "config.yaml").read_text()


@pytest.mark.slow
def test_a_classifier_goes_up_whole_and_public_only_if_asked(hub, images, tmp_path):
    hub.is_private = False
    method = method_named("train_classifier")
    assert "is public on the Hub" in push(hub, images, tmp_path / "run", method=method).output
    assert not (tmp_path / "run" / "checkpoints").exists()
    push(hub, images, tmp_path / "run", "--hub-public", method=method).succeeded()
    (tmp_path / "model.safetensors").write_bytes(hub.files["model.safetensors"])
    assert ssl_models.load(tmp_path).classes == ["cat", "dog"]
    assert b"pipeline_tag: image-classification" in hub.files["README.md"]


@pytest.mark.slow
def test_a_token_that_cannot_write_is_found_before_training(hub, images, tmp_path):
    assert "a token that may write" in push(hub, images, tmp_path, token="hf_other").output
    assert not (tmp_path / "checkpoints").exists()


def test_mlflow_gets_one_run_with_every_step_across_a_resume(images, tmp_path):
    environment = {"MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    environment["MLFLOW_DISABLE_TELEMETRY"] = "true"
    for length in ("--max-steps 2", "--max-steps 4 --extend"):
        flags = f"--log-with mlflow --tracker-project pets {length}"
        Trainer(METHODS[0], images)(tmp_path / "run", flags, environment=environment).succeeded()
    program = """import json, mlflow
client = mlflow.MlflowClient()
(run,) = client.search_runs([client.get_experiment_by_name("pets").experiment_id])
losses = [(point.step, point.value) for point in client.get_metric_history(run.info.run_id, "loss")]
print(json.dumps([run.data.params["batch_size"], losses]))"""
    batch_size, losses = json.loads(run_python(program, environment=environment))
    assert (batch_size, dict(losses)) == ("8", metrics(tmp_path / "run", "loss"))


def test_a_missing_tracker_is_named_and_a_failing_one_is_dropped(tmp_path, monkeypatch, caplog):
    with pytest.raises(ssl_models.UserError, match="pip install swanlab"):
        trackers.Trackers({"swanlab": "pets"}, tmp_path, {}, is_resumed=False)

    class Offline:
        def log(self, *_, **__):
            raise ConnectionError("no route")

    monkeypatch.setattr(trackers.Trackers, "_start", lambda *_: Offline())
    sending = trackers.Trackers({"mlflow": "pets"}, tmp_path, {}, is_resumed=False)
    for step in (1, 2):
        sending.write(step, {"loss": 1.0})
    assert caplog.text.count("mlflow has failed (no route)") == 1
