"""kernsmith index."""

import hashlib
import zipfile


def wheel(folder, version, body="", python=">=3.10"):
    folder.mkdir(exist_ok=True)
    path = folder / f"my_ops-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("my_ops.py", body)
        metadata = f"Name: my_ops\nVersion: {version}\nRequires-Python: {python}\n"
        archive.writestr(f"my_ops-{version}.dist-info/METADATA", metadata)
    return path


def test_pages_have_hashes_and_metadata_and_a_name_keeps_its_bytes(user):
    first = wheel(user.cwd / "a", "1.0+cu130torch2.16", python='>=3.10"><script>')
    user("index", "a", "--output-dir=site").ok()
    wheel(user.cwd / "b", "1.0+cu128torch2.8")
    user("index", "b", "--output-dir=site").ok()
    page = (user.cwd / "site/cu130-torch2.16/my-ops/index.html").read_text()
    assert f"#sha256={hashlib.sha256(first.read_bytes()).hexdigest()}" in page
    assert "data-core-metadata" in page and "<script>" not in page and "cu128" not in page
    wheel(user.cwd / "c", "1.0+cu130torch2.16", "other = 1")
    user("index", "c", "--output-dir=site").fails(first.name)
    assert next(user.cwd.glob(f"site/**/{first.name}")).read_bytes() == first.read_bytes()
