"""This program carries one request to a kernel's keeper, or starts one, and prints lines of JSON.

A kernel has two places, which only its user can enter. Its *record* is a file that outlives the
session, by which the next one knows that state was lost. Its *runtime directory* is in memory, and
has the sockets. Every call pays for this program's start, so it imports little at the top.
"""

from __future__ import annotations

import binascii
import contextlib
import json
import os
import socket
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_VERSION = 1
"""The version of the records and of the keeper's socket. A keeper outlives an upgrade."""
_ANSWER_SECONDS = 30
_STOPPED = {"code": "stopped", "message": "The sandbox was stopped, which ended the kernel."}
_KILLED = {"code": "died", "message": "The kernel was killed."}


def _say(kind: str, **fields: object) -> None:
    print(json.dumps({"type": kind, **fields}), flush=True)


def _fail(code: str, message: str) -> NoReturn:
    _say("failed", code=code, message=message)
    sys.exit(1)


def _is_private(directory: str) -> bool:
    try:
        found = os.lstat(directory)
    except OSError:
        return False
    is_ours = stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()
    return is_ours and not found.st_mode & 0o077


def _records() -> str:
    """Return the directory of this user's records. Some images give their user no home."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    name = f"kernels-v{_VERSION}-{os.geteuid()}"
    for directory in (f"{state}/pinfold/{name}", f"/tmp/pinfold-{name}"):
        with contextlib.suppress(OSError):
            os.makedirs(directory, 0o700)
        if _is_private(directory):
            return directory
    _fail("kernel_failed", f"A kernel needs a directory of its own in {state}. Make that writable.")


def _read(path: str) -> Any:
    try:
        with open(path) as file:
            return json.load(file)
    except (OSError, ValueError):
        return {}


def _write(path: str, value: object) -> None:
    with open(f"{path}.new", "w") as file:
        json.dump(value, file)
    os.replace(f"{path}.new", path)


def _connect(record: dict[str, Any]) -> socket.socket | None:
    # In a later session, another user may have taken the directory's name.
    if not _is_private(record.get("runtime", "")):
        return None
    keeper = socket.socket(socket.AF_UNIX)
    try:
        keeper.connect(f"{record['runtime']}/keeper")
    except OSError:
        keeper.close()
        return None
    return keeper


def _ask(record: dict[str, Any], action: str) -> Any:
    """Return the keeper's answer: None if there is no keeper, and {} if it gives none."""
    if not (keeper := _connect(record)):
        return None
    with keeper, contextlib.suppress(OSError, ValueError):
        keeper.settimeout(_ANSWER_SECONDS)
        keeper.sendall(json.dumps({"action": action}).encode() + b"\n")
        return json.loads(keeper.makefile("rb").readline())
    return {}


def _is_copied(record: dict[str, Any]) -> bool:
    """Say whether a record came from another sandbox, by a fork or in an image."""
    return record.get("sandbox") != socket.gethostname()


def _run(record: dict[str, Any], request: dict[str, Any]) -> None:
    if _is_copied(record) or not (keeper := _connect(record)):
        _say("absent")
        return
    request["inherited"] = dict(os.environ)
    with contextlib.suppress(ConnectionError):
        keeper.sendall(json.dumps(request).encode() + b"\n")
        for line in keeper.makefile("rb"):
            if line.endswith(b"\n"):
                sys.stdout.buffer.write(line)
                sys.stdout.buffer.flush()
                if line.startswith(b'{"type": "end"'):
                    return
    _say("lost", **_KILLED)
    _say("end", status="died")
    if _is_private(record["runtime"]):
        with contextlib.suppress(OSError):
            _write(f"{record['runtime']}/ended", {"untold": None})


def _loss(record: dict[str, Any]) -> Any:
    """Say why the kernel of a record is gone, unless nobody needs to be told."""
    if not _is_private(record.get("runtime", "")):
        return None if _is_copied(record) else _STOPPED
    return _read(f"{record['runtime']}/ended").get("untold", _KILLED)


def _python_for(cwd: str, chosen: str | None) -> str:
    import shutil

    if chosen:
        # Links are not resolved, since a venv's python is one.
        found = shutil.which(os.path.join(cwd, chosen) if "/" in chosen else chosen)
        if not found:
            _fail("kernel_failed", f"There is no program {chosen}. Restart with another python.")
        return os.path.abspath(found)
    venvs = [*filter(None, [os.environ.get("VIRTUAL_ENV")]), f"{cwd}/.venv", f"{cwd}/venv"]
    programs = (shutil.which(f"{venv}/bin/python") for venv in venvs)
    return next(filter(None, programs), sys.executable)


