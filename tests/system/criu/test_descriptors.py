"""criu makes each descriptor again as the container's root. No process gains or loses by that."""

import pytest

from pinfold.host.engines.pausing import DumpError
from tests.system.criu.rig import on_rig

_OPENS = """
import os, socket
pipe, (near, far) = os.pipe(), socket.socketpair()
os.fchmod(pipe[0], 0o640)
def owners():
    found = map(os.fstat, (0, 1, 2, *pipe, near.fileno()))
    return [(each.st_uid, each.st_gid, each.st_mode) for each in found]
"""


@on_rig
async def test_a_user_can_still_open_its_pipes_by_name(rig):
    box = await rig.boot()
    python = await box.python(_OPENS)
    shell = await box.start("echo ready; read -r _; { echo named > /dev/stdout; } 2>&1; echo .")
    before = await box.ask(python, "owners()")
    box = await rig.cycle(await rig.cycle(box))
    await box.say(shell, "\n")
    assert await box.hear(shell, b".") == b"named\n.\n"
    assert await box.ask(python, "owners()") == before


@on_rig
async def test_a_descriptor_of_a_processs_memory_is_not_opened_again_by_root(rig):
    """It would then reach whatever setuid program the process has become since."""
    box = await rig.boot()
    python = await box.python(_OPENS)
    for path in ("self/mem", "thread-self/mem", "self/environ"):
        await box.ask(python, f"(held := os.open('/proc/{path}', os.O_RDONLY))")
        with pytest.raises(DumpError, match=rf"'/proc/.*/{path.split('/')[1]}'"):
            await rig.save(box)
        # No process has it while it is on its way through a socket.
        await box.ask(python, "socket.send_fds(near, [b'x'], [held]), os.close(held)")
        with pytest.raises(DumpError, match="'/proc/"):
            await rig.save(box)
        await box.ask(python, "far.recv(1)")
    await box.ask(python, "os.open('/proc/meminfo', os.O_RDONLY)")
    assert await (await rig.cycle(box)).ask(python, "1 + 1") == "2"
