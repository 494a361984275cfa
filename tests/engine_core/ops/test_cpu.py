"""The CPU kernels against the reference backend, at shapes that do not fill their tiles."""

import os
import platform
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import engine_core
from engine_core.batch import PAGE_TOKENS
from engine_core.config.cache_spec import CacheSpec
from engine_core.config.model import ModelConfig
from engine_core.kv_cache.kv_pool import HostKvPool
from engine_core.kv_cache.page_tables import TableWrite
from engine_core.ops.cpu import backend
from engine_core.ops.cpu.backend import CpuOps
from engine_core.ops.cpu.linear import INT8, INT16
from engine_core.ops.interface import Expert, Routing
from engine_core.ops.reference.backend import Ops
from engine_core.quantization import rounded
from engine_core.quantization.base import FLOATS, Projection
from engine_core.runner.engine import Engine
from engine_core.runner.model_runner import Runner
from tests.support import rig
from tests.support.tiny_models import make_tiny_model

PAGES = 40


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return ModelConfig.load(make_tiny_model("llama", tmp_path_factory.mktemp("model")))


@pytest.fixture
def ops(config, monkeypatch):
    monkeypatch.setattr(backend, "HAS_FAST_INTEGERS", False)
    torch.manual_seed(0)
    return CpuOps(config, HostKvPool(config.cache_specs, PAGES))


@pytest.fixture
def reference(config):
    return Ops(config, HostKvPool(config.cache_specs, PAGES))


@pytest.fixture
def integer_ops(ops, monkeypatch):
    monkeypatch.setattr(backend, "HAS_FAST_INTEGERS", True)
    return ops


integer_methods = pytest.mark.parametrize("method", [FLOATS, rounded.INT8], ids=["int16", "int8"])


def projection(outputs, inputs, bias=False, gain=1.0, method=FLOATS):
    weight = (torch.randn(outputs, inputs) * gain / inputs**0.5).half().float()
    return Projection(weight, torch.randn(outputs) if bias else None, method)


def product(ops, x, *parts, gated=False):
    out = torch.empty(len(x), sum(len(part.weight) for part in parts) // (1 + gated))
    ops.linear(x, ops.matrix(*parts, gated=gated), out)
    return out


def apply(ops, x, matrix, threads=1):
    """Also checks that nothing is written past the output."""
    out = torch.full((len(x) + 1, matrix.outputs), torch.nan)
    with ops.step(threads):
        ops.linear(x, matrix, out[:-1])
    assert out[-1].isnan().all()
    return out[:-1]


@pytest.mark.parametrize(
    ("outputs", "inputs"), [(1, 1), (15, 7), (16, 64), (65, 33), (259, 100), (1000, 577)]
)
def test_linear_matches_torch_whatever_the_batch_and_threads(ops, reference, outputs, inputs):
    layer = projection(outputs, inputs, bias=outputs % 2)
    matrix, x = ops.matrix(layer), torch.randn(103, inputs)
    whole = apply(ops, x, matrix)
    assert_close(whole, product(reference, x, layer), atol=2e-5, rtol=0)
    for rows in range(1, 15):
        assert torch.equal(apply(ops, x[:rows], matrix, threads=1 + rows % 3), whole[:rows])


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (15, 7), (65, 128), (259, 577)])
@integer_methods
def test_integer_layers_round_their_inputs_little_whatever_the_batch(
    integer_ops, reference, method, outputs, inputs
):
    layer = projection(outputs, inputs, bias=True, method=method)
    matrix = integer_ops.matrix(layer)
    weight = integer_ops.embed(matrix, torch.arange(outputs))
    step = layer.weight.abs().amax(1, keepdim=True) / (127 if matrix.kind == INT8 else 2000)
    assert ((weight - layer.weight).abs() <= 0.501 * step).all()

    x = torch.randn(31, inputs) * torch.logspace(-3, 3, 31)[:, None]
    x[0], x[1:, 0] = 0, 100 * x[1:, 0]
    whole = apply(integer_ops, x, matrix)
    error = (
        whole
        - product(reference, x, layer if matrix.kind == INT8 else Projection(weight, layer.bias))
    ).abs()
    assert (error <= 1e-4 * x.abs().amax(1, keepdim=True) + 1e-6).all()
    for rows in range(1, 15):
        assert torch.equal(apply(integer_ops, x[:rows], matrix, 1 + rows % 3), whole[:rows])


