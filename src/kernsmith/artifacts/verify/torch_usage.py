"""Find what a package's import needs of torch's Python side, and this torch no longer has."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from kernsmith import probes
from kernsmith.artifacts.verify.python_code import PythonCode, statements_at_import
from kernsmith.compile.launcher.protocol import UNTRACED
from kernsmith.core.fingerprint import Memo
from kernsmith.core.runtime import process
from kernsmith.core.runtime.process import Command
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.python import interpreter, torch_releases

# Every torch has these, so a package that uses no more spares an import of torch.
_ALWAYS_THERE = ("torch.Tensor", "torch.nn.Module", "torch.autograd.Function", "torch.ops")
_ALWAYS_THERE_TOO = {"torch", "torch.nn", "torch.nn.functional", "torch.autograd", "torch.no_grad"}
# For what is known to be gone, the last release that has it.
_LAST_WITH = {"torch.jit": "2.14", "torch._six": "1.13"}


def last_release_for(error: str) -> str:
    """Return the last torch that has what a Python error says is missing, or "" if that isn't known."""
    missing = re.search(
        r"module '(torch[\w.]*)' has no attribute '(\w+)'|No module named '(torch[\w.]+)'", error
    )
    return _last_release_with(".".join(filter(None, missing.groups()))) if missing else ""


def _last_release_with(name: str) -> str:
    return next((last for prefix, last in _LAST_WITH.items() if name.startswith(prefix)), "")


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        inner = _dotted(node.value)
        return inner and f"{inner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _names_in(statement: ast.stmt) -> Iterator[str]:
    """Yield the dotted names that a statement evaluates or imports, but not those in its body."""
    if isinstance(statement, ast.Import):
        yield from (alias.name for alias in statement.names)
    elif isinstance(statement, ast.ImportFrom) and not statement.level:
        yield from (f"{statement.module}.{alias.name}" for alias in statement.names)
    for child in ast.iter_child_nodes(statement):
        if isinstance(child, ast.expr) and not isinstance(child, ast.Lambda):
            yield from map(_dotted, ast.walk(child))


def _missing(environment: BuildEnvironment, python: Command, names: list[str]) -> list[str]:
    """Return the names that the build's torch lacks. Asking takes an import, so the answer is kept."""
    if not names:
        return []
    memo = Memo(environment.work / "torch-names.memo", environment.identity, names)
    if remembered := memo.recall():
        return list(remembered.result["missing"])
    command = python[probes.path("find_in_torch.py"), names]
    asked = process.capture(command.with_env(**{UNTRACED: "1"}))
    answer = interpreter.parse_answer(asked.out)
    if not answer:
        return []
    memo.remember(missing=answer["missing"])
    return list(answer["missing"])


def warn_of_removed_names(
    environment: BuildEnvironment, project: Path, preloaded: Command | None = None
) -> None:
    """Warn, before the long compile, if a project's import is sure to fail on this torch.

    `preloaded` is a Python that has imported that torch already.
    """
    python = environment.python
    torch = environment.torch
    if not (python and torch):
        return
    code = PythonCode.of_source(project)
    users = {}
    for module in sorted(code.certain_imports()):
        for statement, is_unguarded in statements_at_import(code.syntax_of(module)):
            for name in _names_in(statement) if is_unguarded else ():
                if name.startswith("torch.") and not name.startswith(_ALWAYS_THERE):
                    users[name] = module
    names = sorted(users.keys() - _ALWAYS_THERE_TOO)
    asked = preloaded or process.program(python.executable)["-B"]
    for name in _missing(environment, asked, names)[:3]:
        last = _last_release_with(name)
        older = last and torch_releases.best(
            environment.toolchain.cuda, python.version, f"<={last}.9"
        )
        advice = f"torch {older} has it: pass --torch {older}" if older else "Try an older --torch"
        environment.runner.warn(
            f"{users[name]} uses {name} at import, and {torch} has no such thing. {advice}"
        )
