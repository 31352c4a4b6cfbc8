"""uv is the oracle: for a generated index and request, both make the same environment or both fail."""

import hashlib
import json
import random

import pytest
from projects import Index, pure_project
from support import snapshot, virtualenv, write
from upstreams import UV, commit

NAMES = [f"ks_{letter}" for letter in "abcde"]
BOUNDS = ["", "", "", ">=2", "<2", "<3", "==2", "!=3"]
MARKERS = ["", "", "", " ; python_version >= '3'", " ; os_name == 'nt'"]
FLAGS = [
    *(["--no-deps"], ["-U"], ["--resolution=lowest"], ["--only-binary=:all:"], ["--exact"]),
    *(["--no-binary=ks_b"], ["--reinstall"], ["--upgrade-package=ks_c"], ["--pre"]),
]
SETTINGS = [
    'resolution = "lowest-direct"',
    "no-build = true",
    'constraint-dependencies = ["ks_d<2"]',
    'override-dependencies = ["ks_e==1"]',
]


def requirement(dice, names):
    return dice.choice(names) + dice.choice(["", "", "[more]"]) + dice.choice(BOUNDS)


def dependencies(dice, names):
    needs = [
        requirement(dice, names) + dice.choice(MARKERS)
        for _ in range(dice.randrange(3) if names else 0)
    ]
    return needs + [f"{dice.choice(names)} ; extra == 'more'"] * bool(names) if names else []


def fill(dice, index):
    files = []
    for number, name in enumerate(NAMES):
        for version in sorted(dice.sample(["1", "2", "3", "4rc1"], dice.randint(2, 4))):
            needs = dependencies(dice, NAMES[number + 1 :])
            extra = ["Provides-Extra: more"]
            kinds = dice.choice([["wheel"]] * 6 + [["sdist"], ["wheel", "sdist"]])
            if "wheel" in kinds:
                module = {f"{name}.py": f"'wheel {version}'", f"{name}_only_{version}/x.py": ""}
                files.append(index.wheel(name, version, needs, files=module, more=extra))
            if "sdist" in kinds:
                files.append(
                    index.sdist(name, version, needs, code=f"'sdist {version}'", more=extra)
                )
    return files


def direct_line(dice, user, files):
    """A wheel or an sdist by its URL, a folder or a repository."""
    kind = dice.choice(["file", "file", "folder", "git"])
    if kind == "file":
        file = dice.choice(files)
        digest = dice.choice([hashlib.sha256(file.read_bytes()).hexdigest()] * 4 + ["0" * 64])
        url = file.as_uri() + dice.choice(["", f"#sha256={digest}"])
        return dice.choice([url, f"{file.name.partition('-')[0]} @ {url}"])
    name = dice.choice(["ks_own", "ks_a"])
    tree = pure_project(
        user.cwd / "project", name, "2", dependencies(dice, NAMES[1:]), code="'own'"
    )
    if kind == "folder":
        return dice.choice(["./project", f"{name} @ {tree.as_uri()}"])
    commit(tree, "v2")
    return dice.choice([f"git+{tree.as_uri()}@v2", f"{name} @ git+{tree.as_uri()}"])


def request(dice, user, files):
    lines = [requirement(dice, NAMES) + dice.choice(MARKERS) for _ in range(dice.randint(1, 2))]
    if dice.random() < 0.3:
        lines.append(direct_line(dice, user, files))
    flags = dice.choice(FLAGS) if dice.random() < 0.4 else []
    if dice.random() < 0.25:
        write(user.cwd, {"pins.txt": dice.choice(NAMES) + dice.choice(BOUNDS[3:])})
        flags = [*flags, "-c", "pins.txt"]
    if dice.random() < 0.2:
        write(user.cwd, {"pyproject.toml": f"[tool.uv]\n{dice.choice(SETTINGS)}"})
    write(user.cwd, {"in.txt": "\n".join(lines)})
    form = dice.choice(["words", "words", "file", "file", "hashes", "lock"])
    if form in ("words", "file"):
        return [*flags, *(lines if form == "words" else ["-r", "in.txt"])]
    name = "pylock.toml" if form == "lock" else "hashes.txt"
    if user.run(UV, "pip", "compile", "in.txt", "--generate-hashes", "-o", name).status:
        return [*flags, "-r", "in.txt"]
    if form == "hashes" and dice.random() < 0.3:
        write(user.cwd, {name: (user.cwd / name).read_text().replace("sha256:", "sha256:0", 2)})
    return [*flags, "-r", name, *["--require-hashes"] * (form == "hashes" and dice.random() < 0.5)]


def environment(python):
    """Each package's files, and where it came from."""
    [site] = python.parents[1].glob("lib/*/site-packages")
    files = {name: data for name, data in snapshot(site).items() if "__pycache__" not in name}
    folders = {path.name for path in site.iterdir()} - {"__pycache__"}
    origins = {name: json.loads(files[name]) for name in files if name.endswith("direct_url.json")}
    for origin in origins.values():
        origin.get("archive_info", {}).clear()  # We add the hash.
    return folders, {name: files[name] for name in files if ".dist-info/" not in name}, origins


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 8)) for seed in range(300)]
)
def test_a_generated_request_gives_uvs_environment(user, tmp_path, seed):
    dice = random.Random(seed)
    index = Index(tmp_path / "index")
    files = fill(dice, index)
    user.env |= {
        "UV_DEFAULT_INDEX": index.url,
        "UV_CACHE_DIR": tmp_path / "uv",
        "TORCH_CUDA_ARCH_LIST": "8.0",
    }
    ours, theirs = (virtualenv(tmp_path / name) for name in ("ours", "theirs"))
    for file in dice.sample(files, dice.choice([0, 0, 1, 3])):
        name, version = file.name.removesuffix(".tar.gz").split("-")[:2]
        for python in (ours, theirs):
            user.run(
                UV, "pip", "install", "--no-deps", f"--python={python}", f"{name}=={version}"
            ).ok()
    arguments = request(dice, user, files)
    before = snapshot(ours.parents[1])

    # Ours comes first, so that an answer of ours which stayed in uv's cache would show.
    outcome = user("install", f"--python={ours}", *arguments)
    oracle = user.run(UV, "pip", "install", f"--python={theirs}", *arguments)
    print(arguments, outcome.text, oracle.text)
    if oracle.status:
        outcome.fails()
        assert snapshot(ours.parents[1]) == before
    else:
        outcome.ok()
        assert environment(ours) == environment(theirs)
        user("install", f"--python={ours}", *arguments).ok()
        user.run(UV, "pip", "install", f"--python={theirs}", *arguments).ok()
        assert environment(ours) == environment(theirs)
