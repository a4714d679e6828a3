"""The real client, against a hub on the loopback interface."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants, file_download, hf_hub_url

from llm_quant.data import load_tokenizer
from llm_quant.errors import InputError
from llm_quant.models.folders import find_config, find_weights
from tests.data.conftest import train_tokenizer

INDEX = b'{"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}'
FILES = {
    "config.json": b"{}",
    "model.safetensors.index.json": INDEX,
    "one.safetensors": b"1",
    "two.safetensors": b"2",
    "pytorch_model.bin": b"not wanted",
    "tokenizer_config.json": b'{"eos_token": "#"}',
    "tokenizer.json": train_tokenizer("gpt2").to_str().encode(),
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repository, _, file = self.path[1:].partition("/resolve/")
        content = FILES.get(file.partition("/")[2]) if repository == "lab/model" else None
        if repository == "lab/gated":
            self.send_response(403)
            self.send_header("X-Error-Code", "GatedRepo")
        else:
            self.send_response(200 if content else 404)  # with no reason, as a mirror answers
        self.send_header("Content-Length", len(content or b""))
        if content:
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
            self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()
        return content or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture(autouse=True)
def unplug(tmp_path, monkeypatch):
    """Starts the hub, and returns what stops it."""
    server = HTTPServer(("127.0.0.1", 0), Hub)
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    for module in (constants, file_download):  # some versions keep a copy
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert hf_hub_url("lab/model", "config.json").startswith(endpoint)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()

    def stop():
        server.shutdown()
        server.server_close()

    yield stop
    stop()


def test_what_is_needed_is_downloaded_and_then_found_without_the_hub(unplug):
    folder = find_config("lab/model")
    assert [file.name for file in folder.iterdir()] == ["config.json"]
    assert find_weights("lab/model") == folder
    tokenizer = load_tokenizer("lab/model")
    assert [tokenizer.eos_id] == tokenizer.encode("#")
    assert {file.name for file in folder.iterdir()} == FILES.keys() - {"pytorch_model.bin"}
    unplug()
    assert find_config("lab/model") == find_weights("lab/model") == folder
    assert load_tokenizer("lab/model").fingerprint == tokenizer.fingerprint


@pytest.mark.parametrize("find", [find_config, find_weights, load_tokenizer])
def test_a_gated_name_a_wrong_one_and_no_answer_are_told_apart(find, unplug):
    with pytest.raises(InputError, match="is gated"):
        find("lab/gated")
    for name in ("lab/other", "no such name!"):
        with pytest.raises(InputError, match=r"no (model of that name|tokenizer on the hub)"):
            find(name)
    unplug()
    with pytest.raises(InputError, match="could not be downloaded"):
        find("lab/model")
