"""A compiled kernel as bytes: the host's LLVM IR and the device's binary, which load with no C compiler."""

import io
import struct
import tempfile
import zipfile
from pathlib import Path

import tvm
import tvm_ffi

from ..errors import Error

ENTRY_POINT = "main"
_HOST = "host.ll"  # every other member of an archive is a device module, named by its kind


def pack(module: tvm.runtime.Module) -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HOST), module.inspect_source("ll"))
        if module.imports:
            kind, binary = _device_module(module)
            archive.writestr(zipfile.ZipInfo(kind), binary)
    return data.getvalue()


def load(entry: bytes) -> tvm_ffi.Function:
    """Raises BadZipFile for a damaged archive."""
    return _function(members(entry))


def _device_module(module: tvm.runtime.Module) -> tuple[str, bytes]:
    """The kind and the bytes of the one imported module, cut from what TVM embeds in a shared library."""
    (device,) = module.imports
    blob = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()
    label = struct.pack("<Q", len(device.kind)) + device.kind.encode()
    return device.kind, blob[blob.index(label) + len(label) + struct.calcsize("<Q") :]


def members(entry: bytes) -> dict[str, bytes]:
    """Raises BadZipFile for a damaged entry: each member carries a checksum."""
    try:
        with zipfile.ZipFile(io.BytesIO(entry)) as archive:
            return {_HOST: archive.read(_HOST)} | {name: archive.read(name) for name in archive.namelist()}
    except Exception as error:  # damage to a header shows as any of half a dozen exceptions
        raise zipfile.BadZipFile from error


def _function(parts: dict[str, bytes]) -> tvm_ffi.Function:
    try:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, _HOST).write_bytes(parts.pop(_HOST))
            module = tvm_ffi.load_module(Path(scratch, _HOST))  # for good: a CUDA graph may hold its kernels
    except OSError as error:
        raise Error(
            f"loading a kernel takes a temporary file ({error}): set TMPDIR to a writable folder"
        ) from None
    for kind, data in parts.items():
        module.import_module(tvm.get_global_func(f"ffi.Module.load_from_bytes.{kind}")(data))
    return module[ENTRY_POINT]
