"""How kernels are compiled, cached and given their arguments.

A task is a C function of (job, item). The job is a named tuple of addresses and numbers, which
costs far less to pass than arrays do and which any thread can read.
"""

import functools
import hashlib
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import numba
from llvmlite import ir
from numba import types
from numba.core.datamodel.registry import default_manager
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin

FLOATS = types.CPointer(types.float32)
HALVES = types.CPointer(types.uint16)  # numba has no float16 on the CPU.
INTS = types.CPointer(types.int64)
INT = types.int64

# Each of these is an address in Python, and a typed pointer inside a kernel.
Floats = Annotated[Any, FLOATS]
Halves = Annotated[Any, HALVES]
Ints = Annotated[Any, INTS]

Function = Callable[..., Any]

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_SOURCES_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:12]


def inline(function: Function) -> Function:
    """Compiles a function that is inlined into the kernels that call it."""
    only_for_kernels: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    compiled: Function = numba.njit(
        function, forceinline=True, error_model="numpy", **only_for_kernels
    )
    return compiled


def entry_point(signature: Any) -> Callable[[Function], Function]:
    """Compiles a kernel that Python calls, and that releases the GIL."""
    return lambda function: _cached(numba.njit, function, signature, nogil=True)


def task(function: Function) -> Any:
    """Compiles a kernel that a `Team` runs, once for each item of a job."""
    return _cached(numba.cfunc, function, types.void(INTS, INT))


def _cached(compiler: Function, function: Function, signature: Any, **options: Any) -> Any:
    # numba notices edits only to a function's own file, but it names cache files by this name.
    function.__qualname__ += f"_{_SOURCES_DIGEST}"
    return compiler(signature, cache=True, error_model="numpy", **options)(function)


def instruction(signature: Any, name: Any = None) -> Callable[[Function], Function]:
    """Lets kernels call a function that emits LLVM IR from `(builder, *arguments)`.

    Kernels call it without the builder, or through `name` if that is given, such as an operator.
    """

    def register(emit: Function) -> Function:
        key = name or emit
        template = type(emit.__name__, (ConcreteTemplate,), {"key": key, "cases": [signature]})
        infer_global(key, types.Function(template))
        lower_builtin(key, *signature.args)(lambda _, builder, __, args: emit(builder, *args))
        return emit

    return register


@functools.cache
def job_layout(job_class: Any) -> struct.Struct:
    """Returns a layout with one word for each field. The format code of an address is "P"."""
    numbers = {int: "q", bool: "q", float: "d"}
    fields = get_type_hints(job_class).values()
    return struct.Struct("".join(numbers.get(field, "P") for field in fields))


def job_reader(job_class: Any) -> Function:
    """Returns an instruction that reads a job which was packed with `job_layout`."""
    numbers = {int: INT, bool: INT, float: types.float64}
    hints = get_type_hints(job_class, include_extras=True).values()
    fields = [numbers.get(hint) or hint.__metadata__[0] for hint in hints]
    job_type = types.NamedTuple(fields, job_class)
    layout = default_manager[job_type].get_value_type()

    @instruction(job_type(INTS))
    def read(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        return builder.load(builder.bitcast(address, layout.as_pointer()))

    return read
