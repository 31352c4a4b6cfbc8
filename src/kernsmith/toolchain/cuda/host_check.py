"""Whether a toolkit and a host compiler work together, found by compiling a few lines once."""

import os
from contextlib import suppress
from pathlib import Path

from kernsmith.core.arch import Version
from kernsmith.core.compilers import compiler_variables
from kernsmith.core.errors import KernsmithError
from kernsmith.core.fingerprint import Inputs, Memo
from kernsmith.core.runtime import process, storage, threads
from kernsmith.core.runtime.diagnose import CommandError, Diagnosis
from kernsmith.core.runtime.runner import Runner
from kernsmith.toolchain.cuda.toolkits import Toolkit
from kernsmith.toolchain.host import Compiler

# From each glibc on, the first CUDA whose headers agree with it, for choosing a download.
_OLDEST_CUDA = {Version(2, 41): Version(13, 0), Version(2, 43): Version(13, 2)}
_SOURCE = "#include <cmath>\n#include <string>\n__global__ void k(float* x) { *x = sqrtf(*x); }\n"


def oldest_cuda(glibc: Version | None) -> Version:
    """Return the first CUDA whose headers agree with this C library's."""
    needed = [cuda for first, cuda in _OLDEST_CUDA.items() if glibc and glibc >= first]
    return max(needed, default=Version(0, 0))


def problem(runner: Runner, toolkit: Toolkit, cxx: Compiler) -> KernsmithError | None:
    """Say why the two don't work together, or return None. For a download, a table has to do."""
    message = f"{toolkit} can't compile with {cxx}"
    if not toolkit.release or not cxx.version:
        oldest = oldest_cuda(cxx.glibc)
        if toolkit.version >= oldest:
            return None
        fix = f"Pass --cuda-version {oldest} or later, or set CXX to conda-forge's g++."
        return KernsmithError(f"{message}: glibc {cxx.glibc} is too new for it", fix)
    output = threads.once((toolkit, cxx), lambda: _trial_compile(runner, toolkit, cxx))
    if not output:
        return None
    diagnosis = Diagnosis(output)
    error = CommandError(message, diagnosis)
    return KernsmithError(f"{message}: {error.cause or error.details}".rstrip("."), error.fix)


def _trial_compile(runner: Runner, toolkit: Toolkit, cxx: Compiler) -> str:
    """Return the output of a compile that fails, or "" if it works."""
    pair = (toolkit.home, cxx.identity, cxx.search_path, compiler_variables())
    memo = Memo(storage.user_cache() / "proofs" / f"{storage.digest(pair)}.memo", pair)
    if memo.recall():
        return ""
    import tempfile

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "proof.cu").write_text(_SOURCE)
        nvcc = process.program(toolkit.nvcc)["-ccbin", cxx.path, "--compile", "proof.cu"]
        answer = process.capture(nvcc.with_cwd(folder))
    if answer.status:  # It isn't remembered: the cause may pass, as a full disk does.
        return f"{answer.out}{answer.err}exit status {answer.status}\n"
    with suppress(OSError):  # Without a cache folder, each build tries again.
        runner.do(storage.user_cache().mkdir, parents=True, exist_ok=True)
    if os.access(storage.user_cache(), os.W_OK):
        memo.remember(Inputs([toolkit.include / "crt/math_functions.h", toolkit.nvcc]))
    return ""
