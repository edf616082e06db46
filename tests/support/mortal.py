"""A fork server whose servers can be made to die between any two steps of their work.

While the file `fuse` is in the home, every step counts its number down. At zero the server writes
the step's name there and gets SIGKILL.
"""

import functools
import inspect
import os
import signal

from pinfold.control.catalog import writer
from pinfold.control.sessions.live import LiveSession
from pinfold.host.engines.container import engine, instance
from pinfold.host.images.unpack import Unpacker
from pinfold.host.machine import Host
from pinfold.host.storage.btrfs import BtrfsStorage
from pinfold.host.storage.directory import DirectoryStorage
from pinfold.model.home import current_home
from tests.support.fork_server import serve_requests

STEPS = {
    writer: ["_commit"],
    BtrfsStorage: ["create", "clone", "seal", "delete"],
    DirectoryStorage: ["create", "clone", "seal", "delete"],
    engine.ContainerEngine: ["_launch"],
    instance.Container: ["take_root", "bind", "attach", "destroy"],
    Host: ["keep_paths", "derive_image", "store_dump", "load_dump", "restore"],
    LiveSession: ["settle_output", "pause_commands"],
    Unpacker: ["merge"],
}


def burn(name):
    fuse = current_home() / "fuse"
    if fuse.exists() and (left := fuse.read_text()).isdigit():
        fuse.write_text(str(int(left) - 1) if int(left) else name)
        if not int(left):
            os.kill(os.getpid(), signal.SIGKILL)


def watched(function):
    @functools.wraps(function)
    def blocking(*arguments, **options):
        result = function(*arguments, **options)
        burn(function.__name__)
        return result

    @functools.wraps(function)
    async def awaited(*arguments, **options):
        # While the writer is frozen is a step of its own.
        if hold_still := options.get("hold_still"):
            options["hold_still"] = functools.partial(Frozen, hold_still)
        result = await function(*arguments, **options)
        burn(function.__name__)
        return result

    return awaited if inspect.iscoroutinefunction(function) else blocking


class Frozen:
    def __init__(self, hold_still):
        self._held = hold_still()

    async def __aenter__(self):
        await self._held.__aenter__()
        burn("frozen")

    async def __aexit__(self, *details):
        await self._held.__aexit__(*details)


def main():
    for owner, names in STEPS.items():
        for name in names:
            setattr(owner, name, watched(getattr(owner, name)))
    serve_requests()


if __name__ == "__main__":
    main()
