"""Whether a toolkit and a host compiler work together, found by compiling a few lines once."""

import os
from pathlib import Path

from kernsmith.arch import Version
from kernsmith.errors import KernsmithError
from kernsmith.launcher import step
from kernsmith.runtime import process, storage
from kernsmith.runtime.diagnose import CommandError, Findings
from kernsmith.toolchain.cuda.toolkits import Toolkit
from kernsmith.toolchain.host import Compiler, file_identity

# From each glibc on, the first CUDA whose headers agree with it, for choosing a download.
_OLDEST_CUDA = {Version(2, 41): Version(13, 0), Version(2, 43): Version(13, 2)}
_SOURCE = "#include <cmath>\n#include <string>\n__global__ void k(float* x) { *x = sqrtf(*x); }\n"


def oldest_cuda(glibc: Version | None) -> Version:
    return max(
        (c for first, c in _OLDEST_CUDA.items() if glibc and glibc >= first), default=Version(0, 0)
    )


def problem(toolkit: Toolkit, cxx: Compiler) -> KernsmithError | None:
    message = f"{toolkit} can't compile with {cxx}"
    if not toolkit.release or not cxx.version:
        if toolkit.version >= (oldest := oldest_cuda(cxx.glibc)):
            return None
        fix = f"Pass --cuda-version {oldest} or later, or set CXX to conda-forge's g++."
        return KernsmithError(f"{message}: glibc {cxx.glibc} is too new for it", fix)
    if not (output := _errors(toolkit, cxx)):
        return None
    findings = Findings()
    findings.feed(output)
    error = CommandError(message, findings)
    return KernsmithError(f"{message}: {error.cause or error.details}".rstrip("."), error.fix)


def _errors(toolkit: Toolkit, cxx: Compiler) -> str:
    patched = storage.signature(toolkit.include / "crt/math_functions.h")
    key = storage.digest(
        toolkit.home, file_identity(toolkit.nvcc), patched, cxx.identity, step.variables()
    )
    memo = storage.user_cache() / "proofs" / key
    if memo.exists():
        return memo.read_text(errors="replace")
    import tempfile

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "proof.cu").write_text(_SOURCE)
        nvcc = process.program(toolkit.nvcc)["-ccbin", cxx.path, "--compile", "proof.cu"]
        answer = process.ask(nvcc.with_cwd(folder))
    errors = f"{answer.out}{answer.err}exit status {answer.status}\n" if answer.status else ""
    # A failure may be the moment's, as a full disk is. Only a dry run finds no cache folder.
    if not errors and os.access(storage.user_cache(), os.W_OK):
        storage.write(memo, errors)
    return errors
