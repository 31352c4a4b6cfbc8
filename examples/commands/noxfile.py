"""Run `nox -s attention`, or `nox -s attention -- --arch 8.9 --dry-run`."""

import nox

import kernsmith


@nox.session(venv_backend="uv")
def attention(session: nox.Session) -> None:
    session.install("jinja2")
    with kernsmith.building(session, arch="8.0;9.0a") as build:
        source, library = build.work / "attention.cu", build.work / "attention.so"
        build.run(build.python["render.py", source], "Render the source")
        build.run(
            build.nvcc[build.arch_flags, "-shared", "-Xcompiler=-fPIC", source, "-o", library]
        )
        build.publish(library, exports=["attend_64", "attend_128"])
