"""What the tests run inside a sandbox, and how they read what the gateway made of it."""

import base64
import subprocess
import textwrap

from tests.support.api import EXTRAS
from tests.support.network import ECHO_PORT

ALLOWED, DENIED = "allowed.test", "denied.test"
ONLY_ALLOWED = {"allow": [ALLOWED]}

_PRELUDE = """
import socket, ssl, time

def talk(host, port, data=b"hello"):
    "The first of the answer, or nothing if the connection is refused. Silence is an error."
    try:
        with socket.create_connection((host, port), 30) as peer:
            peer.sendall(data)
            return peer.recv(4096).decode("latin-1")
    except ConnectionError:
        return ""

def get(host):
    return f"GET / HTTP/1.1\\r\\nHost: {host}\\r\\nConnection: close\\r\\n\\r\\n".encode()
"""

# Root reads every environment, command line and writable memory, and every file that has changed.
_SEARCH = """
import glob, os, re, stat, sys

needles = [each[::-1].encode() for each in sys.argv[1:]]

def look(place, data):
    if any(needle in data for needle in needles):
        print(place)

def read(path):
    try:
        with open(path, "rb") as file:
            look(path, file.read())
    except OSError:
        pass

for process in glob.glob("/proc/[0-9]*"):
    if process == f"/proc/{os.getpid()}":
        continue
    for name in ("environ", "cmdline", "mountinfo"):
        read(f"{process}/{name}")
    try:
        with open(f"{process}/maps") as maps, open(f"{process}/mem", "rb", 0) as memory:
            for start, end in re.findall(r"(?m)^(\\w+)-(\\w+) rw", maps.read()):
                start, end = int(start, 16), int(end, 16)
                look(f"{process}/mem", os.pread(memory.fileno(), min(end - start, 1 << 26), start))
    except OSError:
        pass
born = os.stat("/etc/hostname").st_ctime - 1
for directory, children, names in os.walk("/") if os.getuid() == 0 else ():
    if directory == "/":
        children[:] = set(children) - {"proc", "sys"}
    for name in names:
        found = os.lstat(path := os.path.join(directory, name))
        if stat.S_ISREG(found.st_mode) and found.st_ctime >= born:
            read(path)
"""
BUILD_32_BIT = r"""
printf '.globl _start\n_start: movl $1, %%eax; xorl %%ebx, %%ebx; int $0x80\n' | as --32 -o old.o
ld -m elf_i386 old.o -o old
"""
"""A script that makes the 32-bit program `old`, which only exits."""


def python(box, code, **body):
    """The output of code that must succeed, and may call `talk` and `get`."""
    ran = box.run("python3", "-c", _PRELUDE + textwrap.dedent(code), **body)
    assert ran.code == 0, ran.stderr
    return ran.stdout


def talk(box, host, port, data=b"hello"):
    return python(box, f"print(end=talk({host!r}, {port}, {data!r}))")


def curl(box, *arguments):
    return box.run("curl", "-sS", "--max-time", "60", *arguments)


def wget(box, url):
    return box.run("wget", "-qO-", url, timeout=60_000)


def places_with(box, *secrets):
    """Where root finds any of them. They are passed backwards, or the search would bring them."""
    places = []
    # Root may not trace other users' processes, so their owner looks too.
    for sudo in (True, False):
        ran = box.run("python3", "-c", _SEARCH, *(each[::-1] for each in secrets), sudo=sudo)
        assert ran.code == 0, ran.stderr
        places += ran.stdout.split()
    return places


def files_with(directory, *secrets):
    """On the host. Images are left out: they are large, and were there before the secret."""
    patterns = [f"--regexp={each}" for each in secrets]
    argv = ["grep", "-rlF", "-D", "skip", "--exclude-dir=images", "--exclude=*.img", *patterns]
    found = subprocess.run([*argv, directory], capture_output=True, text=True)
    return found.stdout.split()


def spellings(user, password):
    return password, base64.b64encode(f"{user}:{password}".encode()).decode()


def injecting(value, domain=ALLOWED):
    return {"allow": {domain: [{"transform": [{"headers": {"Authorization": value}}]}]}}


def set_policy(box, policy):
    return box.api.post(f"{box.session_path}/network-policy", policy)["session"]["networkPolicy"]


def log_of(box):
    return box.api.get(f"{EXTRAS}/sandboxes/{box.name}/network/log")["connections"]


def verdicts(box):
    """Each (host or address, port, verdict), other than those of look-ups."""
    return {
        (each.get("host") or each["address"], each["port"], each["verdict"])
        for each in log_of(box)
        if each["protocol"] != "dns"
    }


class Conversation:
    """An open connection from the tiny image to the echoing server."""

    def __init__(self, box, host=ALLOWED):
        self._box = box
        box.sh("mkfifo /tmp/say; : > /tmp/heard")
        self._command = box.start("sh", "-c", f"nc {host} {ECHO_PORT} <> /tmp/say > /tmp/heard")

    def echoes(self, word):
        wait = f"until grep -q {word} /tmp/heard; do sleep 0.02; done"
        self._box.sh(f"echo {word} > /tmp/say; {wait}", timeout=30_000)

    def wait_until_cut(self):
        self._box.api.get(self._command, wait=True)
