"""How targets relate to each other: `extends`, `depends`, and the files that they write."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from kernsmith.builds.targets.target import (
    Target,
    TargetDeclaration,
    strings_in,
)
from kernsmith.core import limits
from kernsmith.core.errors import SettingError, suggestion
from kernsmith.core.settings import config

_NOT_INHERITED = ("sources", "cxx-sources", "output", "exports")


def with_inherited(written: Mapping[str, TargetDeclaration]) -> dict[str, TargetDeclaration]:
    """Return each declaration with what it inherits, but for those that exist only to be extended."""
    extended = dict(written)
    ancestors: dict[str, list[str]] = {}  # Of each, from the weakest to the strongest.
    for name in in_order(written, written, "extends"):
        table = written[name].table
        parents = strings_in(table, "extends", written[name].where)
        ancestors[name] = _first_and_last(
            [each for parent in parents for each in (*ancestors[parent], parent)]
        )
        for ancestor in reversed(ancestors[name]):
            settings = written[ancestor].table.items()
            table = _merged(
                {key: value for key, value in settings if key not in _NOT_INHERITED}, table
            )
        extended[name] = replace(written[name], table=table)
    templates = {
        name
        for names in ancestors.values()
        for name in names
        if not written[name].table.keys() & {"sources", "cxx-sources"}
    }
    return {name: declaration for name, declaration in extended.items() if name not in templates}


def _first_and_last(names: list[str]) -> list[str]:
    """Drop the repeats between a name's first and last place, which would double with each level.

    Both ends count: the first of two include folders wins, and the last of two flags.
    """
    last = {name: place for place, name in enumerate(names)}
    first = {name: place for place, name in reversed(list(enumerate(names)))}
    return [name for place, name in enumerate(names) if place in (first[name], last[name])]


def _merged(parent: config.Table, own: config.Table) -> config.Table:
    """Lay a table over its parent. Lists add up, but for the archs; any other value replaces."""
    merged = parent | own
    for key in (parent.keys() & own.keys()) - {"kind", "arch", "min-arch", "rdc", "extends"}:
        if isinstance(parent[key], dict) and isinstance(own[key], dict):
            merged[key] = _merged(parent[key], own[key])
        else:
            merged[key] = config.as_list(parent[key]) + config.as_list(own[key])
    return merged


def in_order(names: Iterable[str], known: Mapping[str, TargetDeclaration], key: str) -> list[str]:
    """Return `names` and all that they name under `key`, each after those that it names."""
    depths: dict[str, int] = {}  # The longest chain that starts at each.

    def visit(name: str, path: list[str]) -> int:
        where = known[name].where
        if len(path) + depths.get(name, 0) > limits.NESTING:
            raise limits.too_deep(f"{known[path[0]].where}: `{key}`")
        if name in depths:
            return depths[name]
        if name in path:
            cycle = " -> ".join([*path[path.index(name) :], name])
            raise SettingError(f"{where}: `{key}` makes a cycle: {cycle}", "Remove one link.")
        depth = 0
        for other in strings_in(known[name].table, key, where):
            if other not in known:
                problem = f"{where}: {key} names no target: {other!r}"
                raise SettingError(problem, suggestion(other, known))
            depth = max(depth, 1 + visit(other, [*path, name]))
        depths[name] = depth
        return depth

    for name in names:
        visit(name, [])
    return list(depths)


def with_dependencies(names: Iterable[str], known: Mapping[str, Target]) -> list[Target]:
    """Return these targets and all that they depend on, each after its dependencies."""
    declarations = {name: target.declaration for name, target in known.items()}
    return [known[name] for name in in_order(names, declarations, "depends")]


def check_outputs(targets: Iterable[Target]) -> None:
    """Refuse two targets that write one file."""
    owners: dict[str, str] = {}
    for target in targets:
        if (owner := owners.setdefault(target.output, target.name)) != target.name:
            problem = f"targets {owner} and {target.name} both write {target.output}"
            raise SettingError(problem, "Give one another output.")
