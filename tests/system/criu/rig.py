"""The container engine by itself, in a process of its own, as it needs a mount namespace."""

import asyncio
import contextlib
import functools
import importlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from pinfold.host.cgroups.envelope import CapacityOptions, Envelope
from pinfold.host.cgroups.tree import CgroupTree
from pinfold.host.engines.container.engine import ContainerEngine
from pinfold.host.engines.container.pausing.engine import ContainerPausing
from pinfold.host.engines.contract import Attachment, Plan
from pinfold.host.guest.files import Files
from pinfold.host.guest.internal_commands import run_internal_command
from pinfold.host.guest.link import new_channel_number
from pinfold.host.ids import IdRange
from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.process import STANDARD_PATH
from pinfold.host.machine import isolate_process
from pinfold.host.worker import Worker
from pinfold.model.machine.execution import ROOT, Identity, Output, Program, Resources
from pinfold.model.records import new_id
from tests.support.checkout import CHECKOUT

SIZE = Resources(vcpus=1, memory_mib=512, processes=200, disk_bytes=0)
APP = Identity("1000")


def program(script, identity=APP, **options):
    return Program(["bash", "-c", script], identity, "/tmp", {"PATH": STANDARD_PATH}, **options)


@dataclass
class Box:
    instance: object
    plan: Plan
    channels: dict = field(default_factory=dict)

    async def sh(self, script, identity=APP):
        done = await run_internal_command(self.instance.guest, program(script, identity))
        assert not done.exit.code, done
        return done.stdout

    async def start(self, script, identity=APP, *, ready=b"ready", **options):
        """Start a command, wait until it prints `ready`, and return its number."""
        number = new_channel_number()
        started = program(script, identity, stdin=True, **options)
        self.channels[number] = await self.instance.guest.run(number, started)
        await self.hear(number, ready)
        return number

    async def python(self, code, identity=APP):
        """Start `code`, which then answers each line of input with its value as an expression."""
        loop = "\nprint('ready')\nwhile line := input():\n print(repr(eval(line)), end='$')"
        return await self.start(
            f"exec python -u -c \"$(cat <<'END'\n{code}{loop}\nEND\n)\"", identity
        )

    async def ask(self, number, expression):
        await self.say(number, f"{expression}\n")
        return (await self.hear(number, b"$")).decode().strip("$\n")

    async def say(self, number, text):
        await self._channel(number).write(text.encode())

    async def hear(self, number, wanted):
        channel, heard = self._channel(number), b""
        while wanted not in heard:
            events = await channel.receive()
            assert events, heard
            for output in (each for each in events if isinstance(each, Output)):
                heard += output.data
                channel.acknowledge(output.end)
        return heard

    def _channel(self, number):
        if number not in self.channels:
            assert number in self.instance.guest.survivors
            self.channels[number] = self.instance.guest.attach(number, 0)
        return self.channels[number]


@dataclass
class Saved:
    dump: Path
    plan: Plan


class Rig:
    def __init__(self, home, image, ids, cache):
        self.home, self.image, self.ids = home, image, ids
        self.cgroups = CgroupTree(home, home / "cgroups.json", None)
        limits = CapacityOptions(None, None, None)
        envelope = Envelope(self.cgroups.roots, limits, self.cgroups.uncharged)
        self.worker = Worker(["pinfold.host.engines.container.launcher"])
        self.engine = ContainerEngine(home / "guests", ids, self.cgroups, envelope, self.worker)
        self.pausing = ContainerPausing(self.engine, cache=cache)

    def directory(self):
        (path := self.home / new_id("vol") / "files").mkdir(parents=True)
        os.chown(path, self.ids.base, self.ids.base)
        return path

    def drive(self, path, read_only=False):
        return Attachment(self.directory(), path, read_only)

    async def boot(self, name=None, *, drives=(), resources=SIZE, pausable=True):
        plan = Plan(self.image, self.directory(), resources, drives, pausable=pausable)
        name = name or new_id("sbx")
        instance = await self.engine.boot_empty(name, resources, pausable=pausable)
        await instance.take_root(plan)
        instance.bind("first", resources)
        for each in drives:
            await Files(instance.guest, ROOT).mkdir(each.path, parents=True)
        await instance.attach(drives)
        return Box(instance, plan)

    def copy(self, plan):
        def of(source):
            subprocess.run(["cp", "-aT", source, copy := self.directory()], check=True)
            return copy

        drives = [replace(each, source=of(each.source)) for each in plan.drives]
        return replace(plan, layer=of(plan.layer), drives=drives)

    def place_for_dump(self, room="2g"):
        (dump := self.home / new_id("vol")).mkdir()
        linux.mount("dump", dump, "tmpfs", 0, f"mode=700,size={room}")
        return dump

    async def save(self, box, *, kill=False, room="2g"):
        dump = self.place_for_dump(room)
        box.channels.clear()
        async with self.pausing.dumped(box.instance, dump):
            if kill:
                box.instance.kill()
            plan = box.plan if kill else self.copy(box.plan)
        if kill:
            await box.instance.destroy()
        return Saved(dump, plan)

    async def restore(self, saved, hostname="restored", connect=None):
        async def unwired(_):
            pass

        plan, name = self.copy(saved.plan), new_id("sbx")
        instance = await self.pausing.restore(name, plan, saved.dump, hostname, connect or unwired)
        return Box(instance, plan)

    async def cycle(self, box):
        return await self.restore(await self.save(box, kill=True))

    async def until(self, condition):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)

    def sessions(self):
        return sorted(self.cgroups.existing())


def run_on_rig(bench, function, *arguments):
    """Call `function(rig, *arguments)` in a new process, and return that one's exit code.

    Its containers stay if it is killed.
    """
    request = json.dumps([*bench, function.__module__, function.__name__, arguments])
    argv = [sys.executable, "-c", f"from {__name__} import main; main()", request]
    done = subprocess.run(argv, cwd=CHECKOUT, stderr=subprocess.PIPE, text=True, check=False)
    assert not done.stderr, done.stderr
    return done.returncode


def on_rig(test):
    """Make a test of a coroutine, whose first argument is a `Rig`."""

    @functools.wraps(test)
    def run(rig):
        assert run_on_rig(rig, test) == 0

    return run


async def _nothing(rig):
    pass


def clear(bench):
    """Remove what a process that was killed has left."""
    roots = json.loads(Path(bench[0], "cgroups.json").read_text())[-1].values()
    if any(map(os.path.exists, roots)):
        run_on_rig(bench, _nothing)
    shutil.rmtree(bench[0])


def main():
    home, image, ids, cache, module, name, arguments = json.loads(sys.argv[1])
    function = getattr(importlib.import_module(module), name)
    isolate_process()

    async def run():
        rig = Rig(Path(home), Path(image), IdRange(*ids), Path(cache))
        try:
            async with asyncio.timeout(200):
                await getattr(function, "__wrapped__", function)(rig, *arguments)
        finally:
            await rig.engine.adopt(set())
            await rig.worker.close()
            rig.engine.close()

    with contextlib.chdir("/"):
        asyncio.run(run())
