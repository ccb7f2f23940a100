"""Files from a hub that answers, fails or is out of reach. The hub is a small server on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils import _http
from safetensors.torch import load_file, save_file

from baton import InvalidRequestError, StartupError
from baton.config import IntakeConfig
from baton.models.heads import describe_eagle3
from baton.models.hub import describe
from baton.models.peft import find_adapter
from baton.router.intake.intake import IntakeSetup
from tests.support.heads import Eagle3
from tests.support.models import END_ID, OTHER_END_ID
from tests.support.vision import save_vision_model

NAME = "team/tiny"
OLD = "a" * 40
NEW = "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        if self.path.startswith("/api/"):
            return self.list_files()
        revision, _, file = self.path.partition("/resolve/")[2].partition("/")
        commit = hub.refs.get(revision, revision)
        content = b""
        headers = {"X-Repo-Commit": commit}
        if status := hub.failures.get((self.command, file)):
            headers = {}
        elif commit not in hub.commits:
            status = 404
            headers = {"X-Error-Code": "RevisionNotFound"}
        elif (hub.commits[commit] / file).is_file():
            status = 200
            content = (hub.commits[commit] / file).read_bytes()
            headers["ETag"] = hashlib.sha256(content).hexdigest()
        else:
            status = 404
            headers = {} if hub.is_mirror else headers | {"X-Error-Code": "EntryNotFound"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        return content

    def list_files(self):
        """Answer with the files of the oldest commit, or with those of its folder of templates."""
        root = self.server.commits[OLD]
        folder = root / "additional_chat_templates" if "additional_chat_templates" in self.path else root
        paths = (str(path.relative_to(root)) for path in folder.glob("*.*"))
        files = [{"type": "file", "path": path, "size": 1, "oid": ""} for path in paths]
        self.send_response(200)
        self.end_headers()
        return json.dumps(files if "/tree/" in self.path else {"id": NAME, "sha": OLD}).encode()

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny_folder, tmp_path, monkeypatch):
    """Whatever the name, its branch `main` has the tiny model, with a template. The cache starts empty."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commits = {OLD: Path(shutil.copytree(tiny_folder, tmp_path / OLD))}
        (server.commits[OLD] / "chat_template.jinja").write_text("{{ messages }}")
        server.refs = {"main": OLD}
        server.failures = {}
        server.is_mirror = False
        server.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(_http, "time", type("Impatient", (), {"sleep": lambda _: None}))  # between its retries
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def start(**settings):
    """Read all that a launcher reads."""
    model = describe(NAME, **settings)
    return model, IntakeSetup.read(IntakeConfig(), model).template


def test_a_cache_without_a_processors_files_serves_text_and_one_with_them_takes_images(hub, tmp_path, monkeypatch):
    hub.commits[OLD] = Path(save_vision_model(tmp_path / "vision", "smolvlm"))
    describe(NAME, takes_images=False)  # as a release that fetched no such file
    hub.go_offline()
    assert "is not in the cache" in describe(NAME).why_no_images
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    online = describe(NAME)
    hub.go_offline()
    assert online.architecture.tower
    assert describe(NAME) == online


@pytest.mark.parametrize(
    ("method", "file", "status"),
    [
        ("HEAD", "generation_config.json", 503),
        ("HEAD", "generation_config.json", 429),
        ("HEAD", "tokenizer_config.json", 403),
        ("HEAD", "chat_template.jinja", 500),
        ("HEAD", "chat_template.jinja", 401),
        ("GET", "chat_template.jinja", 502),
        ("HEAD", "additional_chat_templates/tool_use.jinja", 503),
    ],
)
def test_a_hub_that_fails_is_not_taken_to_lack_the_file(hub, method, file, status):
    hub.failures[method, file] = status
    with pytest.raises(StartupError, match=f"{file} of '{NAME}'.*{status}"):
        start()
    hub.failures.clear()
    model, template = start()
    assert (model.end_ids, template.default) == ({END_ID, OTHER_END_ID}, "{{ messages }}")


@pytest.mark.parametrize("is_mirror", [False, True])
def test_one_start_with_the_hub_is_enough_for_those_without_it(hub, is_mirror):
    hub.is_mirror = is_mirror
    (hub.commits[OLD] / "generation_config.json").unlink()
    first = start()
    assert first[0].end_ids == {END_ID}
    hub.failures = {("HEAD", file): 503 for file in ("config.json", "generation_config.json", "hf_quant_config.json")}
    assert start() == first
    hub.go_offline()
    assert start() == first


def test_a_proxy_that_denies_every_file_is_not_believed(hub):
    describe(NAME)
    hub.failures = {("HEAD", file): 404 for file in ("config.json", "chat_template.jinja")}
    with pytest.raises(StartupError, match=r"chat_template\.jinja of .* the hub does not answer"):
        start()
    hub.failures.clear()
    assert start()[1].default == "{{ messages }}"


