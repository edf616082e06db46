"""What a sample may take for granted. Its marker names these, with spaces for underscores."""

import functools
import subprocess
from urllib.parse import urlsplit

import pinfold
from pinfold.model.egress.presets import PROVIDERS
from pinfold.panes import installs
from pinfold.panes.agents import BUILT_IN
from tests.docs import sites
from tests.docs.manual import SAMPLES
from tests.support.models import Call, Reply, ScriptedModel
from tests.support.network import HOST
from tests.support.oci import busybox_archive
from tests.support.server import Server

ALL = {}
_PROJECT = {
    "README.md": "# Shop\n",
    "cart.py": "def total(prices):\n    return int(sum(prices))\n",
    "Makefile": "test:\n\t@echo passed\n",
    "package.json": '{"scripts": {"test": "make test"}}\n',
}
_FIX = "sed -i s/int/round/ cart.py"
_DETACH = "\x1c"


def given(function):
    ALL[function.__name__.replace("_", " ")] = function
    return function


@given
def dev(reader):
    pinfold.Sandbox.create("dev", client=reader.client)


@given
def sandbox(reader):
    reader.before += "from pinfold import Sandbox\nsandbox = Sandbox.create()\n"


@given
def repository(reader):
    """The working directory, `shop`, is one."""
    reader.write({**_PROJECT, "../.gitconfig": "[user]\nname = Test\nemail = test@example.com\n"})
    reader.type("git init -q -b main && git add . && git commit -qm Start")


@given
def dev_container(reader):
    """The one that its guide shows."""
    name = ".devcontainer/devcontainer.json"
    reader.write({name: next(each.text for each in SAMPLES if each.marker.get("file") == name)})


@given
def forge(reader):
    """Serves that repository, and takes pull requests as GitHub Enterprise does."""
    repository(reader)
    served = reader.root / "forge"
    reader.type(f"git clone -q --bare -c http.receivepack=true . {served}/team/app.git")
    tarball = subprocess.check_output(["git", "archive", "--format=tgz", "HEAD"], cwd=reader.cwd)
    answers = {
        f"/team/app.git/{name}": sites.git_backend(served)
        for name in ("info/refs", "git-upload-pack", "git-receive-pack")
    }
    answers |= {
        "/team/app.tar.gz": sites.serving(tarball),
        "/api/v3/repos/team/app": sites.serving(b'{"default_branch": "main"}', "application/json"),
        "/api/v3/repos/team/app/pulls": sites.pull_requests,
    }
    for path, answer in answers.items():
        sites.route(reader, "git.example.com", path, answer)
    reader.env["PINFOLD_GIT_PASSWORD"] = "made-up-forge-token"


@given
def package_index(reader):
    wheel = "/requests-1.0-py3-none-any.whl"
    listing = sites.serving(f'<a href="{wheel}">{wheel[1:]}</a>'.encode(), "text/html")
    for host in pinfold.Network.presets(client=reader.client)["pypi"]:
        sites.route(reader, host, "/simple/requests/", listing)
        sites.route(reader, host, wheel, sites.serving(sites.empty_wheel("requests")))


@given
def keys(reader):
    """Made-up ones, and a host that answers with the request that it got."""
    reader.env |= dict.fromkeys(("KEY", "ANTHROPIC_API_KEY", "OPENAI_API_KEY"), "made-up-key-1234")
    sites.add_host(reader, "api.example.com")


def _fixing(request):
    if "bash" in request.tools and not request.results:
        return Reply("", Call("bash", command=f"test ! -e cart.py || {_FIX}"))
    return Reply("Done.")


@given
def model(reader):
    """A scripted one, at the providers' own addresses."""
    keys(reader)
    reader.env["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
    sites.route(reader, PROVIDERS["anthropic"].host, "/v1/messages", ScriptedModel(_fixing).answer)
    sites.route(reader, PROVIDERS["openai"].host, "/v1/responses", sites.whole_response)


@given
def local_model(reader):
    """And someone who says one thing to it, and leaves."""
    reader.internet.serve(11434, ScriptedModel(_fixing).handle, namespace=reader.internet.host)
    reader.replies += [("> ", "Hello\r"), ("Done.", ""), ("> ", "\x04")]


@given
def terminal_agents(reader):
    """Scripts in place of the real ones, on the drives where those would have been installed."""
    for name in ("claude", "codex"):
        drive = installs.drive_name(BUILT_IN[name], None)
        mounts = {"/agent": pinfold.Drive.get_or_create(drive, client=reader.client)}
        # The one whose work the sample drops changes nothing, so `rm` has nothing to warn of.
        script = f"#!/bin/sh\n{_FIX * (name == 'codex')}\necho {name}-is-done\nexec cat\n"
        with pinfold.Sandbox.create(mounts=mounts, client=reader.client) as installer:
            installer.files.write(f"/agent/bin/{name}", script, mode=0o755)
    reader.replies += [("codex-is-done", "\x02d")]


@given
def typing(reader):
    """Detaches from the shell, ends it, and leaves vim and Python."""
    reader.replies += [("~$", _DETACH), ("Detached", ""), ("~$", "exit\r")]
    reader.replies += [("notes", ":q\r"), (">>>", "exit()\r")]


@given
def exported_drive(reader):
    reader.type("pinfold drive create cache && pinfold run --mount cache:/c -- touch /c/stamp")
    reader.type("pinfold drive export cache cache.pinfold")


@given
def image_archive(reader):
    reader.write({"tools.tar": busybox_archive()})


@given
def mcp_client(reader):
    """A `claude` that opens a session with the URL and the header that it is given."""
    hello = (
        '{"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"capabilities": {},'
        '"protocolVersion": "2025-06-18", "clientInfo": {"name": "test", "version": "1"}}}'
    )
    reader.before += f"""claude() {{
        curl -fs --retry 120 --retry-delay 1 --retry-connrefused --json '{hello}' \\
            -H 'Accept: application/json, text/event-stream' "${{@:6}}"
    }}\n"""


@functools.cache
def _tls_in_front(internet, port):
    """Once, since a listener lasts as long as the made-up internet."""
    internet.serve(443, sites.relay_to(internet.host, port), tls=True, namespace=internet.host)


@given
def remote_server(reader):
    """The same server behind TLS, and someone who pastes a token for it."""
    internet = reader.internet
    sites.add_host(reader, "pinfold.example.com", HOST)
    _tls_in_front(internet, urlsplit(reader.env.pop("PINFOLD_URL")).port)
    reader.replies += [("Token", reader.env.pop("PINFOLD_TOKEN") + "\n")]


@given
def own_server(reader):
    """In PINFOLD_HOME, for the sample to restart or back up."""
    server = Server()
    reader.stack.callback(server.remove)
    server.start()
    del reader.env["PINFOLD_URL"], reader.env["PINFOLD_TOKEN"]
    reader.env["PINFOLD_HOME"] = str(server.home)
    # It is managed by its pid, and one that the sample starts must outlive the sample.
    reader.unshare = ["--mount"]


@given
def backup(reader):
    reader.type("pinfold backup pinfold.backup")


@given
def vercel_clients(reader):
    """Installed, with a program for each that knows nothing of Pinfold."""
    (reader.home / "node_modules").symlink_to(reader.node_modules)
    reader.write(
        {
            "../package.json": '{"type": "module"}',
            "app.js": 'import { Sandbox } from "@vercel/sandbox";\nawait Sandbox.create();\n',
            "app.py": "from vercel.sandbox import sync\nsync.create_sandbox()\n",
        }
    )
