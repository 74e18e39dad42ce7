"""MIGraphX's C API, through ctypes. Every ROCm installation has it, for any version of Python."""

import ctypes
import functools
import importlib.util
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from ctypes import byref, c_bool, c_char_p, c_size_t, c_void_p
from json import dumps
from pathlib import Path

import torch

from qfx.errors import Error
from qfx.ir import types

_NAME = "libmigraphx_c.so.3"
DTYPES = (
    *(torch.bool, torch.float16, torch.float32, torch.float64),
    *(torch.uint8, torch.int8, torch.uint16, torch.int16, torch.int32, torch.int64),
    *(torch.uint32, torch.uint64, torch.float8_e4m3fnuz, torch.float8_e4m3fn, torch.float8_e5m2),
    torch.bfloat16,
)
"""In the order of the library's enums."""
Layout = tuple[list[int], list[int], torch.dtype]
"""A shape's sizes, strides and dtype."""


@functools.cache
def library() -> ctypes.CDLL:
    """AMD's wheel comes first, as it matches the ROCm that is installed beside it."""
    wheel, problems = importlib.util.find_spec("migraphx_libs"), []
    folders = [*((wheel and wheel.submodule_search_locations) or ()), ""]
    for folder in (*folders, os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")):
        try:
            return ctypes.CDLL(os.path.join(folder, _NAME))
        except OSError as error:
            problems.append(str(error))
    raise Error(
        f"The migraphx engine needs MIGraphX, which could not be loaded ({'; '.join(problems)}). "
        "Install AMD's wheel of it, or `apt install migraphx`, for the ROCm that PyTorch has, and "
        "set ROCM_PATH if that is not in /opt/rocm."
    )


@functools.cache
def check_gpu_target() -> None:
    """MIGraphX must run on PyTorch's own HIP, or the streams of one mean nothing to the other."""
    remedy = f"Install the MIGraphX of PyTorch's ROCm, whose HIP is {torch.version.hip}."
    try:
        Handle("target", b"gpu")
    except Error as error:
        raise Error(f"MIGraphX cannot start on the GPU. {error} {remedy}") from error
    if len(found := hip_runtimes(Path("/proc/self/maps").read_text())) > 1:
        raise Error(f"MIGraphX and PyTorch have loaded two HIPs: {' and '.join(found)}. {remedy}")


def hip_runtimes(maps: str) -> list[str]:
    return sorted(set(re.findall(r"/.*/libamdhip64[^/\s]*\.so[.\d]*", maps)))


@functools.cache
def _function(name: str) -> "ctypes._NamedFuncPointer":
    return getattr(library(), f"migraphx_{name}")


def call(function: str, *args: object) -> None:
    if status := _function(function)(*args):
        raise Error(
            f"MIGraphX's {function} failed with status {status}, and printed why to stderr."
        )


def query(function: str, *args: object, kind: type = c_void_p) -> types.Handle:
    """Call a function whose first parameter is its result. A pointer stays the library's."""
    call(function, byref(result := kind()), *args)
    return result


class Handle:
    """An object of the library's that is ours to destroy."""

    def __init__(self, kind: str, *args: object, by: str | None = None) -> None:
        self._as_parameter_ = query(by or f"{kind}_create", *args)
        self._destroy = _function(f"{kind}_destroy")

    def __del__(self) -> None:
        if "_destroy" in self.__dict__:
            self._destroy(self)


@functools.cache
def _first_type() -> int:
    """The C enum's value for bool. Releases differ in how many types they list before it."""
    for code in range(4, 16):
        shape = Handle("shape", code, by="shape_create_scalar")
        if query("shape_bytes", shape, kind=c_size_t).value == 8:
            return code - DTYPES.index(torch.float64)
    raise Error("This MIGraphX numbers its types in an unknown way. Use ROCm 7.")


def shape(sizes: Sequence[int], dtype: torch.dtype) -> Handle:
    code = _first_type() + DTYPES.index(dtype)
    if not sizes:
        return Handle("shape", code, by="shape_create_scalar")
    return Handle("shape", code, (c_size_t * len(sizes))(*sizes), c_size_t(len(sizes)))


def layout(shape: Handle | c_void_p) -> Layout:
    def sizes(function: str) -> list[int]:
        data = query(function, byref(count := c_size_t()), shape, kind=ctypes.POINTER(c_size_t))
        return data[: count.value]

    code = query("shape_type", shape, kind=ctypes.c_int).value
    return sizes("shape_lengths"), sizes("shape_strides"), DTYPES[code - _first_type()]


def _instructions(items: Sequence[Handle]) -> Handle:
    pointers = (c_void_p * len(items))(*(item._as_parameter_ for item in items))
    return Handle("instructions", pointers, c_size_t(len(items)))


class Program:
    """A MIGraphX program: a new one, or the one in a file."""

    def __init__(self, path: Path | None = None) -> None:
        if path is None:
            self.handle = Handle("program")
        else:
            self.handle = Handle("program", bytes(path), Handle("file_options"), by="load")
        self._given = Handle("program_parameters")

    def _add(self, what: str, *args: object) -> Handle:
        main = query("program_get_main_module", self.handle)
        return Handle("instruction", main, *args, by=f"module_add_{what}")

    def add_parameter(self, name: str, sizes: Sequence[int], dtype: torch.dtype) -> Handle:
        return self._add("parameter", name.encode(), shape(sizes, dtype))

    def add_literal(self, tensor: torch.Tensor) -> Handle:
        data = tensor.contiguous()
        return self._add("literal", shape(data.shape, data.dtype), c_void_p(data.data_ptr()))

    def add(self, op: str, inputs: Sequence[Handle], attributes: Mapping[str, object]) -> Handle:
        operation = Handle("operation", op.encode(), dumps(attributes).encode())
        return self._add("instruction", operation, _instructions(inputs))

    def add_return(self, results: Sequence[Handle]) -> None:
        self._add("return", _instructions(results))

    def compile(self, target: str, exhaustive_tune: bool = False) -> None:
        """For tensors that are on the target's device already."""
        options = Handle("compile_options")
        call("compile_options_set_offload_copy", options, c_bool(False))
        call("compile_options_set_exhaustive_tune_flag", options, c_bool(exhaustive_tune))
        call("program_compile", self.handle, Handle("target", target.encode()), options)

    def parameters(self) -> dict[str, Handle]:
        """Each parameter's shape."""
        kind = "program_parameter_shapes"
        shapes, found = Handle(kind, self.handle, by="program_get_parameter_shapes"), {}
        names = (c_char_p * query(f"{kind}_size", shapes, kind=c_size_t).value)()
        call(f"{kind}_names", names, shapes)
        for name in names:
            found[name.decode()] = own = shape((), torch.bool)
            call("shape_assign_to", own, query(f"{kind}_get", shapes, name))
        return found

    def result_layouts(self) -> list[Layout]:
        shapes = Handle("shapes", self.handle, by="program_get_output_shapes")
        count = query("shapes_size", shapes, kind=c_size_t).value
        return [layout(query("shapes_get", shapes, c_size_t(i))) for i in range(count)]

    def bind(self, name: bytes, shape: Handle, address: int) -> None:
        """Say where a parameter is, for the runs that follow."""
        argument = Handle("argument", shape, c_void_p(address))
        call("program_parameters_add", self._given, name, argument)

    def run(self, stream: int | None) -> Handle:
        """Run in order with a HIP stream's work, or else at once. Returns the results' owner."""
        if stream is None:
            return Handle("arguments", self.handle, self._given, by="program_run")
        queue = c_void_p(stream), b"ihipStream_t"
        return Handle("arguments", self.handle, self._given, *queue, by="program_run_async")

    def save(self, path: Path) -> None:
        call("save", self.handle, bytes(path), Handle("file_options"))

    def to_bytes(self) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            self.save(path := Path(folder, "program.mxr"))
            return path.read_bytes()

    @staticmethod
    def from_bytes(contents: bytes) -> "Program":
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "program.mxr")).write_bytes(contents)
            return Program(path)


def result_address(results: Handle, index: int) -> int:
    """Where one result of `Program.run` is."""
    return query("argument_buffer", query("arguments_get", results, c_size_t(index))).value
