import asyncio

import pytest

from engine_core.config.model import ModelConfig
from orchestrator.launch.downloads import with_local_models
from orchestrator.launch.draft_model import read_draft
from orchestrator.launch.hardware import Machine
from orchestrator.launch.layout import GIB
from orchestrator.launch.plan import plan_machine
from tests.support.tiny_models import REAL_MODEL, make_tiny_model
from wire_protocol.config.settings import ServeSettings
from wire_protocol.errors import StartupError


def read(folder, draft_model):
    settings = ServeSettings(model=str(folder), draft_model=str(draft_model))
    return asyncio.run(read_draft(settings, folder, ModelConfig.load(folder)))


def test_a_draft_model_must_share_the_vocabulary_but_not_the_family(tmp_path):
    folder = make_tiny_model("llama", tmp_path / "model")
    assert read(folder, make_tiny_model("qwen3", tmp_path / "draft")).qk_norm
    with pytest.raises(StartupError, match="--draft-model has another vocabulary"):
        read(folder, REAL_MODEL)
    with pytest.raises(StartupError, match="missing does not exist"):
        read(folder, tmp_path / "missing")


def test_its_weights_are_fetched_before_any_rank_starts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, draft = (make_tiny_model("llama", tmp_path / name) for name in ("model", "draft"))
    (draft / "model.safetensors").unlink()
    given = {"model": "./model", "draft_model": "./draft"}
    with pytest.raises(StartupError, match=r"draft has no model\.safetensors"):
        asyncio.run(with_local_models(ServeSettings(**given)))
    local = asyncio.run(with_local_models(ServeSettings(**given, load_format="dummy")))
    assert (local.model, local.draft_model) == (str(model), str(draft))


def test_a_draft_model_that_could_never_guess_is_refused():
    with pytest.raises(StartupError, match="needs --draft-tokens"):
        ServeSettings(model="m", draft_model="d", draft_tokens=0)


def test_its_kv_comes_out_of_the_default_pool(tmp_path):
    config = ModelConfig.load(make_tiny_model("llama", tmp_path, num_hidden_layers=80))
    settings, machine = ServeSettings(model="m"), Machine(((0,), (1,)), 2 * GIB)
    alone = plan_machine(settings, config, machine).kv_cache_tokens
    assert plan_machine(settings, config, machine, draft=config).kv_cache_tokens <= alone / 2
