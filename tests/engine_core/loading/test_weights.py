import pytest
import torch
from safetensors.torch import load_file, save_file

from engine_core.config.model import ModelConfig
from engine_core.runner.engine import Engine
from tests.support.tiny_models import make_tiny_model
from wire_protocol.errors import StartupError

UP = "model.layers.1.mlp.up_proj.weight"


def load_edited(folder, edit, **overrides):
    path = make_tiny_model("llama", folder, **overrides) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(weights)
    save_file(weights, path)
    return Engine(folder, ModelConfig.load(folder), pages=1)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda weights: weights.pop(UP), f"lacks the tensor {UP}"),
        (lambda weights: weights.pop("lm_head.weight"), "lacks the tensor lm_head.weight"),
        (lambda weights: weights.update(sinks=torch.ones(4)), "unused: sinks"),
        (lambda weights: weights.update({UP: weights[UP][1:]}), f"{UP} has the shape"),
        (lambda weights: weights.update({UP: weights[UP].char()}), f"{UP} has the unsupported"),
        (lambda weights: weights[UP][5, 5].fill_(-1e5), f"{UP} has values that do not fit"),
        (lambda weights: weights[UP][5, 5].fill_(torch.nan), f"{UP} has values that do not fit"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_by_name(tmp_path, edit, message):
    with pytest.raises(StartupError, match=message):
        load_edited(tmp_path, edit)


def test_a_truncated_file_is_refused(tmp_path):
    path = make_tiny_model("llama", tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(StartupError, match="Cannot read the weights"):
        Engine(tmp_path, ModelConfig.load(tmp_path), pages=1)


def test_a_saved_copy_of_a_tied_head_and_old_rope_buffers_are_accepted(tmp_path):
    def add_copies(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
        weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)

    decoder = load_edited(tmp_path, add_copies, tie_word_embeddings=True).decoder
    assert decoder._head is decoder._embeddings


def test_a_tied_model_may_be_saved_as_its_head_alone(tmp_path):
    def rename(weights):
        weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")

    plain = load_edited(tmp_path / "plain", lambda weights: None, tie_word_embeddings=True).decoder
    renamed = load_edited(tmp_path / "renamed", rename, tie_word_embeddings=True).decoder
    assert renamed._head is renamed._embeddings
    assert torch.equal(renamed.embed([3, 7]), plain.embed([3, 7]))


def test_one_changed_weight_changes_the_fingerprint(tmp_path):
    plain = load_edited(tmp_path / "plain", lambda weights: None)
    edited = load_edited(tmp_path / "edited", lambda weights: weights[UP][57, 31].neg_())
    assert plain.fingerprint != edited.fingerprint
