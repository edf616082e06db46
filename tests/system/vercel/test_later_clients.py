"""Whatever a later client changes, no Pinfold token and no Sandbox or Drive call reaches Vercel.

The clients here are mutated copies, and Vercel is a stand-in inside the made-up internet.
"""

import re
import shutil
import sys
from pathlib import Path

import h2.config
import h2.connection
import h2.events
import pytest
import vercel.sandbox

from tests.system.vercel.shell import HERE, QUIET, explicit_sample

HOSTS = ("api.vercel.com", "compute.vercel.sh", "new-name.test")
HTTP2_PORT = 9443
REAL = {"VERCEL_TOKEN": "real-token", "VERCEL_TEAM_ID": "team_1", "VERCEL_PROJECT_ID": "prj_1"}
UNREDIRECTED = dict.fromkeys(("NODE_OPTIONS", "PYTHONPATH", "VERCEL_OIDC_TOKEN"))

SENDS_AS_TOLD = [(r"params\.fetch \?\? (import_undici\.|globalThis\.)?fetch", "globalThis.later")]
NO_RETRIES = [(r"retries: 2,", "retries: 0,")]
NAMELESS = [(r"`vercel/(sandbox|drives)/\$", "`other/$")]
OTHER_HOST = [(r"https://api\.vercel\.com", "https://new-name.test/base")]
OTHER_HEADER = [(r"Authorization: `Bearer ", '"x-login": `')]
IGNORES_FETCH = [(r"params\.fetch \?\? ", "")]
OWN_TRANSPORT = "import httpx2; self._transport = type(transport)(httpx2.Client())"


@pytest.fixture(scope="module")
def vercel_side(shell):
    """Gives the variables with which a program trusts the stand-in."""

    def speak_http2(peer):
        connection = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        connection.initiate_connection()
        while data := peer.recv(1 << 16):
            for event in connection.receive_data(data):
                if isinstance(event, h2.events.RequestReceived):
                    shell.internet.requests.append({"headers": dict(event.headers)})
                    connection.send_headers(event.stream_id, [(":status", "200")], end_stream=True)
            peer.sendall(connection.data_to_send())

    shell.internet.serve(HTTP2_PORT, speak_http2, tls=True)
    for host in HOSTS:
        shell.internet.dns.add(host)
    return dict.fromkeys(("NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE"), str(shell.internet.ca.path))


def mutate(files, changes):
    for pattern, replacement in changes:
        changed = 0
        for file in files:
            text, count = re.subn(pattern, replacement, file.read_text())
            changed += count and file.write_text(text)
        assert changed, pattern


def js_mutant(js, place, changes):
    (modules := place / "node_modules/@vercel").mkdir(parents=True)
    for each in [*js.glob("node_modules/[!@]*"), *js.glob("node_modules/@*/*")]:
        copy = place / each.relative_to(js)
        copy.parent.mkdir(exist_ok=True)
        if each.parent.name == "@vercel" and each.name in ("sandbox", "drives"):
            shutil.copytree(each, copy, ignore=shutil.ignore_patterns("*.map", "*.d.*"))
        else:
            copy.symlink_to(each)
    for name in ("package.json", "mutants.js"):
        shutil.copy(js / name, place)
    files = [file for name in ("sandbox", "drives") for file in modules.glob(f"{name}/dist/**/*js")]
    mutate(files, changes + NO_RETRIES)
    return place


def python_mutant(place, changes):
    shutil.copytree(Path(vercel.sandbox.__file__).parents[1], place / "vercel")
    mutate(list(place.glob("vercel/sandbox/_internal/*.py")), changes)
    return place


def is_served(outcome):
    is_known = (outcome["host"], outcome["path"]) == ("api.vercel.com", "same")
    return is_known and outcome["library"] not in ("http", "http2")


@pytest.mark.parametrize("changes", [[], NAMELESS], ids=["named", "nameless"])
def test_a_later_js_client_is_served_or_stopped(shell, js, vercel_side, tmp_path, changes):
    place = js_mutant(js, tmp_path, SENDS_AS_TOLD + changes)
    report = shell.report("node", place / "mutants.js", HOSTS=" ".join(HOSTS), **vercel_side)
    assert shell.internet.requests == []
    assert len(report["outcomes"]) == 432
    for outcome in report["outcomes"]:
        if is_served(outcome):
            assert outcome["error"] is None, outcome
        else:
            assert "Pinfold stopped" in outcome["error"], outcome


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runtime", "options", "version"), [("bun", [], "3"), ("deno", ["run", "-A"], "pinned")]
)
def test_a_later_client_in_another_runtime_is_served_or_stopped(
    shell, js_with, runtimes, vercel_side, tmp_path, runtime, options, version
):
    place = js_mutant(js_with(version), tmp_path, SENDS_AS_TOLD)
    argv = runtimes[runtime], *options, place / "mutants.js"
    report = shell.report(*argv, cwd=place, HOSTS=" ".join(HOSTS), **vercel_side | QUIET)
    assert shell.internet.requests == []
    errors = [each for each in report["outcomes"] if each["error"]]
    assert [each for each in errors if "Pinfold stopped" not in each["error"]] == []


