"""However scattered a dump's memory is, mapping it leaves the file as it is."""

import os
import subprocess
import sys
from pathlib import Path

from pinfold.host.engines.microvm import holes

PAGE = 4096
LIBRARY = Path(holes.__file__).with_name("pinfold-holes.so")
# It maps the file as QEMU does, reads all of it, and then changes every page.
MAP = """
import ctypes, mmap, os
size, mmap64 = os.fstat(0).st_size, ctypes.CDLL(None).mmap64
mmap64.restype = ctypes.c_void_p
mmap64.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
place = mmap64(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
assert mmap64(place, size, 3, mmap.MAP_PRIVATE | 0x10, 0, 0) == place
memory = memoryview((ctypes.c_char * size).from_address(place)).cast("B")
print(memory[::4096].hex())
memory[::4096] = b"x" * (size // 4096)
"""


def test_the_smallest_holes_are_filled_and_no_other_is_touched():
    count = holes.MOST_HOLES + 100
    with open(os.memfd_create("memory"), "r+b") as file:
        fd, pages = file.fileno(), 2 * count + 1000
        file.truncate(pages * PAGE)
        for number in range(count):
            os.pwrite(fd, b"\1", 2 * number * PAGE)
        holes.limit_holes(fd)
        assert os.fstat(fd).st_blocks * 512 == (count + 100) * PAGE

        env = os.environ | {"LD_PRELOAD": str(LIBRARY)}
        seen = subprocess.check_output([sys.executable, "-c", MAP], stdin=fd, env=env, text=True)
        assert bytes.fromhex(seen) == b"\1\0" * count + bytes(1000)
        assert os.fstat(fd).st_blocks * 512 == (count + 100) * PAGE
        assert os.pread(fd, 1, 0) == b"\1"
