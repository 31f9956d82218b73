"""Loading from the Hugging Face Hub, against a local server."""

import hashlib
import json
import pickle
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
import timm
import torch
import transformers as hf
from huggingface_hub import constants
from safetensors.torch import save

import bioattn
from bioattn import InputError

MAIN_COMMIT, TAG_COMMIT = "a" * 40, "b" * 40
COMMITS = {"main": MAIN_COMMIT, "v1": TAG_COMMIT, MAIN_COMMIT: MAIN_COMMIT, TAG_COMMIT: TAG_COMMIT}
VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
TIMM_REPOSITORY = "timm/test_resnet.r160_in1k"


class HubHandler(BaseHTTPRequestHandler):
    """Serves `server.files`, which maps (repository, commit, filename) to bytes."""

    def do_GET(self):
        self.server.requests.append(self.path)
        repository, _, remainder = unquote(self.path[1:]).partition("/resolve/")
        revision, _, filename = remainder.partition("/")
        commit = COMMITS.get(revision, "")
        content = self.server.files.get((repository, commit, filename))
        status, headers = 200, {"X-Repo-Commit": commit} if commit else {}
        if repository not in {key[0] for key in self.server.files}:
            status, headers["X-Error-Code"] = 404, "RepoNotFound"
        elif not commit:
            status, headers["X-Error-Code"] = 404, "RevisionNotFound"
        elif filename in self.server.gated_files:
            status, headers["X-Error-Code"] = 401, "GatedRepo"
        elif content is None:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        body = content if status == 200 else b""
        self.send_response(status)
        for name, value in (
            headers | {"ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def hub_files(tmp_path_factory):
    files = {}
    for commit in (MAIN_COMMIT, TAG_COMMIT):
        directory = tmp_path_factory.mktemp("vit")
        hf.ViTModel(hf.ViTConfig(**VIT, image_size=16, patch_size=8)).save_pretrained(directory)
        hf.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(directory)
        files |= {("lab/vit", commit, path.name): path.read_bytes() for path in directory.iterdir()}
        files[TIMM_REPOSITORY, commit, "model.safetensors"] = save(
            timm.create_model("test_resnet").state_dict()
        )
    return files


@pytest.fixture
def hub(hub_files, tmp_path, monkeypatch):
    """Start a server, and point huggingface_hub at it and at an empty cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files, server.gated_files, server.requests = dict(hub_files), set(), []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["hf/lab/vit", TIMM_REPOSITORY])
def test_load_backbone_uses_cache_without_requests(name, hub):
    downloaded = bioattn.load_backbone(name)
    assert hub.requests
    hub.requests.clear()
    cached = bioattn.load_backbone(name)
    assert hub.requests == []
    assert cached.digests() == downloaded.digests()
    assert cached.revision == downloaded.revision == MAIN_COMMIT


@pytest.mark.parametrize("name", ["hf/lab/vit", TIMM_REPOSITORY])
def test_load_backbone_selects_revision(name, hub):
    main, tagged = bioattn.load_backbone(name), bioattn.load_backbone(f"{name}@v1")
    assert tagged.revision == TAG_COMMIT
    assert tagged.fingerprint() != main.fingerprint()
    hub.requests.clear()
    assert bioattn.load_backbone(f"{name}@{TAG_COMMIT}").fingerprint() == tagged.fingerprint()
    assert hub.requests == []
    assert pickle.loads(pickle.dumps(tagged.changed(name="renamed"))).revision == TAG_COMMIT


def test_load_backbone_uses_cached_pickle_checkpoint_without_requests(hub, tmp_path):
    del hub.files["lab/vit", MAIN_COMMIT, "model.safetensors"]
    config = hf.ViTConfig(**json.loads(hub.files["lab/vit", MAIN_COMMIT, "config.json"]))
    snapshot = tmp_path / "hub/models--lab--vit/snapshots" / MAIN_COMMIT
    snapshot.mkdir(parents=True)
    torch.save(hf.ViTModel(config).state_dict(), snapshot / "pytorch_model.bin")
    for filename in ("config.json", "preprocessor_config.json"):
        (snapshot / filename).write_bytes(hub.files["lab/vit", MAIN_COMMIT, filename])
    assert bioattn.load_backbone(f"hf/lab/vit@{MAIN_COMMIT}").revision == MAIN_COMMIT
    assert hub.requests == []


@pytest.mark.parametrize(
    ("name", "gated_file"),
    [
        ("hf/lab/vit", "config.json"),
        ("hf/lab/vit", "model.safetensors"),
        (TIMM_REPOSITORY, "model.safetensors"),
    ],
)
def test_load_backbone_gives_remedy_for_gated_repository(name, gated_file, hub):
    hub.gated_files.add(gated_file)
    with pytest.raises(InputError, match=r"gated; request access at .*, then run `hf auth login`"):
        bioattn.load_backbone(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf/lab/missing", "no such repository"),
        ("hf/lab/vit@v9", "no such revision"),
        ("hf/lab/vit@", "no revision after"),
        (f"{TIMM_REPOSITORY}@v9", "no such revision"),
        ("timm/test_resnet.missing", "Invalid pretrained tag"),
    ],
)
def test_load_backbone_rejects_unknown_source(name, message, hub):
    with pytest.raises(InputError, match=message):
        bioattn.load_backbone(name)


def test_load_backbone_gives_remedy_when_offline(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="run `hf download lab/vit`"):
        bioattn.load_backbone("hf/lab/vit")


@pytest.mark.parametrize("name", ["vgg16", "timm/resnet18.a1_in1k"])
def test_load_backbone_converts_any_download_error(name, monkeypatch):
    def raise_proxy_error(*args, **options):
        raise Exception("407 Proxy Authentication Required")

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_proxy_error)
    monkeypatch.setattr("timm.create_model", raise_proxy_error)
    with pytest.raises(InputError, match="407 Proxy"):
        bioattn.load_backbone(name)
