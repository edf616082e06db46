"""The tools, on GNU tools (local), ripgrep (the default image) and BusyBox (tiny)."""

import re
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pinfold
from pinfold.workspace import WorkspaceOptions, WorkspaceState, connect
from pinfold.workspace.backends.excerpt import Excerpt
from pinfold.workspace.tools import TOOLS, ToolCall, ToolError, plan_edit
from tests.support.server import TINY

pytestmark = pytest.mark.anyio
everywhere = pytest.mark.parametrize("place", ["local", "default", TINY], indirect=True)


@pytest.fixture(scope="module")
def sandboxes(server):
    client = pinfold.Client(url=server.url, token=server.token)
    with (
        pinfold.Sandbox.create(client=client, timeout="1h") as default,
        pinfold.Sandbox.create(client=client, timeout="1h", image=TINY) as tiny,
    ):
        yield client, {"default": default, TINY: tiny}


@pytest.fixture
def place(request, local_state):
    if (name := getattr(request, "param", "local")) == "local":
        return local_state, WorkspaceOptions()
    client, by_name = request.getfixturevalue("sandboxes")
    by_name[name].files.mkdir(directory := f"/tmp/{uuid.uuid4().hex}")
    state = WorkspaceState("pinfold", name=by_name[name].name, directory=directory)
    return state, WorkspaceOptions(backend={"client": client})


@pytest.fixture
async def workspace(place):
    async with await connect(*place) as workspace:
        yield workspace
        if not workspace.isolated:
            await workspace.delete()


@pytest.fixture
def use(workspace):
    async def call(name, *arguments, key=None, **keywords):
        return await TOOLS[name].function(ToolCall(workspace, key), *arguments, **keywords)

    return call


def test_every_parameter_is_explained_and_the_key_is_hidden():
    for tool in TOOLS.values():
        explained = re.findall(r"^    (\w+): ", tool.description, re.MULTILINE)
        assert explained == [parameter.name for parameter in tool.parameters]
    assert {name for name, tool in TOOLS.items() if tool.read_only} == {
        *("read", "grep", "glob", "bash_logs")
    }


async def test_read_numbers_lines_and_caps_bytes(workspace, use):
    await workspace.write_file("a", b"\xef\xbb\xbfone\r\ntw\x0co\ncaf\xe9\n")
    assert await use("read", "a") == "1\tone\n2\ttw\x0co\n3\tcaf\ufffd"
    assert (
        await use("read", "a", 2, 1) == "2\ttw\x0co\n[The file has 3 lines. Go on with offset=3.]"
    )
    await use("write", "deep/er/wide", ("é" * 5000 + "\n") * 100)
    text = await use("read", "deep/er/wide")
    assert len(text.encode()) < 100_100
    assert text.endswith("[line cut]\n[The file has 100 lines. Go on with offset=25.]")


@pytest.mark.parametrize("place", ["local", TINY], indirect=True)
async def test_what_cannot_be_read_is_explained(workspace, use):
    await workspace.exec(r"printf 'a\0b' > binary; mkfifo pipe; truncate -s 33M huge; echo > one")
    for arguments, said in [
        (["binary"], "binary"),
        (["pipe"], "not a regular"),
        (["huge"], "larger than"),
        (["."], "directory"),
        (["missing"], "No such file"),
        (["one", 2], "only 1 lines"),
        (["one", 0], "1 or more"),
        (["a\0b"], "NUL"),
    ]:
        with pytest.raises(ToolError, match=said):
            await use("read", *arguments)
    with pytest.raises(ToolError, match="surrogate"):
        await use("write", "x", "\ud800")


@pytest.mark.parametrize("place", [TINY], indirect=True)
async def test_tools_never_look_at_the_callers_disk(use):
    with pytest.raises(ToolError, match="No such file"):
        await use("read", __file__)


