"""A repository with a failing test, a forge that serves it, and a model that fixes it."""

import contextlib
import json
import os
import re
import signal
import subprocess
from pathlib import Path
from urllib.parse import parse_qsl, unquote

from anyio.from_thread import start_blocking_portal

from pinfold.model.egress.git import basic_authorization
from tests.support.models import Call, Reply, in_order
from tests.support.upstreams import Upstream, git_app

KEY, TOKEN = "model-key-5f0c1d7be2a94466", "forge-token-93ab61c07d2e48f5"
LOGIN = basic_authorization("x-access-token", TOKEN)
MESSAGE = "Add instead of subtracting"
COMMANDS = ["test", "retest", "serve", "fetch"]

_ROUTE = re.compile(r"(/api/v[34])/(?:repos|repositories|projects)/(.+?)(/pulls|/merge_requests)?")
_HISTORY = """
git init -q -b trunk seed && cd seed
printf 'def add(a, b):\\r\\n    return a - b\\r\\n' > calc.py
printf 'from calc import add\\nassert add(2, 2) == 4\\nprint("passed")\\n' > test_calc.py
echo 'Keep functions short.' > AGENTS.md
git add . && git -c user.name=Test -c user.email=test@forge.test commit -qm Start
git clone -q --bare -c http.receivepack=true . ../acme/calc.git
"""


def events(run, kind):
    return [event for event in run.events() if event["type"] == kind]


def worker_pid(run):
    return int((run._folder.directory / "pid").read_text())


def kill(sandbox):
    """SIGKILL for PID 1 of this session, which is known by its cgroup."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_inside = f"/{sandbox.info.session_id}" in (process / "cgroup").read_text()
            if is_inside and re.search(r"^NSpid:.*\t1$", (process / "status").read_text(), re.M):
                return os.kill(int(process.name), signal.SIGKILL)
    raise AssertionError("The session has no guest.")


def bash(command, **more):
    return Reply("", Call("bash", command=command, **more))


def counted(name, command, **more):
    return Call("bash", command=f"echo {name} >> ../counter; {command}", **more)


def fixing(port):
    """The whole script. The search is a subagent's, and so is the second run of the test."""
    todo = {"id": "1", "content": "Fix the test", "status": "in_progress"}
    fetch = f"curl -fsS --retry 60 --retry-delay 1 --retry-connrefused 127.0.0.1:{port}/calc.py"
    main = in_order(
        Reply(
            "First the test.",
            Call("todo_write", todos=[todo]),
            counted("test", "python3 -B test_calc.py"),
        ),
        Reply("", Call("task", subagent_type="explorer", task="Find add", instructions="Where?")),
        Reply(
            "That subtracts.",
            # Made twice, this edit would leave two comments.
            Call("edit", file_path="calc.py", old_string="a - b", new_string="a + b  # not a - b"),
            Call("write", file_path="NOTES.md", content="Fixed.\n"),
        ),
        Reply("", Call("task", subagent_type="executor", task="Test", instructions="Run it.")),
        Reply("", counted("serve", f"python3 -m http.server -b 127.0.0.1 {port}", detached=True)),
        Reply("", counted("fetch", fetch)),
        Reply("add() subtracted. It adds now, and the test passes."),
    )
    explorer = in_order(Reply("", Call("grep", pattern="def add")), lambda r: Reply(r.results[0]))
    executor = in_order(
        Reply("", counted("retest", "python3 -B test_calc.py")), lambda r: Reply(r.results[0])
    )

    def script(request):
        if not request.tools:
            return Reply(MESSAGE)
        role = (
            main if "task" in request.tools else executor if "bash" in request.tools else explorer
        )
        return role(request)

    return script


class Forge:
    """Git over HTTP behind the token, and as much of GitHub's and GitLab's APIs as is used."""

    def __init__(self, root):
        root.mkdir()
        subprocess.run(["sh", "-ec", _HISTORY], cwd=root, check=True)
        self.root, self.pulls, self.refusal = root, [], None
        self.name, self.moved_to = "acme/calc", None
        self.rate_limits = []
        """The answers to the next POSTs, each a status, a document and headers."""

    def git(self, *arguments):
        return subprocess.check_output(["git", *arguments], cwd=self.root / "acme/calc.git")

    @contextlib.contextmanager
    def serving(self, internet=None):
        """The API is on loopback, and so is git unless there is an `internet`."""
        with contextlib.ExitStack() as stack:

            def serve(upstream, place):
                with place:
                    portal = stack.enter_context(start_blocking_portal())
                return stack.enter_context(portal.wrap_async_context_manager(upstream)).port

            near = f"http://127.0.0.1:{serve(Upstream(self._app), contextlib.nullcontext())}"
            self.api, self.url = f"{near}/api/v3", f"{near}/acme/calc.git"
            if internet:
                internet.dns.add("git.test")
                far = Upstream(self._app, internet.ca.server_context(), ("0.0.0.0", 0))
                self.url = f"https://git.test:{serve(far, internet.far.entered())}/acme/calc.git"
            yield self

    async def _app(self, call):
        if not call.target.startswith("/api/"):
            return await git_app(self.root, LOGIN)(call)
        status, document, *headers = self._api(call, await call.body())
        headers += [("content-type", "application/json")]
        return await call.reply(json.dumps(document).encode(), status, headers)

    def _api(self, call, body):
        if self.refusal or call.header("authorization") != f"Bearer {TOKEN}":
            return 403, {"message": self.refusal}
        if call.method == "POST" and self.rate_limits:
            return self.rate_limits.pop(0)
        path, mark, query = call.target.partition("?")
        api, name, rest = _ROUTE.fullmatch(path).groups("")
        is_gitlab = api.endswith("v4")
        if unquote(name) not in (self.name, "7"):
            if is_gitlab and call.method != "GET":
                return 405, {"message": "405 Method Not Allowed"}
            by_id = f"{api}/{'projects' if is_gitlab else 'repositories'}/7{rest}{mark}{query}"
            location = (self.moved_to or f"http://{call.header('host')}") + by_id
            return 301 if call.method == "GET" else 307, {}, ("location", location)
        if not rest:
            named = {"path_with_namespace" if is_gitlab else "full_name": self.name}
            return 200, {"id": 7, "default_branch": "trunk", **named}
        link, head = ("web_url", "source_branch") if is_gitlab else ("html_url", "head")
        if call.method == "GET":
            wanted = dict(parse_qsl(query))[head].removeprefix(self.name.split("/")[0] + ":")
            return 200, [p | {"head": {"ref": wanted}} for p in self.pulls if p[head] == wanted]
        self.pulls.append(json.loads(body) | {link: f"https://git.test/pull/{len(self.pulls) + 1}"})
        return 201, self.pulls[-1]
