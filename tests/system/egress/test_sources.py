"""A new sandbox's git repository or tarball."""

import pytest

from tests.support import leftovers
from tests.support.api import SANDBOXES, Box, refusal, tar_of
from tests.support.network import PRIVATE
from tests.support.probes import ALLOWED, DENIED, files_with, places_with, spellings, wget
from tests.system.egress.forge import FORGE, LOGIN, PASSWORD, PRIVATE_URL, PUBLIC_URL, USER

DENY_ALL = {"mode": "deny-all"}


def git(url=PUBLIC_URL, **options):
    return {"type": "git", "url": url, **options}


def serve(internet, path, content, *, login=None):
    def answer(handler):
        body = content if handler.headers["Authorization"] == login else b""
        handler.send_response(200 if body else 404)
        handler.send_header("Content-Length", str(len(body)))
        handler.end_headers()
        handler.wfile.write(body)

    internet.routes[path] = answer


@pytest.mark.parametrize("depth", [None, 1])
@pytest.mark.parametrize(
    ("revision", "name", "branch", "commits"),
    [
        (None, "latest", "trunk", 4),
        ("feature/x", "feature", "feature/x", 5),
        ("v1", "tagged", "HEAD", 2),
        ("{:.40}", "middle", "HEAD", 3),
        ("{:.8}", "middle", "HEAD", 3),
    ],
)
@pytest.mark.slow
def test_git_revisions(sandbox, forge, depth, revision, name, branch, commits):
    # An abbreviated id can be found only in the whole history.
    commits = depth if depth and revision != "{:.8}" else commits
    box = sandbox(source=git(revision=revision and revision.format(forge.middle), depth=depth))
    script = "cd project; cat name; git rev-parse --abbrev-ref HEAD; git rev-list --count HEAD"
    assert box.sh(f"{script}; git status --short").split() == [name, branch, str(commits)]


def test_the_older_api_clones_into_the_working_directory(online, internet, forge):
    box = Box(online.api, online.api.post(SANDBOXES, {"runtime": "node24", "source": git()}))
    assert box.sh("cat name; git pull -q") == "latest\n"


@pytest.mark.parametrize(
    "source",
    [
        git(PRIVATE_URL, username=USER, password=PASSWORD),
        git(PRIVATE_URL.replace("//", f"//{USER}:{PASSWORD}@")),
    ],
    ids=["fields", "url"],
)
def test_a_login_stays_outside_and_ends_with_the_fetch(online, sandbox, forge, source):
    box = sandbox(source=source)
    assert box.sh("cd project; cat name; git remote get-url origin") == f"latest\n{PRIVATE_URL}\n"
    assert places_with(box, *spellings(USER, PASSWORD)) == []
    assert files_with(online.home, *spellings(USER, PASSWORD)) == []
    assert box.session["networkPolicy"] == {"mode": "allow-all"}
    assert "could not read Username" in box.run("git", "-C", "project", "fetch").stderr


def test_git_under_deny_all_opens_the_host_only_for_the_fetch(sandbox, forge):
    box = sandbox(DENY_ALL, source=git(PRIVATE_URL, username=USER, password=PASSWORD))
    assert box.sh("cat project/name") == "latest\n"
    assert f"resolve host: {FORGE}" in box.run("git", "ls-remote", PUBLIC_URL).stderr


@pytest.mark.parametrize(("image", "scheme"), [("default", "https"), ("tiny", "http")])
def test_a_tarball_under_deny_all(sandbox, internet, image, scheme):
    serve(internet, "/code.tgz", tar_of({"src/main.txt": b"hello"}))
    url = f"{scheme}://{ALLOWED}/code.tgz?signature=1"
    box = sandbox(DENY_ALL, image=image, source={"type": "tarball", "url": url})
    assert box.sh("cat src/main.txt") == "hello"
    assert wget(box, url).code if image == "tiny" else box.run("curl", url).code


def test_a_tarball_behind_a_login(sandbox, internet):
    serve(internet, "/code.tgz", tar_of({"main.txt": b"hello"}), login=LOGIN)
    url = f"https://{USER}:{PASSWORD}@{ALLOWED}/code.tgz"
    assert sandbox(source={"type": "tarball", "url": url}).sh("cat main.txt") == "hello"


def test_a_failure_says_why_and_leaves_no_sandbox(online, sandbox, internet, forge):
    internet.dns.add("inner.test", PRIVATE)
    serve(internet, "/missing.tgz", b"")

    def tarball(url):
        return {"type": "tarball", "url": url}

    failures = [
        ("wants a login", git(PRIVATE_URL), {}),
        ("wants a login", git(PRIVATE_URL, username=USER, password="hidden-wrong"), {}),
        ("not found", git(PUBLIC_URL.replace("project", "nonesuch")), {}),
        ("nonesuch", git(revision="nonesuch"), {}),
        ("resolve host", git("https://nonesuch.test/a.git"), {}),
        ("private address", git("https://inner.test/a.git"), {}),
        ("no git", git(), {"image": "tiny"}),
        ("404", tarball(f"https://{ALLOWED}/missing.tgz?key=hidden-key"), {}),
        ("tar archive", tarball(f"https://{ALLOWED}/page"), {}),
        (
            f"does not allow {DENIED}",
            tarball(f"https://{ALLOWED}/redirect/https://{DENIED}/"),
            {"policy": DENY_ALL},
        ),
    ]
    unclear = []
    for why, source, options in failures:
        error = refusal(sandbox, source=source, name="doomed", **options)
        assert (error.status, error.code) == (400, "source_failed")
        if why not in error.message or "hidden" in error.message:
            unclear.append((why, error.message))
    assert not unclear
    assert online.api.everything(SANDBOXES, "sandboxes") == []
    leftovers.assert_none(online)
