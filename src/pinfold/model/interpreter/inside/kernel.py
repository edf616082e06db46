"""This program is ipykernel, set up for a program to drive instead of a person.

Its arguments are directories of packages. They come last on the path, so whatever the user has
installed wins over them.
"""

from __future__ import annotations

import asyncio
import contextlib
import datetime
import importlib
import math
import os
import shutil
import signal
import site
import subprocess
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_RUNTIME = Path(__file__).parent
_TABLE = "application/vnd.pinfold.table+json"
_MAX_ROWS, _MAX_COLUMNS = 1000, 100
_OWN_VARIABLES = {"PATH", "VIRTUAL_ENV", "PIP_PYTHON"}
_SECOND_TRY = "PINFOLD_KERNEL_SECOND_TRY"
_INLINE = "module://matplotlib_inline.backend_inline"


def _plain(value: Any) -> object:
    """Convert a cell of a table to JSON's types. pandas' own `to_json` would round numbers."""
    pandas = sys.modules["pandas"]
    if pandas.api.types.is_scalar(value) and pandas.isna(value):
        return None
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, (sys.modules["numpy"].number, sys.modules["numpy"].bool_)):
        value = value.item()
    is_exact = math.isfinite(value) if isinstance(value, float) else isinstance(value, (int, str))
    return value if is_exact else str(value)


def _table(value: Any) -> dict[str, object]:
    frame = value.to_frame() if value.ndim == 1 else value
    shown = frame.iloc[:_MAX_ROWS, :_MAX_COLUMNS]
    return {
        "columns": [str(name) for name in shown.columns],
        "index": [_plain(label) for label in shown.index],
        "rows": [[*map(_plain, row[1:])] for row in shown.itertuples(name=None)],
        "shape": frame.shape,
    }


class _InlinePlots:
    """Names the inline backend only while matplotlib loads. A child process may not have it."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "matplotlib":
            os.environ.setdefault("MPLBACKEND", _INLINE)
        elif name == "matplotlib.pyplot":
            self.forget()

    def forget(self) -> None:
        if os.environ.get("MPLBACKEND") == _INLINE:
            del os.environ["MPLBACKEND"]


class _Hooks:
    """These prepare the process for each cell, and tidy up after it."""

    def __init__(self, app: Any, packages: list[str], inherited: dict[str, str]) -> None:
        self._app, self._packages, self._inherited = app, packages, inherited
        self._known = _path_files()
        self._replaced: dict[str, str | None] = {}
        self._plots: Any = _InlinePlots()
        sys.meta_path.insert(0, self._plots)

    def before(self, *_: object) -> None:
        self._plots.forget()
        self._app.shell._last_traceback = None
        self.see_new_packages()
        self._restore_variables()
        request = self._app.kernel.get_parent()["metadata"]
        self._inherit(request.get("inherited", self._inherited))
        for name, value in request.get("env", {}).items():
            self._replaced[name], os.environ[name] = os.environ.get(name), value

    def after(self, result: Any) -> None:
        self._restore_variables()
        if result and not result.success and self._app.shell._last_traceback is None:
            # IPython only prints some exceptions, such as groups, so the cell would count as ok.
            error = result.error_before_exec or result.error_in_exec
            lines = traceback.format_exception_only(type(error), error)
            self._app.shell._showtraceback(type(error), error, lines)
        _flush()
        # IPython would keep every picture for as long as the kernel lives.
        getattr(self._app.shell.history_manager, "outputs", {}).clear()

    def _restore_variables(self) -> None:
        while self._replaced:
            _set_variable(*self._replaced.popitem())

    def _inherit(self, variables: dict[str, str]) -> None:
        """Follow the changes to the sandbox's variables, as a new command does."""
        for name in {*variables, *self._inherited} - _OWN_VARIABLES:
            if variables.get(name) != self._inherited.get(name):
                _set_variable(name, variables.get(name))
        self._inherited = variables

    def see_new_packages(self) -> None:
        """Do what a new Python would, for packages that were installed since, editable ones too."""
        importlib.invalidate_caches()
        if new := _path_files() - self._known:
            self._known |= new
            for file in sorted(new):
                site.addpackage(str(file.parent), file.name, {*sys.path})
            sys.path.sort(key=self._packages.__contains__)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _path_files() -> set[Path]:
    directories = {*site.getsitepackages(), site.getusersitepackages()} & {*sys.path}
    return {file for directory in directories for file in Path(directory).glob("*.pth")}