@pytest.mark.parametrize("size", [*torch.linspace(1, 2, 8).tolist(), 2**0.5 * 32766.5 / 32768])
@integer_methods
def test_integer_sums_cannot_overflow_and_bad_rows_harm_no_other(integer_ops, method, size):
    x = torch.ones(4, 3000)
    x[1], x[2, 5], x[3, -1] = -1, torch.nan, torch.inf
    matrix = integer_ops.matrix(Projection(torch.full((1, 3000), size), method=method))
    out = apply(integer_ops, x, matrix).flatten()
    assert out[:2].tolist() == pytest.approx([3000 * size, -3000 * size], rel=1e-3)
    assert not out[2:].isfinite().any()


@pytest.mark.parametrize("gain", [1, 1000, 10_000, 1 / 10_000])
@pytest.mark.parametrize("super_weight", [0.0, 1.0])
def test_inputs_of_unlike_sizes_cost_no_precision(integer_ops, gain, super_weight):
    """Two inputs are `gain` times the rest, and most of their weights as many times smaller."""
    usual, odd, x = projection(64, 300), projection(70, 300), torch.randn(9, 300)
    x[:, 128:256] = 0
    x[:, [5, 299]] *= gain
    odd.weight[:, [5, 299]] = (odd.weight[:, [5, 299]] / gain).half().float()
    odd.weight[0, 5] = super_weight
    matrix = integer_ops.matrix(usual, odd)
    assert_close(apply(integer_ops, x, matrix)[:, 64:], x @ odd.weight.T, atol=1e-3, rtol=1e-5)
    assert (matrix.kind == INT16) == (gain == 1)


def test_a_huge_input_with_usual_weights_outweighs_the_error_that_it_causes(integer_ops):
    layer, x = projection(70, 300), torch.randn(9, 300)
    x[:, 5] = 10_000
    expected, matrix = x @ layer.weight.T, integer_ops.matrix(layer)
    assert matrix.kind == INT16
    assert (apply(integer_ops, x, matrix) - expected).norm() < 1e-3 * expected.norm()


def test_a_shards_int8_weights_are_a_slice_of_the_wholes(integer_ops):
    whole, outputs = projection(20, 64, method=rounded.INT8), list(range(20))
    shard = integer_ops.matrix(rounded.INT8.select_inputs(whole, slice(32, None)))
    expected = integer_ops.matrix(whole).rows(outputs)[:, 32:]
    assert torch.equal(shard.rows(outputs), expected)


def test_linear_joins_parts_and_adds_to_its_output(ops, reference):
    parts = [projection(48, 20, bias=True), projection(16, 20), projection(21, 20, bias=True)]
    x, out = torch.randn(7, 20), torch.randn(7, 85)
    expected = out + product(reference, x, *parts)
    ops.linear(x, ops.matrix(*parts), out, add=True)
    assert_close(out, expected)


@pytest.mark.parametrize("outputs", [5, 32, 33, 112])
@pytest.mark.parametrize("gain", [1.0, 300.0])
def test_the_gate_is_silu_even_far_from_zero(ops, reference, outputs, gain):
    gate, up = projection(outputs, 24, bias=True, gain=gain), projection(outputs, 24, bias=True)
    x = torch.randn(9, 24)
    expected = product(reference, x, gate, up, gated=True)
    actual = apply(ops, x, ops.matrix(gate, up, gated=True))
    assert_close(actual, expected, atol=1e-5 * gain, rtol=1e-5)


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe"], ids=["softmax", "sigmoid"])
@pytest.mark.parametrize("rows", [1, 40])
def test_experts_of_unlike_kinds_skip_other_shards_and_bad_rows(family, rows, tmp_path):
    torch.manual_seed(0)
    config = ModelConfig.load(make_tiny_model(family, tmp_path))
    shapes, methods = [(40, 70), (40, 70), (70, 40)], [FLOATS, rounded.INT8, FLOATS]
    experts = [Expert(*(projection(*s, bias=True, method=m) for s in shapes)) for m in methods]
    experts[0].gate.weight[:, 0] *= 1e-4  # which keeps that matrix in fp16
    routing = Routing(0.3 * torch.randn(5) if family == "glm4_moe" else None, torch.randn(5))
    x, scores, start = (torch.randn(rows + 1, width) for width in (70, 5, 70))
    x[-1] = scores[-1] = torch.nan
    outputs = []
    for kind in (CpuOps, Ops):
        ops, out = kind(config, HostKvPool(config.cache_specs, 1)), start.clone()
        with ops.step(3):
            ops.mix(x, scores, ops.experts(experts, range(1, 4), routing), out, True)
        outputs.append(out[:-1])
    assert_close(*outputs, atol=5e-3, rtol=0)


