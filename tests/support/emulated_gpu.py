"""Stands in for `Gpu`, so that all the rest of the CUDA path runs on CPU tensors."""

import contextlib
import threading
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import interpreter

from engine_core.ops.cuda import backend, device, graphs
from engine_core.runner import engine
from engine_core.sampling import kernels

aten = torch.ops.aten


class _Capturing(TorchDispatchMode):
    """Refuses what a CUDA graph could not record: reading values, and bringing in new ones."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        refused = (aten._local_scalar_dense, aten.nonzero, aten.lift_fresh, aten.bincount)
        assert operation.overloadpacket not in refused, f"{operation} in a graph"
        return operation(*args, **kwargs or {})


class EmulatedGpu:
    dtype = torch.float16  # for tighter comparisons than bf16 allows
    device = torch.device("cpu")
    has_fp8 = True
    capability = 0  # which has no table of tilings
    processors = 1
    memory = 2 << 20

    def __init__(self, index):
        self.uuid = f"GPU-emulated-{index}"
        self.replays = 0

    def adopt_thread(self):
        pass

    def upload(self, values):
        return torch.from_numpy(values).clone()

    def pinned_bytes(self, size):
        return torch.empty(size, dtype=torch.uint8)

    def wait(self):
        pass

    def mark(self):
        return self.wait

    def beside_compute(self):
        return contextlib.nullcontext()

    def capture(self, work):
        def replay():
            self.replays += 1
            with _Capturing():
                work()

        return replay

    def spare_bytes(self, share):
        return int(share * self.memory)

    def export(self, tensor):
        return (tensor.data_ptr() - 512).to_bytes(64, "little"), 512

    def map(self, handle):
        return int.from_bytes(handle, "little")

    def unmap(self, base):
        pass


def scaled_mm(a, b, a_scales, b_scales, *, out_dtype):
    """With a scale for each row and column, and the layouts that torch asks for on a GPU."""
    (rows, depth), columns = a.shape, b.shape[1]
    assert a.dtype == b.dtype == torch.float8_e4m3fn and depth % 16 == columns % 16 == 0
    assert a.is_contiguous() and b.T.is_contiguous()
    for scales, shape in ((a_scales, (rows, 1)), (b_scales, (1, columns))):
        assert (scales.shape, scales.dtype, scales.is_contiguous()) == (shape, torch.float32, True)
    return (a.float() @ b.float() * a_scales * b_scales).to(out_dtype)


def emulate(monkeypatch):
    monkeypatch.setattr(device, "Gpu", EmulatedGpu)
    monkeypatch.setattr(kernels, "on_gpu", lambda logits: True)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    # The interpreter takes milliseconds for each row.
    monkeypatch.setattr(backend.CudaOps, "chunk_tokens", 8)
    monkeypatch.setattr(backend.CudaOps, "step_tokens", 16)
    monkeypatch.setattr(engine, "MAX_ROWS_WITH_DRAFTS", 4)
    monkeypatch.setattr(graphs, "SIZES", (1, 4, 12))
    monkeypatch.setattr(tl.target_info, "current_target", lambda: None)
    _mend_interpreter(monkeypatch)
    _teach_interpreter_narrow_floats(monkeypatch)
    return EmulatedGpu


def _mend_interpreter(monkeypatch):
    patch_tensor, launch = interpreter._patch_lang_tensor, interpreter.GridExecutor.__call__
    turn = threading.Lock()

    def patch_for_numpy_2_4(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def launch_alone(*args, **kwargs):  # it keeps the program's id in a global
        with turn, np.errstate(all="ignore"):
            launch(*args, **kwargs)

    def call_helper(self, *args, **kwargs):  # it would patch the whole language for each call
        if not hasattr(self, "rewritten"):
            self.rewritten = self.rewrite()
        return self.rewritten(*args, **kwargs)

    def patch_language(function, original=interpreter._patch_lang):
        return original(_sees_both_modules)

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_for_numpy_2_4)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_language)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_alone)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call_helper)


def _teach_interpreter_narrow_floats(monkeypatch):
    """It keeps bf16 as integers, which it multiplies as they are, and it rounds towards zero."""
    builder = interpreter.InterpreterBuilder
    cast, convert, dot = builder.cast_impl, builder.create_fp_to_fp, builder.create_dot

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view("f"), tl.float32)

    def rounding_cast(self, source, target):
        if target.scalar == tl.float8e4nv:
            nearest = torch.from_dlpack(source.data).to(torch.float8_e4m3fn).view(torch.uint8)
            return interpreter.TensorHandle(nearest.numpy(), tl.float8e4nv)
        if target.scalar != tl.bfloat16:
            return cast(self, widened(source), target)
        nearest = _nearest_bf16(widened(source).data)
        return interpreter.TensorHandle(nearest.astype(np.uint16), tl.bfloat16)

    def rounding_conversion(self, source, target, mode):
        if target.scalar == tl.float8e4nv:
            return rounding_cast(self, source, target)
        return convert(self, source, target, mode)

    monkeypatch.setattr(builder, "create_fp_to_fp", rounding_conversion)
    monkeypatch.setattr(builder, "create_inline_asm", _run_ptx)
    monkeypatch.setattr(builder, "cast_impl", rounding_cast)
    monkeypatch.setattr(
        builder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    )


def _fma_bf16x2(*operands):
    def fma(widen):
        a, b, c = (widen(np.uint32(x)).view(np.float32) for x in operands)
        return _nearest_bf16(a * b + c)

    return fma(lambda x: x << 16) | fma(lambda x: x >> 16 << 16) << 16


def _nearest_bf16(values):
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


_PTX = {
    "mov.b32": lambda a: a,
    "and.b32": np.bitwise_and,
    "shr.u32": np.right_shift,
    "mul.lo.u32": np.multiply,
    "fma.rn.bf16x2": _fma_bf16x2,
}


def _run_ptx(builder, text, constraints, values, types, is_pure, pack):
    """Runs the few instructions that our inline assembly has, on pairs of 16-bit values."""
    registers = {
        f"${index}": np.ascontiguousarray(value.data).view(np.uint32)
        for index, value in enumerate(values, len(types))
    }
    for statement in text.strip("{ ;}").split(";")[1:]:
        operation, target, *sources = statement.replace(",", "").split()
        operands = (np.uint32(int(x, 0)) if x[0].isdigit() else registers[x] for x in sources)
        registers[target] = _PTX[operation](*operands)
    results = [registers[f"${index}"].view(np.uint16) for index in range(len(types))]
    return SimpleNamespace(get_result=lambda i: interpreter.TensorHandle(results[i], tl.bfloat16))


core = tl.core


def _sees_both_modules():
    """The interpreter patches the modules that it finds among a function's globals."""
