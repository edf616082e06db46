"""Cloning from and pushing to a real git server that wants a token."""

import json
import subprocess
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pinfold import Client, InvalidRequestError, Sandbox
from pinfold.model.egress.git import basic_authorization
from pinfold.workspace import Source, WorkspaceState
from tests.support.server import TINY

pytestmark = pytest.mark.anyio
TOKEN = "the-forge-token"
LOGIN = basic_authorization("x-access-token", TOKEN)
URL = "https://code.test/team/app.git"


def git(directory, *arguments):
    argv = ["git", "-C", directory, "-c", "user.name=T", "-c", "user.email=t@t.test", *arguments]
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout.strip()


def forge_routes(root):
    """Serves team/app and team/other, both to the same token."""

    def answer(request):
        body = request.rfile.read(int(request.headers["Content-Length"] or 0))
        head, output, status = b"WWW-Authenticate: Basic", b"", 401
        if request.headers["Authorization"] == LOGIN:
            path, _, query = request.path.partition("?")
            env = {
                "GIT_PROJECT_ROOT": str(root),
                "GIT_HTTP_EXPORT_ALL": "1",
                "REMOTE_USER": "agent",
                "REQUEST_METHOD": request.command,
                "PATH_INFO": path,
                "QUERY_STRING": query,
                "CONTENT_TYPE": request.headers["Content-Type"] or "",
            }
            page = subprocess.check_output(["git", "http-backend"], input=body, env=env)
            (head, _, output), status = page.partition(b"\r\n\r\n"), 200
        request.send_response(status)
        for line in [*head.decode().split("\r\n"), f"Content-Length: {len(output)}"]:
            request.send_header(*line.split(": ", 1))
        request.end_headers()
        request.wfile.write(output)

    routes = {}
    for name in ("team/app.git", "team/other.git"):
        (root / name).mkdir(parents=True)
        git(root / name, "init", "-b", "main")
        git(root / name, "commit", "--allow-empty", "-m", "First")
        git(root / name, "branch", "develop")
        for route in ("info/refs", "git-upload-pack", "git-receive-pack"):
            routes[f"/{name}/{route}"] = answer
    return routes


@pytest.fixture(params=["local", "pinfold"])
def place(request, local_state, tmp_path):
    """A state, its options and the URL of team/app."""
    routes = forge_routes(tmp_path / "forge")
    if request.param == "pinfold":
        online = request.getfixturevalue("online")
        online.internet.dns.add("code.test")
        online.internet.routes |= routes
        client = Client(url=online.url, token=online.token)
        yield WorkspaceState("pinfold"), {"backend": {"client": client}, "allow": []}, URL
        return

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            routes[self.path.partition("?")[0]](self)

        do_POST = do_GET  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield local_state, {}, f"http://127.0.0.1:{server.server_port}/team/app.git"
        server.shutdown()


async def test_clone_and_push_with_a_token_that_commands_never_see(place, opened, tmp_path):
    state, options, url = place
    state = replace(state, source=Source(url, "develop", "fix/it's"))
    first = await opened(state, git_token=TOKEN, git_name="Ann $(x)", **options)
    assert await first.current_branch() == "fix/it's"
    await first.stop()

    # A sandbox's gateway has kept the token. A local workspace has stored it nowhere.
    again = options if first.isolated else options | {"git_token": TOKEN}
    workspace = await opened(first.state, **again)
    await workspace.write_file(".git/hooks/pre-push", b"#!/bin/sh\nenv > seen\n")
    await workspace.exec("chmod +x .git/hooks/pre-push; git commit --allow-empty -m Second")
    pushed = await workspace.push(key="push")
    assert pushed.success, pushed
    forge = tmp_path / "forge/team/app.git"
    assert git(forge, "log", "--format=%s by %an", "-1", "fix/it's") == "Second by Ann $(x)"

    search = f'env > env; grep -rlF -e "$A$B" -e "$C$D" . {tmp_path / "state"}'
    halves = dict(zip("ABCD", (TOKEN[:5], TOKEN[5:], LOGIN[6:12], LOGIN[12:]), strict=True))
    assert (await workspace.exec(search, env=halves)).stdout == ""
    assert TOKEN not in json.dumps(workspace.state.to_json()) + repr(workspace.options)
    await workspace.exec(f"git remote set-url origin {url.replace('app', 'other')}")
    assert "could not read Username" in (await workspace.push()).stderr


async def test_a_failed_clone_is_explained_and_leaves_nothing(place, opened):
    state, options, url = place
    state = replace(state, name="named", source=Source(url))
    with pytest.raises(InvalidRequestError, match="wants a login"):
        await opened(state, create=True, **options)
    if backend := options.get("backend"):
        assert list(Sandbox.list(**backend)) == []
    workspace = await opened(state, create=True, git_token=TOKEN, **options)
    assert await workspace.current_branch() == "main"


async def test_an_empty_repository(place, opened):
    state, options, _ = place
    workspace = await opened(replace(state, source=Source(new_branch="work")), **options)
    assert await workspace.current_branch() == "work"
    assert (await workspace.exec("git status --short; git log --format=%an")).stdout == "Pinfold\n"


async def test_a_slow_clone_keeps_its_sandbox_running(environment, opened, monkeypatch):
    monkeypatch.setattr("pinfold.workspace.backends.checkout._LOOK_SECONDS", 0.01)
    monkeypatch.setattr("pinfold.workspace.backends.checkout._SCRIPT", "sleep 0.5")
    workspace = await opened(WorkspaceState("pinfold", source=Source()), image=TINY, timeout=30)
    assert workspace.expires_at > time.time() + 60


async def test_a_repository_that_is_there_keeps_its_author(opened, local_state):
    git(local_state.directory, "init")
    git(local_state.directory, "config", "user.email", "mine@t.test")
    await opened(replace(local_state, source=Source(new_branch="work")))
    assert git(local_state.directory, "config", "--local", "user.email") == "mine@t.test"
    with pytest.raises(InvalidRequestError, match="another repository"):
        await opened(replace(local_state, source=Source(URL)))
    with pytest.raises(InvalidRequestError, match="not a valid branch"):
        await opened(replace(local_state, source=Source(branch="--force")))