async def test_edit_changes_only_what_it_is_asked_to(workspace, use):
    for before, old, new, after in [
        (b"a x b", "x", r"$& $1 \1 \g<0>", rb"a $& $1 \1 \g<0> b"),
        (b"a.c abc", "a.c", "", b" abc"),
        (b"a\r\nb\r\nc\r\n", "a\nb", "a\nnew\nb", b"a\r\nnew\r\nb\r\nc\r\n"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\r\nb\r\n", "\nb", "\nc", b"a\r\nc\r\n"),
        (b"a\nb\n", "a\r\nb", "x\r\ny", b"x\ny\n"),
        (b"a\r\nb\nc\r\nd\n", "a\nb\nc\nd", "a\nB\nc\nd", b"a\r\nB\nc\r\nd\n"),
        (b"a\r\nb\nc\r\nd\n", "a\nb\nc\n", "b\nc\n", b"b\nc\r\nd\n"),
        (b"\xef\xbb\xbfa\n", "a", "b", b"\xef\xbb\xbfb\n"),
        (b"caf\xe9 a\n", " a", " b", b"caf\xe9 b\n"),
    ]:
        await workspace.write_file("f", before)
        await use("edit", "f", old, new)
        assert await workspace.read_file("f") == after


async def test_edit_wants_one_match(workspace, use):
    await workspace.write_file("f", b"aaa\r\nx\nx\r\n")
    for old, said in [("x", "2 times"), ("aa", "2 times"), ("y", "not in"), ("", "empty")]:
        with pytest.raises(ToolError, match=said):
            await use("edit", "f", old, "z")
    assert "-x\n-x\n+z\n+z" in (await plan_edit(workspace, "f", "x", "z", True)).diff()
    assert "2 replacements" in await use("edit", "f", "x", "y\nz", replace_all=True)
    assert await workspace.read_file("f") == b"aaa\r\ny\nz\ny\r\nz\r\n"


@everywhere
async def test_a_repeated_call_does_nothing_twice(workspace, use):
    name, key = "it's $(f)", uuid.uuid4().hex
    await workspace.exec('echo a > "$NAME"; chmod 751 "$NAME"', env={"NAME": name})
    for _ in range(2):
        assert "Edited" in await use("edit", name, "a", "aa", replace_all=True, key=f"{key}1")
        await use("bash", "echo ran >> runs", key=f"{key}2")
    assert await workspace.read_file(name) == b"aa\n"
    assert (await workspace.stat(name)).mode == 0o751
    assert await workspace.read_file("runs") == b"ran\n"


@everywhere
async def test_grep_and_glob(workspace, use):
    await workspace.exec(
        "mkdir -p .github .git node_modules/x src/deep ./-d; "
        "for f in .github/ci.yml .git/x.yml node_modules/x/i.ts src/a.ts src/deep/b.tsx ./-d/c; "
        "do printf 'one\\nNeedle 42\\r\\n' > $f; done; touch -t 200101010000 src/a.ts"
    )
    found = [
        f"{name}:2:Needle 42" for name in ("-d/c", ".github/ci.yml", "src/a.ts", "src/deep/b.tsx")
    ]
    assert (await use("grep", "Ne+dle (42|43)")).split("\n") == found
    assert await use("grep", "needle") == "No matches."
    assert await use("grep", "needle", glob="*.yml", case_sensitive=False) == found[1]
    assert (await use("grep", "42", glob="src/**/*.{ts,tsx}")).split("\n") == found[2:]
    assert await use("grep", "42", "src/a.ts") == found[2]
    assert await use("grep", "42", "-d") == found[0]
    assert await use("grep", "42", "node_modules") == "node_modules/x/i.ts:2:Needle 42"
    assert await use("glob", "*.yml") == ".github/ci.yml"
    assert await use("glob", "**/*.{ts,tsx}") == "src/deep/b.tsx\nsrc/a.ts"
    assert await use("glob", "./*", "src") == "src/a.ts"
    assert await use("glob", "src/*") == "src/a.ts"
    assert await use("glob", "src/**") == "src/deep/b.tsx\nsrc/a.ts"
    assert "1 more" in await use("glob", "*", "src", limit=1)
    with pytest.raises(ToolError, match="with errors"):
        await use("grep", "a(")


@everywhere
async def test_grep_has_limits(workspace, use):
    await workspace.exec("for f in $(seq 10 21); do yes $(printf %05000d 0) | head -20 > $f; done")
    *rows, note = (await use("grep", "0")).split("\n")
    assert len(rows) == 100
    assert rows[9] == f"10:10:{'0' * 200}... [line cut]"
    assert rows[10].startswith("11:1:")
    assert "20 more" in note


@everywhere
async def test_the_models_text_stays_text(workspace, use):
    text = "-x';touch made;'\"`touch made`"
    await use("write", f"{text}/{text}", text)
    assert await use("grep", text, text, text) == f"{text}/{text}:1:{text}"
    assert await use("glob", text, text) == f"{text}/{text}"
    assert await use("glob", "made") == "No matches."


@pytest.mark.parametrize("place", ["local", TINY], indirect=True)
async def test_bash(use):
    assert await use("bash", "echo a; echo b >&2; exit 2") == "Exit code 2.\nstdout:\na\nstderr:\nb"
    text = await use("bash", "seq 100000; seq 100000 >&2")
    assert len(text) < 50_200
    assert text.count("\n100000") == 2
    assert (await use("bash", "exit 1", detached=True)).startswith("Exit code 1")
    with pytest.raises(ToolError, match="seconds"):
        await use("bash", "true", timeout=120_000)
    with pytest.raises(ToolError, match="missing"):
        await use("bash", "true", cwd="missing")
    with pytest.raises(ToolError, match="no command"):
        await use("bash_logs", "unknown")


@pytest.mark.parametrize("place", ["default"], indirect=True)
async def test_a_detached_server_and_web_fetch(workspace, use):
    await use("write", "server.py", SERVER)
    started = await use("bash", "python3 -u server.py", detached=True)
    command = re.search(r"command_id (\w+)", started)[1]
    while not (port := re.search(r"port (\d+)", await use("bash_logs", command))):
        pass
    url = f"http://127.0.0.1:{port[1]}"
    answer = await use("web_fetch", f"{url}/[a]$(b)", "put", {"X-A": "'$(c)"}, "@/etc/passwd")
    assert answer == "HTTP 404 text/plain\n\nPUT /[a]$(b) '$(c) @/etc/passwd"
    endless = await use("web_fetch", f"{url}/endless")
    assert endless.startswith("HTTP 404 text/plain\n\n" + "x" * 10_000 + "\n[Cut at")
    assert (await use("bash_kill", command)).startswith("Killed.")
    for arguments, said in [
        ([url], "request failed"),
        (["file:///etc/passwd"], "must start with"),
        ([url, "GET", {"A": "b\r\nC: d"}], "line break"),
        ([url, "GET", {"@file": ""}], "bad name"),
    ]:
        with pytest.raises(ToolError, match=said):
            await use("web_fetch", *arguments)


SERVER = """
from http.server import *

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        self.send_response(404)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        while self.path == "/endless":
            self.wfile.write(b"x" * 4096)
        self.wfile.write(f"{self.command} {self.path} {self.headers['X-A']} {body}".encode())
    do_PUT = do_GET

server = HTTPServer(("127.0.0.1", 0), Handler)
print("port", server.server_port)
server.serve_forever()
"""


@pytest.mark.slow
@pytest.mark.parametrize("place", ["local", TINY], indirect=True)
async def test_a_flood_keeps_its_start_and_end(use):
    text = await use("bash", "echo first; yes | head -c 150000000; echo last")
    assert text.startswith("Exit code 0.\nstdout:\nfirst\n")
    assert text.endswith("y\nlast")
    assert f"{150_000_011 - 25_000} bytes omitted" in text


@given(st.lists(st.text("ab", max_size=9)), st.integers(0, 12))
def test_an_excerpt_does_not_depend_on_how_the_stream_was_cut(pieces, limit):
    excerpt, whole = Excerpt(limit), "".join(pieces)
    for piece in pieces:
        excerpt.add(piece.encode())
    lost, half = len(whole) - limit, limit // 2
    cut = f"{whole[:half]}\n[... {lost} bytes omitted ...]\n{whole[half + lost :]}"
    assert excerpt.text() == (cut if lost > 0 else whole)
