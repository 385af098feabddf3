"""Makes AMD code objects with TVM's own LLVM and any recent lld. ROCm need not be installed."""

import contextlib
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...errors import Error
from ...hardware.stderr import without_rocm_warnings
from .. import overrides

_OLDEST_LINKER = 19  # older ones do not know this LLVM's code objects
_LINKERS = (
    *(f"ld.lld-{v}" for v in range(30, _OLDEST_LINKER - 1, -1)),
    "/opt/rocm/llvm/bin/ld.lld",
    "ld.lld",
)
_INSTALL = f"install lld {_OLDEST_LINKER} or later (Debian: apt install lld-22)"


def find_linker() -> str | None:
    return next(filter(None, map(shutil.which, _LINKERS)), None)


@contextlib.contextmanager
def callbacks(link: bool) -> Iterator[None]:
    """For one build. Without `link`, the module holds an object file and is good only for its text."""
    # TVM lowers math to LLVM's own intrinsics. ROCm's bitcode, as TVM picks it, would flush subnormals.
    with (
        overrides.callback("tvm_callback_rocm_bitcode_path", lambda *_: []),
        overrides.callback("tvm_callback_rocm_link", _link if link else bytes),
        without_rocm_warnings(),
    ):
        yield


def _link(code: bytes) -> bytes:
    linker = find_linker()
    if linker is None:
        raise Error(f"building for ROCm needs a linker: {_INSTALL}. `tvm_fp8.assembly` works without one")
    with tempfile.TemporaryDirectory() as folder:
        source, linked = Path(folder, "kernels.o"), Path(folder, "kernels.co")
        source.write_bytes(bytes(code))
        command = [linker, "--no-undefined", "-shared", str(source), "-o", str(linked)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode == 0:
            return linked.read_bytes()
    if missing := re.findall(r"undefined (?:\w+ )?symbol: (\S+)", result.stderr):
        raise Error(f"the kernel calls {', '.join(missing)}, which ROCm builds do not link: write it in TIR")
    raise Error(f"{linker} cannot link the code object: {_INSTALL}\n{result.stderr}")
