"""A real server in a home of its own."""

import atexit
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing.connection import wait
from pathlib import Path

from pinfold.host.ids import IdRange
from pinfold.model.home import find_server, token_path
from tests.support.api import Api
from tests.support.fork_server import ForkServer
from tests.support.oci import busybox_archive

PINFOLD = [sys.executable, "-m", "pinfold"]
TINY = "tiny"
"""An image of busybox alone, with the user `app`. Every test server has it."""
TRY_KVM = "PINFOLD_TEST_KVM" in os.environ
"""Not by default: where KVM is nested, a trial boot is suspected of taking the host down."""


def eventually(probe, *, within=30):
    """The first true result of `probe`. The limit is only there to fail rather than hang."""
    began, within = time.monotonic(), within * scaled(1, microvm=4)
    while not (result := probe()):
        waited = time.monotonic() - began
        assert waited < within, f"still {result!r} after {within} s"
        pause_after(waited)
    return result


def pause_after(waited_s):
    """Sleep between two polls, longer as the wait goes on, which leaves the cores to others."""
    time.sleep(min(max(0.02, waited_s / 20), 0.25))


@cache
def _tiny_archive():
    return busybox_archive()


@cache
def _usual_fork_server():
    atexit.register((made := ForkServer()).close)
    return made


@contextmanager
def running(server):
    """Start a server with the tiny image, and remove it afterwards. It must log no traceback."""
    try:
        yield server.start().add_tiny_image()
    finally:
        log = server.remove()
    assert "Traceback" not in log, log


def scaled(usual, *, microvm):
    """What differs in the second pass: mostly a count, a size or a time, as it is emulated."""
    return microvm if Server.engine == "microvm" else usual


class Server:
    engine = "container"
    """The default of every server that does not configure its engines. `--engine` sets it."""
    default_image = "default"
    """The name of the image that tests get when they ask for "default". tests/vm has another."""
    may_fork = True
    """False where systemd may be in charge of the server, so that only the command will do."""
    fork_server = None
    """A test may name one whose servers are patched, for the next start."""

    def __init__(self, config="", *, home=None):
        # Not under pytest's directories, which other users cannot enter.
        self.home = home or Path(tempfile.mkdtemp(prefix="pinfold-test-"))
        if not (self.home / "config.toml").exists():
            self.configure(config)
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("PINFOLD_")}
        self.env["PINFOLD_HOME"] = str(self.home)
        self.forks_with = dict(self.env)
        """The `env` with which it is started by a fork."""

    def configure(self, config):
        """For the next start. A port stays the same across restarts once it has been picked."""
        from pinfold.control.settings import write_first_settings

        path = self.home / "config.toml"
        if not hasattr(self, "_base_config"):
            write_first_settings(self.home)
            self._base_config = path.read_text()
        # Only a server inside a network namespace that a test made lets its sandboxes out.
        closed = "" if "[network]" in config else '[network]\ndefault_policy = "deny-all"\n'
        engine = "" if "[engine]" in config else f'[engine]\ndefault = "{self.engine}"\n'
        # Most private servers are there to be killed or have their leftovers counted.
        pool = "" if "[pool]" in config else "[pool]\nmost = 0\n"
        text = f"{self._base_config}\n{engine}{closed}{pool}{config}\n"
        if not TRY_KVM and "kvm =" not in config:
            text = text.replace("[engine]\n", "[engine]\nkvm = false\n")
        path.write_text(text)

    def cli(self, *arguments, check=True, **options):
        result = subprocess.run(
            [*PINFOLD, *arguments], env=self.env, capture_output=True, text=True, **options
        )
        assert not (check and result.returncode), result.stdout + result.stderr
        return result

    def start(self):
        """Start it by a fork, which is quick, or else with `pinfold server start`."""
        if not self._is_usual() or find_server(self.home) or not self._fork():
            assert not self.fork_server, f"the patched server did not start: {self.log()}"
            self.cli("server", "start")
        return self.connect()

    def _is_usual(self):
        """A test that has changed `env` wants to see what the real commands make of it."""
        return self.may_fork and self.env == self.forks_with

    def _fork(self):
        with open((self.fork_server or _usual_fork_server()).start(self.env)) as held:
            eventually(lambda: find_server(self.home) or wait([held], 0), within=300)
        return find_server(self.home)

    def connect(self):
        found = eventually(lambda: find_server(self.home))
        self.url, self.pid = found.url, found.pid
        self.token = token_path(self.home, 0).read_text().strip()
        self.id_base = int((self.home / "id-range").read_text())
        with suppress(FileNotFoundError):  # The first release had no high ids.
            self.ids = IdRange(self.id_base, int((self.home / "id-range-high").read_text()))
        self.api = Api(self.url, self.token)
        return self

    def add_tiny_image(self):
        self.api.post("/pinfold/v1/images/import", params={"name": TINY}, content=_tiny_archive())
        return self

    def mint(self, **grant):
        """A token's text. `grant` is as the API takes it: sandbox, user, readOnly and so on."""
        return self.api.post("/pinfold/v1/tokens", grant)["secret"]

    def token_for(self, project, *, lifetime_s=3600):
        return self.mint(project=project, expiration=lifetime_s * 1000, form="jwt")

    def api_for(self, project):
        return Api(self.url, self.token_for(project))

    def stop(self, number=signal.SIGTERM):
        """Sandboxes keep running."""
        if found := find_server(self.home):
            with suppress(ProcessLookupError), open(os.pidfd_open(found.pid)) as held:
                signal.pidfd_send_signal(held.fileno(), number)
                # In case a test left it suspended.
                signal.pidfd_send_signal(held.fileno(), signal.SIGCONT)
                assert wait([held], 120)

    def kill(self):
        self.stop(signal.SIGKILL)

    def restart(self):
        self.stop()
        self.start()

    def gateway_pid(self):
        """Of the process that writes this home's gateway.log, if there is one."""
        log = self.home / "run/network/gateway.log"
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (process / "fd/2").samefile(log):
                    return int(process.name)
        return None

    def log(self):
        return "".join(path.read_text() for path in sorted(self.home.glob("logs/*.log")))

    def remove(self):
        """Stop everything and delete the home. Returns the server's log."""
        if usual := self._is_usual():
            self.stop(signal.SIGUSR1)  # What the command below sends, without its imports.
        if any(self.home.glob("run/guests/*" if usual else "run")):
            self.cli("server", "stop", "--sandboxes")
        log = self.log()
        subprocess.run(["rm", "-rf", "--one-file-system", self.home], check=True)
        return log
