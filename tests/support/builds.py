"""A directory to build, and what its builds did."""

import subprocess
import time
from pathlib import Path

import pinfold
from tests.support.server import PINFOLD

START = "FROM tiny\nUSER root\n"


class Project:
    """`steps` follow START. A step that prints or stores `$(UNIQUE)` shows whether it ran."""

    UNIQUE = "cat /proc/sys/kernel/random/uuid"

    def __init__(self, server, directory, *, token=None, name="app"):
        self.server, self.directory, self.name = server, Path(directory), name
        self.client = pinfold.Client(url=server.url, token=token or server.token)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.events = []

    def write(self, files):
        for name, content in files.items():
            (path := self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        time.sleep(0.03)  # A file that is newer than that is sent again by the next build.
        return self

    def build(self, steps=None, **options):
        if steps is not None:
            self.write({"Dockerfile": steps if "FROM " in steps else START + steps})
        self.events = []
        usual = {"name": self.name, "progress": self.events.append, "client": self.client}
        return pinfold.Images.build(self.directory, **usual | options)

    def start_cli(self, steps, *arguments):
        self.write({"Dockerfile": START + steps})
        argv = [*PINFOLD, "image", "build", self.directory, "--name", self.name, *arguments]
        pipe = subprocess.PIPE
        return subprocess.Popen(argv, env=self.server.env, stdout=pipe, stderr=pipe, text=True)

    def texts(self, kind):
        return [each.text for each in self.events if each.kind == kind]

    @property
    def ran(self):
        """The instructions of the latest build that did not come from the cache."""
        found = [text.partition("] ")[2] for text in self.texts("step")]
        return [each for each in found if not each.startswith("FROM")]

    @property
    def output(self):
        return "".join(self.texts("output"))

    @property
    def sent(self):
        """How many entries of the context the latest build sent, or None if it sent no change."""
        counts = [text.split()[3] for text in self.texts("status") if text.startswith("Sending")]
        return int(counts[0].replace(",", "")) if counts else None

    @property
    def cache_bytes(self):
        usage = pinfold.Storage.usage(client=self.client)
        return sum(each.size for each in usage.items if each.kind == "build-cache")

    def sh(self, script, **options):
        """What a script prints in the image."""
        options = {"image": self.name, "client": self.client, "persistent": False} | options
        with pinfold.Sandbox.create(**options) as sandbox:
            return sandbox.run(["sh", "-c", script], check=True).stdout_text
