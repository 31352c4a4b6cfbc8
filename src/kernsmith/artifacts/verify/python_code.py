"""Read a package's Python code, without running it, for what importing the package would do."""

import ast
import re
import sys
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from pathlib import Path

from kernsmith.artifacts.binaries.binary import installed_name
from kernsmith.artifacts.binaries.wheelfile import Wheel
from kernsmith.core.runtime import threads

# The ways in which Python code loads a library itself, or changes how the next one is loaded.
_LOADS_BY_HAND = re.compile(
    rb"\b(ctypes|cffi|load_library|load_module|dlopen|setdlopenflags|pathfinder)\b"
)
_SELDOM_PACKED = re.compile(r"tests?|examples?|benchmarks?|docs?|scripts|tools")


def module_name(path: str) -> str:
    """Return the dotted name of the module in a file under site-packages."""
    folder, _, file = path.rpartition("/")
    return (
        f"{folder}/{file.partition('.')[0]}".strip("/").replace("/", ".").removesuffix(".__init__")
    )


class PythonCode:
    """The .py files of one package, which are read only when a question needs them."""

    def __init__(self, files: Collection[str], read: Callable[[str], bytes]) -> None:
        self._paths = {module_name(path): path for path in files if path.endswith(".py")}
        self._tops = {module_name(path).partition(".")[0] for path in files}
        self._read = read

    @cached_property
    def _text(self) -> bytes:
        return b"\n".join(map(self._read, self._paths.values()))

    @cached_property
    def loads_by_hand(self) -> bool:
        """Whether it has the means to load a library that the loader wouldn't find."""
        return bool(_LOADS_BY_HAND.search(self._text))

    @classmethod
    def of_wheel(cls, wheel: Wheel) -> "PythonCode":
        sources = {installed_name(name): text for name, text in wheel.python_sources().items()}
        return cls([*map(installed_name, wheel.files)], sources.__getitem__)

    @classmethod
    def of_source(cls, project: Path) -> "PythonCode":
        """Read the packages in a project's folder, as far as they can be told without a build."""
        paths: dict[str, Path] = {}
        for root in (project, project / "src", project / "python"):
            for init in root.glob("*/__init__.py"):
                if not _SELDOM_PACKED.fullmatch(init.parent.name):
                    files = filter(Path.is_file, init.parent.rglob("*.py"))
                    paths |= {str(path.relative_to(root)): path for path in files}
        return cls(paths, lambda name: paths[name].read_bytes())

    def certain_imports(self) -> set[str]:
        """Return the modules that importing its top-level names is sure to import."""
        tops = self._tops & self._paths.keys()
        return {
            name for top in tops for name, is_certain in self.imports_of(top).items() if is_certain
        }

    def mentions(self, name: str) -> bool:
        """Tell whether a name occurs anywhere in it."""
        return bool(re.search(rb"\b%s\b" % re.escape(name.encode()), self._text))

    def is_third_party(self, module: str) -> bool:
        """Tell whether a module belongs neither to this package nor to the standard library."""
        top = module.partition(".")[0]
        return top not in self._tops and top not in sys.stdlib_module_names

    def imports_of(self, top: str) -> dict[str, bool]:
        """Return the modules that importing `top` reaches, in order.

        With each comes whether it is certain: under no `try` and no `if`.
        """
        reached: dict[str, bool] = {}

        def visit(name: str, *, is_certain: bool) -> None:
            if name in reached and (reached[name] or not is_certain):
                return
            if "." in name:
                visit(name.rpartition(".")[0], is_certain=is_certain)
            reached[name] = is_certain
            for imported, is_unguarded in self._imports_in(name):
                visit(imported, is_certain=is_certain and is_unguarded)

        visit(top, is_certain=True)
        return reached

    def syntax_of(self, module: str) -> ast.Module:
        """Parse one of its modules. One that isn't its own, or doesn't parse, comes back empty."""
        source = self._read(self._paths[module]) if module in self._paths else b""
        try:
            with threads.catching_warnings():
                return ast.parse(source)
        except (SyntaxError, ValueError, RecursionError, MemoryError):  # The last two: nesting.
            return ast.parse("")

    def _imports_in(self, module: str) -> Iterator[tuple[str, bool]]:
        is_package = self._paths.get(module, "").endswith("__init__.py")
        package = module.split(".") if is_package else module.split(".")[:-1]
        for statement, is_unguarded in statements_at_import(self.syntax_of(module)):
            if isinstance(statement, ast.Import):
                yield from ((alias.name, is_unguarded) for alias in statement.names)
            elif isinstance(statement, ast.ImportFrom):
                start = package[: len(package) + 1 - statement.level] if statement.level else []
                base = ".".join(filter(None, [*start, statement.module]))
                yield from ((f"{base}.{alias.name}", is_unguarded) for alias in statement.names)


def statements_at_import(
    node: ast.AST, *, is_unguarded: bool = True
) -> Iterator[tuple[ast.stmt, bool]]:
    """Yield the statements that run at import, each with whether no `try` or `if` is above it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child, is_unguarded
        if isinstance(child, ast.ClassDef):
            yield from statements_at_import(child, is_unguarded=is_unguarded)
        elif not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr):
            yield from statements_at_import(child, is_unguarded=False)
