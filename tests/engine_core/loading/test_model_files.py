import asyncio
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

from engine_core.loading.model_files import fetch_model
from orchestrator.launch.downloads import with_commits
from tests.support.tiny_models import make_tiny_model
from wire_protocol.config.settings import EngineOptions
from wire_protocol.errors import StartupError

COMMIT, OTHER_COMMIT = "0" * 40, "1" * 40


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """An empty cache, with the hub out of reach."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path


def cache_a_model(hub_cache):
    repository = hub_cache / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    return make_tiny_model("llama", repository / "snapshots" / COMMIT).resolve()


def test_a_folder_needs_every_shard_unless_only_its_config_is_wanted(tmp_path):
    folder = make_tiny_model("llama", tmp_path, shards=2).resolve()
    assert fetch_model(str(folder)) == folder
    (folder / "model-00002-of-00002.safetensors").unlink()
    assert fetch_model(str(folder), weights=False) == folder
    with pytest.raises(StartupError, match="has no model-00002-of-00002"):
        fetch_model(str(folder))


def test_a_cached_snapshot_is_used(hub_cache):
    snapshot = cache_a_model(hub_cache)
    assert fetch_model("someone/tiny") == snapshot


def test_a_snapshot_without_weights_serves_only_its_config(hub_cache):
    snapshot = cache_a_model(hub_cache)
    (snapshot / "model.safetensors").unlink()
    assert fetch_model("someone/tiny", weights=False) == snapshot
    with pytest.raises(StartupError, match=r"model\.safetensors"):
        fetch_model("someone/tiny")


@pytest.fixture
def branches():
    return {"main": COMMIT, "refs/pr/1": OTHER_COMMIT}


@pytest.fixture
def mirror(hub_cache, branches, monkeypatch):
    """Serves a sharded model's files by name, and lists nothing. Yields those that it fails on."""
    folder, broken = make_tiny_model("llama", hub_cache / "origin", shards=2), set()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder / self.path.rpartition("/")[2]
            revision = unquote(self.path.split("/")[4])
            commit = branches.get(revision, revision)
            exists = commit in (COMMIT, OTHER_COMMIT)
            body = file.read_bytes() if exists and file.is_file() else b""
            self.send_response(403 if file.name in broken else 200 if body else 404)
            etag = hashlib.sha256(body).hexdigest()
            headers = {"X-Repo-Commit": commit, "ETag": etag, "Content-Length": len(body)}
            headers |= {} if exists else {"X-Error-Code": "RevisionNotFound"}
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        url = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield broken
        server.shutdown()


def test_a_download_needs_no_listing_and_is_not_trusted_until_it_is_whole(mirror):
    mirror.add("tokenizer.json")
    with pytest.raises(StartupError, match="Cannot download"):
        fetch_model("someone/tiny", weights=False)
    mirror.clear()
    folder = fetch_model("someone/tiny", weights=False)
    assert (folder / "tokenizer.json").exists() and not [*folder.glob("*.safetensors")]
    assert len([*fetch_model("someone/tiny").glob("*.safetensors")]) == 2


def test_a_revision_is_downloaded_and_then_needs_no_network(mirror, monkeypatch):
    with pytest.raises(StartupError, match="has no branch, tag or commit v9"):
        fetch_model("someone/tiny", revision="v9")
    folder = fetch_model("someone/tiny", revision="refs/pr/1")
    assert (folder.name, fetch_model("someone/tiny").name) == (OTHER_COMMIT, COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for revision in ("refs/pr/1", OTHER_COMMIT):
        assert fetch_model("someone/tiny", revision=revision) == folder
    assert fetch_model("someone/tiny").name == COMMIT
    with pytest.raises(StartupError, match="is a folder, so it has no revision"):
        fetch_model(str(folder), revision="main")


def test_another_node_loads_the_commit_of_the_start(mirror, branches, hub_cache, monkeypatch):
    given = EngineOptions(model="someone/tiny", draft_model="a/draft", draft_revision="refs/pr/1")
    options = asyncio.run(with_commits(given))
    assert (options.revision, options.draft_revision) == (COMMIT, OTHER_COMMIT)
    branches["main"] = OTHER_COMMIT
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub_cache / "another node"))
    assert fetch_model(options.model, weights=False).name == OTHER_COMMIT
    assert fetch_model(options.model, revision=options.revision).name == COMMIT


@pytest.mark.parametrize("name", ["someone/absent", "not a name", "./absent", "a/b/c", ""])
def test_a_missing_model_gets_one_line(hub_cache, name):
    with pytest.raises(StartupError, match=name or "model") as refusal:
        fetch_model(name)
    assert "\n" not in str(refusal.value)


def test_gguf_files_and_adapters_are_explained(hub_cache):
    for folder in ("packed", "lora"):
        (hub_cache / folder).mkdir()
    (hub_cache / "packed/model-Q4_0.gguf").write_bytes(b"GGUF")
    (hub_cache / "lora/adapter_config.json").write_text('{"base_model_name_or_path": "a/base"}')
    for name, cause in {
        "packed/model-Q4_0.gguf": "is a GGUF file.*Serve the model that it was made from",
        "packed": "holds GGUF files",
        "lora": "is an adapter.*for a/base.*merge",
        "lora/adapter_config.json": "is a file",
    }.items():
        with pytest.raises(StartupError, match=cause):
            fetch_model(str(hub_cache / name))


def test_gguf_files_and_adapters_on_the_hub_are_explained(mirror, hub_cache):
    (hub_cache / "origin/config.json").unlink()
    with pytest.raises(StartupError, match="holds GGUF files"):
        fetch_model("someone/tiny-GGUF")
    (hub_cache / "origin/adapter_config.json").write_text("{}")
    with pytest.raises(StartupError, match="is an adapter"):
        fetch_model("someone/tuned")