def test_every_js_mutant_reaches_vercel_without_the_redirect(shell, js, vercel_side, tmp_path):
    place = js_mutant(js, tmp_path, SENDS_AS_TOLD)
    chosen = {"HOSTS": HOSTS[0], "CREDENTIALS": "real"} | UNREDIRECTED | vercel_side
    report = shell.report("node", place / "mutants.js", **chosen)
    assert len(shell.internet.requests) == len(report["outcomes"]) == 48


@pytest.mark.parametrize(
    ("changes", "exits"), [(OTHER_HEADER, 1), (OTHER_HOST, 1), (IGNORES_FETCH, 1), ([], 0)]
)
def test_the_explicit_js_options_fail_closed(shell, js, vercel_side, tmp_path, changes, exits):
    (sample := js_mutant(js, tmp_path, changes) / "sample.js").write_text(explicit_sample("js"))
    shell.internet.forget()
    shell.run("node", sample, exits=exits, **UNREDIRECTED | vercel_side)
    assert shell.internet.dns.questions == []


@pytest.fixture(scope="module")
def python_place(tmp_path_factory):
    sends_as_told = [(r"await self\._transport\.send\(", "await later(")]
    place = python_mutant(tmp_path_factory.mktemp("mutant"), sends_as_told)
    return shutil.copy(HERE / "mutants.py", place)


def test_a_later_python_client_is_stopped(shell, python_place, vercel_side):
    report = shell.report(sys.executable, python_place, HOSTS=" ".join(HOSTS), **vercel_side)
    assert shell.internet.requests == []
    assert len(report["outcomes"]) == 282
    assert [each for each in report["outcomes"] if "Pinfold stopped" not in each["error"]] == []


def test_every_python_mutant_reaches_vercel_without_the_redirect(shell, python_place, vercel_side):
    chosen = {"HOSTS": HOSTS[0]} | UNREDIRECTED | REAL | vercel_side
    report = shell.report(sys.executable, python_place, **chosen)
    assert len(shell.internet.requests) == len(report["outcomes"]) == 94


def test_a_python_client_with_another_default_server_is_redirected(shell, vercel_side, tmp_path):
    python_mutant(tmp_path, [(r"https://vercel\.com/api", "https://new-name.test")])
    shell.internet.forget()
    listing = "from vercel.sandbox import sync; list(sync.query_sandboxes())"
    shell.run(sys.executable, "-c", listing, cwd=tmp_path, **REAL | vercel_side)
    assert shell.internet.dns.questions == []


def test_a_new_python_package_for_drives_is_stopped(shell, vercel_side, tmp_path):
    call = "import httpx2; httpx2.get('https://api.vercel.com/v1/disks')"
    (tmp_path / "vercel_drives.py").write_text(call)
    shell.internet.forget()
    argv = sys.executable, "-c", "import vercel_drives"
    assert "Pinfold stopped" in shell.run(*argv, cwd=tmp_path, exits=1, **vercel_side).stderr
    assert shell.internet.requests == []


@pytest.mark.parametrize(
    "changes",
    [
        [(r"self\._base_url = base_url", "self._base_url = 'https://api.vercel.com'")],
        [
            (r"self\._base_url = base_url", "self._base_url = 'https://api.vercel.com'"),
            (r"self\._transport = transport", OWN_TRANSPORT),
        ],
    ],
    ids=["ignores base_url", "and the HTTP client"],
)
def test_the_explicit_python_options_fail_closed(shell, vercel_side, tmp_path, changes):
    python_mutant(tmp_path, changes)
    shell.internet.forget()
    argv = sys.executable, "-c", explicit_sample("python")
    done = shell.run(*argv, cwd=tmp_path, exits=1, **UNREDIRECTED | vercel_side)
    assert re.search("not Pinfold|Illegal header value", done.stderr.splitlines()[-1])
    assert shell.internet.requests == []