def _prepare_environment(packages: list[str]) -> None:
    """Have `pip` and `python` mean this Python, and look where pip will install."""
    del sys.path[0]
    if sys.prefix != sys.base_prefix:
        os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
        # A venv that uv made has no pip, and the system's would install elsewhere.
        os.environ.update(VIRTUAL_ENV=sys.prefix, PIP_PYTHON=sys.executable)
    if site.ENABLE_USER_SITE and (own := site.getusersitepackages()) not in sys.path:
        shared = [n for n, entry in enumerate(sys.path) if entry in site.getsitepackages()]
        sys.path.insert(min(shared, default=len(sys.path)), own)
    sys.path += packages


def _make_app() -> Any:
    os.environ.setdefault("IPYTHONDIR", str(_RUNTIME))  # Else it leaves files in the home.
    kernelapp: Any = importlib.import_module("ipykernel.kernelapp")
    zmq, thread = importlib.import_module("zmq"), kernelapp.IOPubThread
    # Its pipe for forked children is a TCP port, which other users could connect to.
    kernelapp.IOPubThread = lambda socket, **options: thread(socket, **{**options, "pipe": False})

    class App(kernelapp.IPKernelApp):  # type: ignore[misc]
        """This is the usual application, but that it drops no broadcast of a burst."""

        def init_iopub(self, context: Any) -> None:
            context.setsockopt(zmq.SNDHWM, 0)
            super().init_iopub(context)

    config = importlib.import_module("traitlets.config").Config()
    config.HistoryManager.enabled = False
    config.InteractiveShell.display_page = True
    config.InteractiveShell.colors = "nocolor"
    app = App.instance(config=config, outstream_class=None, log_level="CRITICAL")
    app.initialize(["-f", str(_RUNTIME / "connection.json")])
    return app


def _load(packages: list[str], inherited: dict[str, str]) -> Any:
    """Make the application. If the user's versions cannot run it, start again without them."""
    if os.environ.pop(_SECOND_TRY, None):
        sys.path.sort(key=lambda entry: entry not in packages)
        app = _make_app()
        sys.path.sort(key=packages.__contains__)
        return app
    try:
        return _make_app()
    except Exception:
        if not packages:
            raise
        again = [sys.executable, "-u", __file__, *packages]
        os.execve(sys.executable, again, {**inherited, _SECOND_TRY: "1"})


@contextlib.contextmanager
def _cancelled_by_interrupt(cell: asyncio.Future[Any]) -> Iterator[None]:
    """Let SIGINT end a cell that has `await`. ipykernel's own handler does not wake the loop."""

    def cancel(*_: object) -> None:
        loop = cell.get_loop()
        loop.call_soon_threadsafe(cell.cancel)
        if asyncio.current_task(loop):  # It is computing, and may never reach an `await`.
            raise asyncio.CancelledError

    earlier = signal.signal(signal.SIGINT, cancel)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)


def _adjust(shell: Any, hooks: _Hooks) -> None:
    program = shutil.which("bash") or "/bin/sh"

    def system(line: str) -> None:
        """Run a `!` line with no terminal. IPython would go on to the next after an interrupt."""
        expanded = shell.var_expand(line, depth=1)
        _flush()
        shell.user_ns["_exit_code"] = subprocess.call([program, "-c", expanded])
        hooks.see_new_packages()

    shell.system = system
    # IPython's own would let the rest of the cell run, and then end the kernel.
    shell.push({"exit": sys.exit, "quit": sys.exit}, interactive=False)
    shell.kernel._cancel_on_sigint = _cancelled_by_interrupt
    # IPython would keep a copy of all that a cell prints.
    shell._tee = lambda channel: contextlib.nullcontext()
    formatters = importlib.import_module("IPython.core.formatters")
    tables = formatters.JSONFormatter(parent=shell.display_formatter, print_method="_repr_table_")
    tables.format_type = _TABLE
    for module, name in (("frame", "DataFrame"), ("series", "Series")):
        for place in ("pandas", f"pandas.core.{module}"):
            tables.for_type_by_name(place, name, _table)
    shell.display_formatter.formatters[_TABLE] = tables


def _main(packages: list[str]) -> None:
    inherited = dict(os.environ)
    _prepare_environment(packages)
    app = _load(packages, inherited)
    hooks = _Hooks(app, packages, inherited)
    _adjust(app.shell, hooks)
    app.shell.events.register("pre_run_cell", hooks.before)
    app.shell.events.register("post_run_cell", hooks.after)
    for stream in (sys.stdout, sys.stderr):
        # Unbuffered, `print` writes in pieces, so the lines of parallel workers would be mixed.
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    sys.argv = [""]  # Code that reads its arguments then finds none.
    app.start()


if __name__ == "__main__":
    _main(sys.argv[1:])
