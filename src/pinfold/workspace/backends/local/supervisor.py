"""The supervisor is a detached process that runs one local command and keeps its record.

It starts as a script for each command, so it imports little, and nothing of Pinfold. Its request
is JSON on stdin. The record is a directory, whose creation claims the command's key:

    control             a FIFO that has a reader while the supervisor lives
    digest              a symlink that tells this command line from another
    stdout.N, stderr.N  segments of output: the first and the latest two
    result              JSON, once the command has ended
"""

import contextlib
import json
import os
import select
import signal
import sys
import time

SEGMENT_BYTES = 4 * 2**20
STREAMS = ("stdout", "stderr")
KILL, INTERRUPT = b"k", b"i"

_PR_SET_CHILD_SUBREAPER = 36
_READ_BYTES = 2**16
_MAX_PIPE_BYTES = 2**20


class _Log:
    """A log stores one stream in segments, and keeps only the first and the latest two."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._size = 0

    def append(self, data: bytes) -> None:
        while data:
            number, used = divmod(self._size, SEGMENT_BYTES)
            piece, data = data[: SEGMENT_BYTES - used], data[SEGMENT_BYTES - used :]
            self._size += len(piece)
            # A full disk costs output, but the timeout must still be enforced.
            with contextlib.suppress(OSError), open(f"{self._prefix}.{number}", "ab") as segment:
                if number > 2 and not used:
                    os.unlink(f"{self._prefix}.{number - 2}")
                segment.write(piece)


class _Supervisor:
    """The supervisor collects a command's output, enforces its timeout, and writes its result."""

    def __init__(self, record: str, control: int) -> None:
        self._record = record
        self._control = control
        self._logs: dict[int, _Log] = {}
        self._ended = False
        self._pid = 0
        self._code: int | None = None

    def run(self, argv: list[str], env: dict[str, str], timeout: float | None) -> None:
        signals = _signals_as_pipe()
        self._spawn(argv, env)
        deadline = None if timeout is None else time.monotonic() + timeout
        # Keep supervising daemons after their command exits, so that a stop can still kill them.
        while self._reap():
            if self._code is not None:
                self._finish("exited")
                deadline = None
            left = None if deadline is None else max(deadline - time.monotonic(), 0)
            ready = select.select([*self._logs, self._control, signals], [], [], left)[0]
            if self._control in ready:
                order = os.read(self._control, 1)
                if order == INTERRUPT or not self._ended:
                    self._kill_all("killed" if order == KILL else "interrupted")
            elif signals in ready and signal.SIGTERM in os.read(signals, _READ_BYTES):
                self._kill_all("interrupted")
            elif left == 0:
                self._kill_all("timed_out")
            for pipe in self._logs.keys() & ready:
                self._pump(pipe)
        self._finish("exited")

    def _spawn(self, argv: list[str], env: dict[str, str]) -> None:
        actions = []
        for number, name in enumerate(STREAMS, 1):
            pipe, end = os.pipe()
            os.set_blocking(pipe, False)
            self._logs[pipe] = _Log(os.path.join(self._record, name))
            actions.append((os.POSIX_SPAWN_DUP2, end, number))
        ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
        self._pid = os.posix_spawn(
            argv[0], argv, env, file_actions=actions, setpgroup=0, setsigdef=ignored_by_python
        )
        for _, end, _ in actions:
            os.close(end)

    def _pump(self, pipe: int) -> bool:
        """Copy one read of `pipe` to its log, and tell whether more may be waiting."""
        try:
            data = os.read(pipe, _READ_BYTES)
        except BlockingIOError:
            return False
        if not data:
            del self._logs[pipe]
        elif not self._ended:
            self._logs[pipe].append(data)
        return bool(data)

    def _reap(self) -> bool:
        """Collect the children that have exited, and tell whether any is left."""
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == self._pid:
                    self._code = os.waitstatus_to_exitcode(child[1])
        except ChildProcessError:
            return False
        return True

    def _kill_all(self, status: str) -> None:
        """Kill the command and all its descendants, repeating as orphans are reparented to us."""
        if self._code is None:  # Once it is reaped, its number may be another's.
            with contextlib.suppress(OSError):
                os.killpg(self._pid, signal.SIGKILL)
        give_up = time.monotonic() + 10  # Some cannot be killed, such as what sudo started.
        while self._reap() and time.monotonic() < give_up:
            for child in _children():
                with contextlib.suppress(OSError):
                    os.kill(child, signal.SIGKILL)
            time.sleep(0.005)
        self._finish(status)

    def _finish(self, status: str) -> None:
        if self._ended:
            return
        for pipe in list(self._logs):
            for _ in range(_MAX_PIPE_BYTES // _READ_BYTES):  # A daemon may write for ever.
                if not self._pump(pipe):
                    break
        self._ended = True
        code = self._code or 0
        if status == "exited" and code == -signal.SIGKILL:
            status = "killed"
        path = os.path.join(self._record, "result")
        with open(f"{path}.new", "w") as result:
            json.dump({"status": status, "exit_code": code if code >= 0 else 128 - code}, result)
        os.rename(f"{path}.new", path)


def _children() -> list[int]:
    """List this process's children. Without /proc it finds none, and only the group is killed."""
    found = []
    for name in os.listdir("/proc") if sys.platform == "linux" else ():
        if name.isdigit():
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
                if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    found.append(int(name))
    return found


def _signals_as_pipe() -> int:
    pipe, end = os.pipe()
    os.set_blocking(end, False)
    signal.set_wakeup_fd(end, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    return pipe


def _claim(record: str, digest: str) -> int | None:
    """Create the record and return its open control FIFO, or None if the key is taken.

    The record is built under another name, so that it is never seen without the FIFO's reader.
    """
    draft = f"{record}.{os.urandom(8).hex()}"
    os.mkdir(draft)
    os.symlink(digest, link := os.path.join(draft, "digest"))
    os.mkfifo(fifo := os.path.join(draft, "control"))
    control = os.open(fifo, os.O_RDWR)
    try:
        os.rename(draft, record)
    except OSError:
        os.unlink(fifo)
        os.unlink(link)
        os.rmdir(draft)
        if os.path.isdir(record):
            return None
        raise
    os.fsync(os.open(os.path.dirname(record), os.O_RDONLY))
    return control


def _main() -> None:
    request = json.load(sys.stdin.buffer)
    os.chdir(request["cwd"])
    if (control := _claim(request["record"], request["digest"])) is None or os.fork():
        return
    null = os.open(os.devnull, os.O_RDWR)
    for number in range(3):
        os.dup2(null, number)
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    _Supervisor(request["record"], control).run(request["argv"], request["env"], request["timeout"])


if __name__ == "__main__":
    _main()