def _launch(request: dict[str, Any], chosen: dict[str, Any], lost: object) -> dict[str, Any]:
    """Start a keeper, wait until its kernel answers, and return its record."""
    import shutil
    import subprocess
    import tempfile

    cwd = chosen.get("cwd") or os.getcwd()
    if not os.path.isdir(cwd):
        _fail("kernel_failed", f"There is no directory {cwd}. Make it, or restart with another.")
    python = _python_for(cwd, chosen.get("python"))
    # No snapshot holds /dev/shm, so none holds the key to the kernel either.
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else "/tmp"
    runtime = tempfile.mkdtemp(prefix="pinfold-kernel-", dir=memory)
    with contextlib.ExitStack() as undo:
        undo.callback(shutil.rmtree, runtime, ignore_errors=True)
        for name, source in request["programs"].items():
            with open(f"{runtime}/{name}", "w") as file:
                file.write(source)
        settings = {"packages": request["packages"], "lost": lost, "chosen": chosen}
        _write(f"{runtime}/settings", settings)
        keeper = subprocess.Popen(
            [python, f"{runtime}/keeper.py"],
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        assert keeper.stdout
        complaint = keeper.stdout.read().decode(errors="replace").strip()[-2000:]
        if not os.path.exists(f"{runtime}/keeper"):
            _fail(*_explain(python, complaint))
        undo.pop_all()
    return {"runtime": runtime, "pid": keeper.pid, "sandbox": socket.gethostname(), **chosen}


def _explain(python: str, complaint: str) -> tuple[str, str]:
    last_line = complaint.rpartition("\n")[2]
    if not last_line.startswith(("ModuleNotFoundError", "ImportError", "SyntaxError")):
        cause = complaint or "It was killed, perhaps for lack of memory."
        return "kernel_failed", f"The kernel did not start on {python}. {cause}"
    return "no_ipykernel", (
        f"{python} has no ipykernel that works ({last_line}). Install it with `{python} -m pip "
        f"install ipykernel`, or `uv pip install --python {python} ipykernel`."
    )


def _end(record: dict[str, Any]) -> None:
    import shutil

    if _ask(record, "stop") == {}:
        with contextlib.suppress(OSError):
            os.kill(record["pid"], 9)  # The kernel then exits by itself.
    if _is_private(record.get("runtime", "")):
        shutil.rmtree(record["runtime"], ignore_errors=True)


def _start(path: str, request: dict[str, Any]) -> None:
    """Start a kernel. A restart ends the old one last, so that one that fails loses nothing."""
    old, is_restart = _read(path), request["action"] == "restart"
    if not is_restart and _connect(old):
        if _is_copied(old):  # A fork with memory brought the kernel, so its loss must be told here.
            _write(path, {**old, "sandbox": socket.gethostname()})
        return
    chosen = {key: request.get(key) or old.get(key) for key in ("python", "cwd")}
    chosen["cwd"] = chosen["cwd"] and os.path.abspath(chosen["cwd"])
    new = _launch(request, chosen, None if is_restart else _loss(old))
    try:
        _write(path, new)
    except OSError:
        _end(new)
        raise
    _end(old)


def _describe(records: str, names: list[str]) -> None:
    for name in names:
        if answer := _ask(_read(f"{records}/{name}.json"), "describe"):
            _say("kernel", name=name, **answer)


def _serve(request: dict[str, Any]) -> None:
    records, action = _records(), request["action"]
    path = f"{records}/{request['name']}.json"
    if action == "run":
        _run(_read(path), request)
    elif action == "interrupt":
        _ask(_read(path), action)
    elif action == "list":
        files = sorted(os.listdir(records))
        _describe(records, [each[: -len(".json")] for each in files if each.endswith(".json")])
    else:
        import fcntl

        with open(f"{path}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if action == "stop":
                _end(_read(path))
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
            else:
                _start(path, request)
        if action == "restart":
            _describe(records, [request["name"]])
    if action != "run":
        _say("done")


def _main() -> None:
    parts = sorted(name for name in os.environ if name.startswith("PINFOLD_KERNEL_REQUEST_"))
    request = json.loads(binascii.a2b_base64("".join(map(os.environ.pop, parts))))
    try:
        _serve(request)
    except OSError as error:
        _fail("kernel_failed", f"The kernel could not be set up. {error}")


if __name__ == "__main__":
    _main()
