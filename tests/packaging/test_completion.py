"""`pinfold completion`, in the shells themselves."""

import http.server
import json
import os
import shlex
import socket
import subprocess
import threading
import uuid
from pathlib import Path

import pytest

import pinfold
from tests.support.tmux import PINFOLD, Tmux, settles

SHELLS = {
    "bash": ("bash --norc", "eval \"$(pinfold completion bash)\"; PS1='> '"),
    "zsh": ("zsh --no-rcs", "eval \"$(pinfold completion zsh)\"; PS1='> '"),
    "fish": (
        "fish --no-config",
        "pinfold completion fish | source; set fish_autosuggestion_enabled 0; "
        "function fish_prompt; printf '> '; end",
    ),
}


def offers(line, env):
    """An empty one stands for file names."""
    done = subprocess.run(
        [PINFOLD, "__complete"], input=line, env=env, capture_output=True, text=True, check=True
    )
    assert done.stderr == ""
    return [each.partition("\t")[0] for each in done.stdout.splitlines()]


@pytest.fixture(scope="module")
def stem(server):
    """How the names of one sandbox and one drive start."""
    stem = f"tab{uuid.uuid4().hex[:6]}"
    client = pinfold.Client(url=server.url, token=server.token)
    drive = pinfold.Drive.get_or_create(f"{stem}-drive", client=client)
    with pinfold.Sandbox.create(f"{stem}-box", client=client) as sandbox:
        sandbox.services.add("web", ["sleep", "777"], wait=False)
        yield stem
    drive.delete()


@pytest.fixture
def nowhere(tmp_path):
    """The environment of someone with no server."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("PINFOLD_")}
    return env | {"PINFOLD_HOME": str(tmp_path / "home")}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("A=b pinfold exec -itu root -- STEM", ["STEM-box"]),
        ("pinfold rm one \\\n 'STEM", ["STEM-box"]),
        ("pinfold exec box --env-file=", [""]),
        ("pinfold exec box ls -", []),
        ("pinfold drive fork a STEM", []),
        ("pinfold service logs -f STEM-box w", ["web"]),
        ("pinfold service rm STEM-box db ", ["web"]),
        ("pinfold service restart STEM-none ", []),
        ("pinfold no such ", []),
    ],
)
def test_the_place_on_the_line_decides(server, stem, line, expected):
    found = offers(line.replace("STEM", stem), server.env)
    assert found == [each.replace("STEM", stem) for each in expected]


def test_it_starts_no_server(nowhere):
    assert offers("pinfold stop ", nowhere) == []
    assert not Path(nowhere["PINFOLD_HOME"]).exists()


@pytest.mark.slow
def test_a_server_that_never_answers_does_not_hold_the_shell(nowhere):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert offers("pinfold stop ", nowhere | {"PINFOLD_URL": url, "PINFOLD_TOKEN": "t"}) == []


def test_a_name_that_a_shell_would_act_on_is_not_offered(server, stem, nowhere):
    real = server.api.get(f"/v2/sandboxes/{stem}-box")["sandbox"]
    names = ["a$(id)", "a b", "a\nb", "a;b", "a\x1b[2J", "a-plain"]

    class Listing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            sandboxes = [real | {"name": name} for name in names]
            self.wfile.write(json.dumps({"sandboxes": sandboxes}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Listing) as other:
        threading.Thread(target=other.handle_request, daemon=True).start()
        env = nowhere | {"PINFOLD_URL": f"http://127.0.0.1:{other.server_port}"}
        assert offers("pinfold stop a", env | {"PINFOLD_TOKEN": "t"}) == ["a-plain"]


@pytest.mark.slow
@pytest.mark.parametrize("shell", SHELLS)
def test_tab(server, stem, tmp_path, shell):
    (tmp_path / "my notes.txt").touch()
    (tmp_path / "folder").mkdir()
    path = f"{Path(PINFOLD).parent}:{os.environ['PATH']}"
    tmux = Tmux(tmp_path, server.env | {"HOME": str(tmp_path), "PATH": path})
    program, loading = SHELLS[shell]
    try:
        window = tmux.open(f"cd {shlex.quote(str(tmp_path))} && exec {program}", (200, 50))
        window.enter(f"{loading}; clear")
        settles(window.text, ">")
        # The dot is typed after Tab, and shows whether a space came with the word.
        for typed, completed in {
            "pinfold port-f": "pinfold port-forward .",
            "pinfold drive vers": "pinfold drive versions .",
            "pinfold run --env-f": "pinfold run --env-file .",
            "pinfold run --engine mi": "pinfold run --engine microvm .",
            "pinfold run --engine=mi": "pinfold run --engine=microvm .",
            "pinfold run --image ti": "pinfold run --image tiny .",
            f"pinfold stop {stem}": f"pinfold stop {stem}-box .",
            f"pinfold stop '{stem}": f"pinfold stop '{stem}-box' .",
            f"pinfold drive show {stem}": f"pinfold drive show {stem}-drive .",
            f"pinfold run --mount {stem}": f"pinfold run --mount {stem}-drive:.",
            f"pinfold run --mount={stem}": f"pinfold run --mount={stem}-drive:.",
            f"pinfold cp a {stem}": f"pinfold cp a {stem}-box:.",
            "pinfold cp my": "pinfold cp my\\ notes.txt .",
            "pinfold cp my\\ n": "pinfold cp my\\ notes.txt .",
            "pinfold cp ~/fol": "pinfold cp ~/folder/.",
            "pinfold run --env-file=my": "pinfold run --env-file=my\\ notes.txt .",
            "pinfold stop fol": "pinfold stop fol.",
        }.items():
            window.keys("-l", f"{typed}\t.")
            assert settles(window.text, lambda text: text.endswith(".")) == f"> {completed}"
            window.keys("C-u")
            settles(window.text, ">")
    finally:
        tmux("kill-server")
