"""A hub that does not answer, played by a loopback socket."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import timm
from huggingface_hub import constants
from safetensors.torch import save_file

from dnc_ext.errors import InputError
from dnc_ext.models import hub, load_backbone


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    def point(port):
        address = f"http://127.0.0.1:{port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    return point


@pytest.fixture
def silent(point_at, monkeypatch):
    monkeypatch.setattr(hub, "SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        point_at(server.getsockname()[1])
        yield server


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "hf-hub:owner/tiny", "owner/tiny"])
def test_a_silent_hub_is_named_at_once(silent, name):
    with pytest.raises(
        InputError, match=r"not in the local cache.*hub cannot be reached.*--weights"
    ):
        load_backbone(name)
    assert not constants.HF_HUB_OFFLINE


def test_a_cached_model_asks_no_hub(silent, tmp_path):
    repository, model = tmp_path / "models--owner--tiny", timm.create_model("test_resnet")
    (snapshot := repository / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    config = {"architecture": "test_resnet", "pretrained_cfg": model.pretrained_cfg}
    (snapshot / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), snapshot / "model.safetensors")
    assert load_backbone("hf-hub:owner/tiny").bn1.running_var.equal(model.bn1.running_var)
    with pytest.raises(BlockingIOError):
        silent.accept()


def test_a_hub_that_answers_anything_is_asked(point_at):
    def load():
        if constants.HF_HUB_OFFLINE:
            raise FileNotFoundError
        return "downloaded"

    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        point_at(server.server_port)
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert hub.cache_first("tiny", load) == "downloaded"