def test_a_cache_without_notes_of_absent_files_needs_the_list_of_all_files(hub, tmp_path):
    first = start()
    repository = tmp_path / "cache" / "models--team--tiny"
    shutil.rmtree(repository / ".no_exist")
    hub.go_offline()
    with pytest.raises(StartupError, match=f"not in the cache.*name the folder {repository}/snapshots/{OLD}"):
        start()
    files = {path.name: {"size": path.stat().st_size, "blob_id": ""} for path in hub.commits[OLD].iterdir()}
    (repository / "trees").mkdir()
    (repository / "trees" / f"{OLD}.json").write_text(json.dumps({"format_version": 1, "files": files}))
    assert start() == first
    (repository / "snapshots" / OLD / "generation_config.json").unlink()
    with pytest.raises(StartupError, match=r"generation_config\.json of .* is not in the cache"):
        start()


@pytest.mark.acceptance
@pytest.mark.parametrize("tool_use", [None, "{{ tools }}{{ messages }}"], ids=["one template", "two"])
def test_a_cache_that_transformers_has_filled_is_enough_without_the_hub(hub, tool_use):
    if tool_use:
        (hub.commits[OLD] / "additional_chat_templates").mkdir()
        (hub.commits[OLD] / "additional_chat_templates/tool_use.jinja").write_text(tool_use)
    script = f"import transformers; transformers.pipeline('text-generation', {NAME!r})"
    settings = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "0"}
    settings |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True)
    hub.go_offline()
    model, template = start()
    assert (model.end_ids, template.default, template.tool_use) == ({END_ID, OTHER_END_ID}, "{{ messages }}", tool_use)


def test_a_template_that_was_never_fetched_is_not_taken_as_absent_without_the_hub(hub):
    file = "additional_chat_templates/tool_use.jinja"
    hub.failures["HEAD", file] = 503
    with pytest.raises(StartupError):
        start()
    hub.go_offline()
    with pytest.raises(StartupError, match=f"{file} of .* is not in the cache.*HF_HUB_OFFLINE is set"):
        start()


def test_modelopts_weights_are_refused_even_if_the_hub_hides_their_config(hub):
    (hub.commits[OLD] / "hf_quant_config.json").write_text("{}")
    file = hub.commits[OLD] / "model.safetensors"
    name = "model.layers.0.mlp.up_proj.weight"
    tensors = {key: each.clone() for key, each in load_file(file).items()}
    save_file(tensors | {name: tensors[name].to(torch.float8_e4m3fn)}, file)
    hub.failures["HEAD", "hf_quant_config.json"] = 503
    with pytest.raises(StartupError, match=f"{name} .* is 'float8"):
        start()
    hub.failures.clear()
    with pytest.raises(StartupError, match="hf_quant_config"):
        start()


def test_a_heads_safetensors_are_not_given_up_because_the_hub_fails(hub, tmp_path):
    head = Eagle3(tmp_path / "eagle")
    hub.commits[OLD] = head.head_folder
    hub.failures["HEAD", "model.safetensors"] = 503
    with pytest.raises(StartupError, match=r"model\.safetensors of .* the hub does not answer"):
        describe_eagle3(NAME, head.model, None)
    hub.failures.clear()
    draft = describe_eagle3(NAME, head.model, None)
    hub.go_offline()
    assert describe_eagle3(NAME, head.model, None) == draft


def test_an_adapters_error_tells_a_missing_file_from_a_failing_hub(hub):
    (hub.commits[OLD] / "adapter_config.json").write_text('{"lora_alpha": 8}')
    hub.failures["HEAD", "adapter_model.safetensors"] = 503
    with pytest.raises(InvalidRequestError, match="the hub does not answer"):
        find_adapter(NAME)
    hub.failures.clear()
    with pytest.raises(InvalidRequestError, match=r"has no adapter_model\.safetensors"):
        find_adapter(NAME)


def test_every_file_comes_from_the_commit_that_was_resolved_first(hub, tiny_folder):
    """The branch moves to a commit without a template while the first is read."""
    hub.commits[NEW] = Path(tiny_folder)
    hub.refs["v2"] = NEW
    model, template = start(check=lambda _: hub.refs.update(main=NEW))
    assert (model.commit, Path(model.weight_files[0]).parent.name, template.default) == (OLD, OLD, "{{ messages }}")
    assert start(revision="v2")[1] is None
    assert describe(NAME, revision=OLD).weight_files == model.weight_files
    for name, named in [(NAME, "Revision Not Found.*v3"), (tiny_folder, "is a folder")]:
        with pytest.raises(StartupError, match=named):
            describe(name, revision="v3")
