"""What a home holds on the machine, found by looking rather than by asking the server."""

import os
import re
import signal
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from pinfold.host.engines.container.spec import UNBOUND_HOSTNAME
from pinfold.host.linux.syscalls import visiting
from pinfold.model.home import home_label
from tests.support.server import eventually

_STATE_AND_UID = re.compile(rb"\nState:\s(\w).*?\nUid:\s(\d+)", re.DOTALL)


def cgroups(home):
    """Those of its sessions, in every hierarchy."""
    name = home_label(home)
    return sorted(
        Path(directory, child)
        for directory, children, _ in os.walk("/sys/fs/cgroup")
        if Path(directory).name == name
        for child in children
    )


def processes(server):
    """Every process that runs as one of its sandboxes' users."""
    base, found = server.id_base, []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{pid}/status", "rb", buffering=0) as status:
            state, uid = _STATE_AND_UID.search(status.read()).groups()
            if 0 <= int(uid) - base < 65536 and state != b"Z":
                found.append(int(pid))
    return found


def pooled_sessions(server):
    """The pids of the warm pool's containers, by name."""
    found = {}
    for pid in processes(server):
        with (
            suppress(OSError),
            open(f"/proc/{pid}/ns/uts", "rb") as namespace,
            visiting(namespace.fileno(), "uts"),
        ):
            status = Path(f"/proc/{pid}/status").read_text()
            is_guest = "pinfold-guest" in status and re.search(r"NSpid:.*\s1\n", status)
            if is_guest and os.uname().nodename == UNBOUND_HOSTNAME:
                found[re.search(r"sbx_\w+|$", Path(f"/proc/{pid}/cgroup").read_text())[0]] = pid
    return found


def kill_sandboxes(server):
    """As a crash of the machine would."""
    while pids := processes(server):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def kill_session(server, session_id):
    """Kill it on either engine. All stop first, or the guest might report a command's death."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in processes(server):
            with suppress(OSError):
                if session_id in Path(f"/proc/{pid}/cgroup").read_text():
                    os.kill(pid, number)


def loop_devices(home):
    found = []
    for backing in Path("/sys/block").glob("loop*/loop/backing_file"):
        with suppress(OSError):
            if backing.read_text().startswith(f"{home}/"):
                found.append(backing.parts[3])
    return found


def volumes(server):
    """Through the server's own mounts, where the pool is."""
    seen = Path(f"/proc/{server.pid}/root{server.home}/volumes")
    return sorted(
        path.name for pattern in ("slots/vol_*", "pool/slots/vol_*") for path in seen.glob(pattern)
    )


def rows(home, query):
    with closing(sqlite3.connect(f"file:{home}/catalog/catalog.db?mode=ro", uri=True)) as catalog:
        return catalog.execute(query).fetchall()


def change(home, statement):
    """While no server runs."""
    with closing(sqlite3.connect(home / "catalog/catalog.db")) as catalog, catalog:
        catalog.execute(statement)


def named_volumes(home):
    tables = ("sessions", "mounts", "snapshots", "drive_versions", "build_cache", "memory_volumes")
    query = " UNION ".join(f"SELECT volume FROM {each} WHERE volume NOT NULL" for each in tables)
    return sorted(volume for (volume,) in rows(home, query))


def of_sessions(server):
    """Whatever is held although the catalog does not account for it. Empty if all is well."""
    home = server.home
    active = {name for (name,) in rows(home, "SELECT id FROM sessions WHERE volume NOT NULL")}
    pooled = pooled_sessions(server)
    active |= pooled.keys()
    sandboxes = {name for (name,) in rows(home, "SELECT id FROM sandboxes")}
    mounted = Path(f"/proc/{server.pid}/mounts").read_text().split()[1::6]
    stored, named = set(volumes(server)), set(named_volumes(home))
    # A pooled session that has its files has a volume too.
    rooted = sum(Path(f"/proc/{pid}/root/etc").exists() for pid in pooled.values())
    found = {
        "processes": set(processes(server)) - set(pooled.values()) if active == set(pooled) else [],
        "cgroups": [path for path in cgroups(home) if path.name not in active],
        "sockets": set(os.listdir(home / "run/guests")) ^ active,
        "mounts": [
            path
            for path in mounted
            if path.startswith("/run/pinfold/") and path != "/run/pinfold/devices"
        ],
        "volumes": named - stored if len(stored - named) == rooted else stored ^ named,
        "leases": {name for (name,) in rows(home, "SELECT session_id FROM mounts")} - active,
        "output": set(os.listdir(home / "output")) - sandboxes,
    }
    return {kind: names for kind, names in found.items() if names}


def assert_none(server):
    """A leak is there at every look, while each look may meet another pooled session booting."""
    suspects = {kind: set(names) for kind, names in of_sessions(server).items()}

    def all_are_cleared():
        found = of_sessions(server) if suspects else {}
        for kind, names in [*suspects.items()]:
            names.intersection_update(found.get(kind, ()))
            if not names:
                del suspects[kind]
        return not suspects

    try:
        eventually(all_are_cleared)
    except AssertionError:
        raise AssertionError(suspects) from None
