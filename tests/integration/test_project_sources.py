"""A source is named and found as pip and uv do it, and never on an index that nobody configured."""

import base64
import functools
import http.server
import os
import shutil
import threading

import pytest
import upstreams
from projects import list_on_index, pure_wheel, sdist_on_index, setup_project
from support import write

slow = pytest.mark.slow


def publish(index, version="1.0", name="ksdemo"):
    """Publish a project whose build ends at once, and says which it is."""
    return sdist_on_index(index, name, version, f"raise ValueError('{index.name} {version} ran')")


def build(user, source="ksdemo", **env):
    return user("wheel", source, "--arch=8.9", **env)


def test_a_requirement_is_built_from_a_local_index(user):
    url = sdist_on_index(user.cwd / "index", "ksdemo", "1.0")
    assert build(user, "ksdemo>=1", UV_INDEX=url).wheel.name.startswith("ksdemo-1.0+cu130-")


def test_a_private_index_is_not_passed_over_for_the_default(user):
    url = publish(user.cwd / "private", name="six")
    write(user.cwd, {"uv.toml": f'[[index]]\nurl = "{url}"\n'})
    build(user, "six").fails("private 1.0 ran")


@slow
def test_pips_own_file_is_read(user):
    write(user.cwd, {"pip.conf": f"[global]\nextra-index-url = {publish(user.cwd / 'private')}"})
    build(user, PIP_CONFIG_FILE=user.cwd / "pip.conf").fails("private 1.0 ran")


@slow
def test_with_no_index_only_what_the_project_declares_must_be_there(user):
    sdist_on_index(user.cwd / "index", "ksdemo", "1.0")
    links = user.cwd / "index/ksdemo"
    shutil.make_archive(links / "setuptools", "zip", setuptools := upstreams.wheel("setuptools"))
    version = next(setuptools.glob("*.dist-info")).stem
    (links / "setuptools.zip").rename(links / f"{version}-py3-none-any.whl")
    build(user, PIP_NO_INDEX="1", PIP_FIND_LINKS=links).ok()
    build(user, "six", PIP_NO_INDEX="1", PIP_FIND_LINKS=links).fails("was not found")


def test_pips_index_holds_beside_a_variable_of_uvs(user):
    write(user.cwd, {"private/six/six-1.0.tar.gz": "no archive"})
    list_on_index(user.cwd / "private/six/six-1.0.tar.gz")
    env = {"PIP_INDEX_URL": (user.cwd / "private").as_uri(), "UV_INDEX_STRATEGY": "first-index"}
    build(user, "six", **env, PIP_FIND_LINKS=None, PIP_CONFIG_FILE=os.devnull).fails(
        "six-1.0.tar.gz is damaged"
    )


class AsksForLogin(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        if self.headers["Authorization"] == "Basic " + base64.b64encode(b"me:secret").decode():
            return super().send_head()
        self.send_error(401)
        return None


@slow
@pytest.mark.parametrize("place", ["netrc", "variables", "uv.toml"])
def test_an_index_that_needs_a_login_gets_it_and_nothing_shows_it(user, place):
    publish(user.cwd / "private")
    handler = functools.partial(AsksForLogin, directory=user.cwd / "private")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://{'me:secret@' * (place == 'uv.toml')}127.0.0.1:{server.server_port}/"
        write(user.cwd, {"uv.toml": f'[[index]]\nname = "own"\nurl = "{url}"\n'})
        write(user.cwd, {"netrc": "machine 127.0.0.1 login me password secret"})
        env = {
            "netrc": {"NETRC": user.cwd / "netrc", "UV_INDEX": url},
            "variables": {"UV_INDEX_OWN_USERNAME": "me", "UV_INDEX_OWN_PASSWORD": "secret"},
            "uv.toml": {},
        }
        outcome = build(user, no_proxy="127.0.0.1", **env[place])
        server.shutdown()
    assert "secret" not in outcome.fails("private 1.0 ran").text


@slow
def test_another_index_is_asked_again(user):
    for name in ("first", "second"):
        build(user, "ksdemo==1.0", UV_INDEX=publish(user.cwd / name)).fails(f"{name} 1.0 ran")


@slow
def test_an_older_release_is_taken_only_with_a_warning(user):
    url = publish(user.cwd / "index", "0.4")
    list_on_index(pure_wheel(user.cwd / "index/ksdemo", "ksdemo", "3.2"))
    [warning] = build(user, UV_INDEX=url).fails("index 0.4 ran").report["warnings"]
    assert "3.2 has no sdist" in warning


def test_with_no_sdist_at_all_the_repository_is_named(user):
    wheel = pure_wheel(user.cwd / "index/ksdemo", "ksdemo", more=["Home-page: http://127.0.0.1/it"])
    list_on_index(wheel)
    build(user, UV_INDEX=(user.cwd / "index").as_uri()).fails("git+http://127.0.0.1/it@REF")


@pytest.mark.parametrize(
    "form", ["mine @ git+{url}", "mine @ {url}", "ksdemo[a-b]", "ksdemo; python_version > '3'"]
)
@slow
def test_each_form_of_requirement_reaches_its_source(user, form):
    tree = setup_project(user.cwd / "tree/mine", before="raise ValueError('index 1.0 ran')")
    upstreams.commit(tree)
    build(user, form.format(url=tree.as_uri()), UV_INDEX=publish(user.cwd / "index")).fails(
        "1.0 ran"
    )


@pytest.mark.parametrize(
    ("files", "source", "words"),
    [
        ({"requirements.txt": "six"}, "requirements.txt", "pass it with -r"),
        ({"x-1.zip": "not a zip"}, "x-1.zip", "is damaged"),
        ({"p/pyproject.toml": "build-system = 1"}, "p", "build-system"),
        ({}, "six==1.16.0", "Python 2 and 3 compatibility"),
    ],
)
def test_a_source_that_will_not_do_is_refused_with_its_cause(user, files, source, words):
    write(user.cwd, files)
    build(user, source).fails(words)
