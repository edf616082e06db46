"""A user's shell in the made-up internet, after `eval "$(pinfold env)"`."""

import contextlib
import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.api import SANDBOXES, Api
from tests.support.checkout import CHECKOUT
from tests.support.network import RESOLVER
from tests.support.npm import path_with_node
from tests.support.server import PINFOLD

HERE = Path(__file__).parent
EXAMPLES = CHECKOUT / "examples/vercel"
VERCEL_HOSTS = ("vercel.com", "api.vercel.com", "telemetry.vercel.com")
QUIET = {"DENO_NO_UPDATE_CHECK": "1", "DO_NOT_TRACK": "1", "NO_COLOR": "1"}
"""For Bun and Deno."""
PINNED_AND_NEWEST = ["pinned", pytest.param("newest", marks=pytest.mark.slow)]
"""Versions for the fixtures `js_with` and `python_with`."""

# In a mount namespace of its own, so that names are looked up on the far side.
_WITH_RESOLVER = 'mount --bind "$0" /etc/resolv.conf && exec "$@"'


class Shell:
    """With a project of its own. Stand-ins answer for Vercel's hosts and record what arrives."""

    def __init__(self, server, home, project):
        self.server, self.internet, self.home, self.project = server, server.internet, home, project
        with self.internet.host.entered():
            self.token = server.token_for(project)
        self.api = Api(server.url, self.token)
        for host in VERCEL_HOSTS:
            self.internet.dns.add(host)
        (home / "resolv.conf").write_text(f"nameserver {RESOLVER}\n")
        self.prefix = [*self.internet.prefix, "unshare", "--mount", "sh", "-c", _WITH_RESOLVER]
        self.prefix.append(home / "resolv.conf")
        self.fresh = {"PATH": path_with_node(), "HOME": str(home), "LANG": "C.UTF-8"}
        self.fresh["PYTHONPYCACHEPREFIX"] = str(home.parent / "pycache")
        self.env = self.fresh | {"PINFOLD_URL": server.url, "PINFOLD_TOKEN": self.token}
        self.env = self.evaluated()

    def evaluated(self, **before):
        """The environment that the line leaves behind."""
        listed = self.run("sh", "-ec", 'eval "$("$@" env)"; env -0', "sh", *PINFOLD, **before)
        return dict(entry.split("=", 1) for entry in listed.stdout.split("\0") if entry)

    def run(self, *argv, cwd=None, exits=0, **variables):
        """A variable that is None is unset."""
        env = {name: value for name, value in (self.env | variables).items() if value is not None}
        done = subprocess.run(
            [*self.prefix, *argv],
            cwd=cwd or self.home,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == exits, done.stdout + done.stderr
        return done

    def report(self, *argv, **options):
        """Runs a program of many cases, which writes `{cases, surface, used}` to REPORT."""
        path = self.home / "report.json"
        self.internet.forget()
        self.run(*argv, REPORT=str(path), **options)
        return json.loads(path.read_text()) | {"looked_up": set(self.internet.dns.questions)}

    @contextlib.contextmanager
    def inside(self):
        with self.internet.host.entered():
            yield self.api

    def clean(self):
        with self.inside() as api:
            for each in api.everything(SANDBOXES, "sandboxes"):
                api.delete(f"{SANDBOXES}/{each['name']}", deleteOrphanSnapshots=True)
            for each in api.everything(f"{SANDBOXES}/drives", "drives"):
                api.delete(f"{SANDBOXES}/drives/{each['name']}")
            for each in api.everything(f"{SANDBOXES}/snapshots", "snapshots"):
                if each["status"] == "created":
                    api.delete(f"{SANDBOXES}/snapshots/{each['id']}")


def js_cases(*files):
    texts = ((HERE / "js" / name).read_text() for name in files)
    return [name for text in texts for name in re.findall(r'^test\("(.+?)",', text, re.M)]


def explicit_sample(language):
    """The manual's own, for a program that has no redirect."""
    section = (CHECKOUT / "docs/guides/vercel.md").read_text().split("## Explicit options")[1]
    return re.search(rf"```{language}\n(.*?)```", section, re.S)[1]


def assert_passed(report, case):
    if failure := report["cases"][case]:
        pytest.fail(failure, pytrace=False)
