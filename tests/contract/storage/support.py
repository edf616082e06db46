import asyncio
import errno
import inspect
import os

import pytest

from pinfold.model.units import MIB

LIMIT = 16 * MIB
ROOMY = 1 << 40


def only(*kinds):
    return pytest.mark.parametrize("kind", kinds)


def write(path, size):
    """Write up to `size` bytes, and return how many fitted."""
    written = 0
    try:
        with open(path, "wb", buffering=0) as file:
            while written < size:
                written += file.write(b"x" * min(size - written, MIB // 4))
    except OSError as error:
        if error.errno not in (errno.EDQUOT, errno.ENOSPC):
            raise
    return written


def make_large(root):
    """Enough files that no driver measures the volume in passing."""
    (root / "many").mkdir()
    for number in range(2000):
        os.mknod(root / "many" / str(number))


async def eventually(condition):
    async with asyncio.timeout(25):
        while True:
            result = condition()
            if await result if inspect.isawaitable(result) else result:
                return
            await asyncio.sleep(0.05)


async def watch(storage, volume, rounds=8):
    """Poll as the server does, and say whether the volume was ever reported."""
    verdicts = []
    for _ in range(rounds):
        verdicts.append(await storage.over_limit(volume))
        await asyncio.sleep(0.06)
    return any(verdicts)