def test_embed_reads_rows_back_from_a_packed_matrix(ops):
    table, ids = projection(259, 52), [258, 0, 17, 17, 16]
    assert torch.equal(ops.embed(ops.matrix(table), torch.tensor(ids)), table.weight[ids])


@pytest.mark.parametrize(("rows", "columns"), [(1, 3), (16, 64), (35, 100)])
def test_rms_norm_matches_torch(ops, reference, rows, columns):
    x, weight = 100 * torch.randn(rows, columns), torch.randn(columns)
    x[0] = 0
    out, expected = torch.empty_like(x), torch.empty_like(x)
    ops.rms_norm(x, weight, out)
    reference.rms_norm(x, weight, expected)
    assert_close(out, expected)


def reference_attention(qkv, config, pages):
    ops, qkv = Ops(config, HostKvPool(config.cache_specs, 2 * PAGES)), qkv.clone()
    ops.write_tables([TableWrite(0, 0, pages)])
    metadata, out = (
        ops.plan([(0, 0, len(qkv))]),
        ops.empty(len(qkv), config.heads * config.head_dim),
    )
    ops.rotate_and_store(qkv, metadata, 1, None)
    ops.attend(qkv, metadata, 1, out, None)
    return out


@pytest.mark.parametrize("window", [None, 1, 16, 70])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"),
    [(2, 2, 16), (9, 3, 64), (14, 2, 80), (4, 2, 256), (2, 1, 512), (29, 1, 32)],
)
def test_paged_attention_matches_torch(config, heads, kv_heads, head_dim, window):
    torch.manual_seed(0)
    chance = random.Random(heads)
    specs = CacheSpec(kv_heads, head_dim), CacheSpec(kv_heads, head_dim, window)
    config = replace(config, heads=heads, cache_specs=specs)
    pool = HostKvPool(config.cache_specs, 2 * PAGES)
    pool.tensor.fill_(torch.nan)
    ops = CpuOps(config, pool)
    length = 403
    pages = chance.sample(range(pool.pages), (length // PAGE_TOKENS + 1) * len(pool.groups))
    ops.write_tables([TableWrite(0, 0, pages)])
    qkv = torch.randn(length, (heads + 2 * kv_heads) * head_dim)
    expected = reference_attention(qkv, config, pages)

    out = torch.empty_like(expected)
    start = 0
    while start < length:
        end = min(start + chance.choice([1, 1, 2, 15, 16, 17, 65]), length)
        with ops.step(chance.choice([1, 3])):  # with three, a short span's blocks are shared
            plan = ops.plan([(0, start, end)])
            ops.rotate_and_store(qkv[start:end], plan, 1, None)
            ops.attend(qkv[start:end], plan, 1, out[start:end], None)
        start = end
    assert_close(out, expected, atol=1e-3, rtol=0)

    at_once = torch.empty_like(out)
    ops.attend(qkv, ops.plan([(0, 0, length)]), 1, at_once, None)
    assert torch.equal(out, at_once)


def test_threads_share_a_long_context_but_not_a_short_one_or_a_prompt(ops):
    ops.write_tables([TableWrite(0, 0, [*range(PAGES)])])
    shape = ops._shapes[0]
    with ops.step(2):
        assert len(ops.plan([(0, 591, 600), (0, 99, 100)]).work[shape].shared_runs) == 1
        assert len(ops.plan([(0, 552, 600)]).work[shape].shared_runs) == 0


def test_every_item_runs_once_while_helpers_come_and_go(ops):
    matrix, x = ops.matrix(Projection(torch.ones(200, 1))), torch.ones(13, 1)
    counts, chance = torch.zeros(13, 200), random.Random(0)
    for _ in range(300):
        with ops.step(chance.randint(1, 5)):
            for _ in range(10):
                ops.linear(x, matrix, counts, add=True)
    assert (counts == 3000).all()


@pytest.mark.parametrize("value", [1e5, -1e5, torch.inf, torch.nan])
@pytest.mark.parametrize("column", [64, -1], ids=["key", "value"])
@pytest.mark.parametrize("which", ["ops", "reference"])
def test_a_key_or_value_past_fp16_is_reported(request, which, value, column):
    ops = request.getfixturevalue(which)
    ops.write_tables([TableWrite(table, 0, [table]) for table in range(3)])
    plan = ops.plan([(0, 0, 3), (1, 0, 2), (2, 0, 1)])
    qkv = torch.randn(6, 128)
    qkv[3, column] = value
    ops.rotate_and_store(qkv, plan, 0, None)
    assert ops.overflowed(plan) == {1}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 may lack fp16")
def test_a_cpu_without_fp16_runs_the_reference_backend(tmp_path):
    script = (
        "import pathlib, sys; from engine_core.runner.engine import *;"
        "from engine_core.runner.model_runner import Runner; folder = pathlib.Path(sys.argv[1]);"
        "Runner(Engine(folder, ModelConfig.load(folder), 1)).warm_up()"
    )
    command = [sys.executable, "-c", script, make_tiny_model("llama", tmp_path)]
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0 and "this CPU lacks F16C" in ended.stderr


@pytest.mark.parametrize("lacking", ["rms_norm", "rotate_and_store", "attend", "matrix"])
def test_an_operation_with_no_kernel_falls_to_the_reference(lacking, tmp_path, monkeypatch):
    """Steps of one shape replay a recording, which must run the fallback on each step's rows."""
    for name in {"matrix": ["matrix", "embed"]}.get(lacking, [lacking]):
        monkeypatch.delattr(CpuOps, name)
    bench = rig.Rig(make_tiny_model("qwen3", tmp_path))
    sequences = [bench.sequence(rig.prompt_of(n), return_logprob=True) for n in (5, 40)]
    for sequence, results in zip(sequences, bench.finish(sequences, 14, chunks=(8,)), strict=True):
        rig.assert_matches_oracle(tmp_path, sequence, rig.tokens_of(results), tolerance=0.015)


def test_a_weight_format_with_no_kernel_falls_to_the_reference(ops, reference):
    layer, x = projection(4100, 24, bias=True, method=rounded.FP8), torch.randn(3, 24)
    assert torch.equal(product(ops, x, layer), product(reference, x, layer))
    assert 0.01 < (product(ops, x, layer) - x @ layer.weight.T - layer.bias).std() < 0.05


def test_a_rank_with_floats_continues_from_the_kv_of_one_with_integers(tmp_path, monkeypatch):
    make_tiny_model("llama", tmp_path)
    engines = []
    for integers in True, False:
        monkeypatch.setattr(backend, "HAS_FAST_INTEGERS", integers)
        engines.append(Engine(tmp_path, ModelConfig.load(tmp_path), rig.PAGES))
    assert engines[0].fingerprint == engines[1].fingerprint
    prefill, decode = (rig.Rig(tmp_path, runner=Runner(engine)) for engine in engines)
    sequence = prefill.sequence(rig.prompt_of(32), return_logprob=True)
    prefill.finish([sequence], new_tokens=1)
    decode.runner.pool.tensor.copy_(prefill.runner.pool.tensor)
    decode.free = prefill.free
    [results] = decode.finish([sequence], new_tokens=9)
    rig.assert_matches_oracle(tmp_path, sequence, rig.tokens_of(results), tolerance=0.02)


def test_kernels_are_cached_until_any_of_their_sources_changes(tmp_path):
    package = tmp_path / "engine_core"
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(engine_core.__file__).parent, package, ignore=ignored)
    (package / "ops/cpu/__pycache__").touch()  # unwritable as a folder, even for root
    environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}

    def cache_hits():
        script = "from engine_core.ops.cpu.rowwise import *; print(norm_task.cache_hits)"
        command = [sys.executable, "-c", script]
        return int(subprocess.check_output(command, cwd=tmp_path, env=environment))

    assert [cache_hits(), cache_hits()] == [0, 1]
    with (package / "ops/cpu/simd.py").open("a") as source:
        source.write("# edited\n")
    assert cache_hits() == 0
