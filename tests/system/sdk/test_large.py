"""1 GB each way, in a process of its own so that its peak memory can be read."""

import subprocess
import sys

import pytest

from tests.support.server import scaled

pytestmark = pytest.mark.slow

SCRIPT = """
import asyncio, hashlib, random, re, sys
from pathlib import Path
from tests.system.sdk import flavours

async def main(sdk, local):
    block, digest = random.Random(0).randbytes(1 << 20), hashlib.sha256()
    with open(local / "up", "wb") as file:
        for number in range(int(sys.argv[3])):
            digest.update(piece := block[number:] + block[:number])
            file.write(piece)
    async with await sdk.Sandbox.create() as sandbox:
        await sandbox.files.upload(local / "up", "d/big")
        (local / "up").unlink()
        await sandbox.files.download("d", local)
        with open(local / "big", "rb") as file:
            assert hashlib.file_digest(file, "sha256").digest() == digest.digest()
            file.seek(0)
            echoed = hashlib.sha256()
            async with sandbox.stream(["cat"], stdin=file) as output:
                async for chunk in output:
                    echoed.update(chunk.data)
        assert echoed.digest() == digest.digest()
        (local / "big").unlink()

asyncio.run(main(getattr(flavours, sys.argv[1]), Path(sys.argv[2])))
print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.parametrize("flavour", ["SYNC", "ASYNC"])
def test_1_gb_there_and_back_in_flat_memory(server, flavour, tmp_path, pytestconfig):
    argv = [sys.executable, "-c", SCRIPT, flavour, tmp_path, scaled("1024", microvm="192")]
    peak_kib = int(subprocess.check_output(argv, env=server.env, cwd=pytestconfig.rootpath))
    assert peak_kib < 150 << 10
