"""Follows a run as it goes, and answers it from the terminal."""

import json
import re
import select
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from pinfold.agent import Report, Run
from pinfold.cli.commands.agent.directory import find_sandbox, is_upload
from pinfold.cli.commands.agent.rendering import Renderer
from pinfold.cli.connect import connect
from pinfold.cli.output.display import notify, print_stderr, printable
from pinfold.cli.output.hints import allow_flag, refused_hosts
from pinfold.model.errors import NotFoundError, PinfoldError

_EXIT_CODES = {
    "finished": 0,
    "running": 0,
    "waiting": 3,
    "exhausted": 4,
    "cancelled": 5,
    "rewound": 5,
}
_DETACHED = 130
_LOOK_SECONDS = 0.3
_HOSTS_NAMED = 8


def start(run: Run) -> None:
    """Start a worker for the run, and first the local server if its sandbox needs that."""
    if run.workspace.type == "pinfold":
        connect()
    run.start()


def exit_code(report: Report) -> int:
    return _EXIT_CODES.get(report.status, 1)


class Follower:
    """Prints a run's events as they come, and puts its questions to the person watching."""

    def __init__(self, run: Run, *, as_json: bool, replay: bool = True) -> None:
        self._run, self._as_json = run, as_json
        self._seen = 0 if replay else sum(1 for _ in run.events())
        self._is_attended = not as_json and sys.stdin.isatty() and sys.stdout.isatty()
        self._shown: set[str] = set()
        self._status: str | None = None
        self.renderer = Renderer()

    def launch(self, *, detach: bool) -> int:
        """Start the run, follow it unless `detach`, and return the exit code."""
        run = self._run
        start(run)
        if detach:
            print(json.dumps(next(run.events())) if self._as_json else run.id)
            return 0
        if not self._as_json:
            self.renderer.line((f"Run {run.id}, with {run.settings.model}", "dim"))
        code = self.finish()
        if not self._as_json:
            _mention_refusals(run)
        return code

    def catch_up(self, *, follow: bool = False) -> Report:
        """Print the events not yet shown, and return the run's state."""
        for event in islice(self._run.events(follow=follow), self._seen, None):
            self._seen += 1
            self._show(event)
        report = self._run.report()
        for prompt in report.pending:
            if prompt["call"] not in self._shown and not self._as_json:
                self._show(prompt)
        return report

    def follow(self) -> Report:
        """Follow until the turn ends, or waits for an answer that cannot be given here."""
        while True:
            report = self.catch_up(follow=True)
            if report.status == "waiting" and self._is_attended:
                self._ask(report.pending[0])
            elif report.status != "running":
                return report

    def finish(self) -> int:
        """Follow the run until its turn ends, print a summary, and return the exit code."""
        try:
            report = self.follow()
        except KeyboardInterrupt:
            if not (self._is_attended and self._wants_cancel()):
                self.renderer.end_line()
                print_stderr(f"Detached. To rejoin: pinfold agent attach {self._run.id}")
                return _DETACHED
            report = self.cancel()
        self.sum_up(report)
        return exit_code(report)

    def cancel(self) -> Report:
        self._run.cancel()
        start(self._run)
        return self.catch_up(follow=True)

    def sum_up(self, report: Report) -> None:
        if self._as_json:
            if report.status != self._status:  # No process was left to record this status.
                self._show({"type": "status", "time": round(time.time(), 3), **vars(report)})
            return
        self.renderer.summary(report)
        for meaning, command in _next_steps(self._run, report):
            self.renderer.line((f"{meaning + ':':<18}", "dim"), f"pinfold {command}")

    def _show(self, event: Mapping[str, Any]) -> None:
        if self._as_json:
            self._status = event.get("status", self._status)
            print(json.dumps(event), flush=True)
            return
        if event["type"] in ("approval", "question"):
            self._shown.add(event["call"])
        self.renderer.show(event)

    def _wants_cancel(self) -> bool:
        try:
            return not input("\nCancel the run, or detach from it? [C/d] ").lower().startswith("d")
        except (KeyboardInterrupt, EOFError):
            print()
            return True

    def _ask(self, prompt: Mapping[str, Any]) -> None:
        run, call = self._run, prompt["call"]

        def read(label: str) -> str:
            return _read_line(label, lambda: prompt in run.report().pending)

        with suppress(NotFoundError):  # It was answered from somewhere else.
            if prompt["type"] == "approval":
                which = f" call {call}" if len(run.report().pending) > 1 else ""
                said = read(f"  Allow{which}? [y/N, or say what to do instead] ")
                if said.lower() in ("y", "yes"):
                    run.approve(call)
                else:
                    run.decline(call, reason=None if said.lower() in ("", "n", "no") else said)
            else:
                hint = "[a number, your own words, or nothing to skip]"
                answers = [
                    resolve_answer(asked, read(f"  {printable(asked['header'])} {hint} "))
                    for asked in prompt["questions"]
                ]
                if any(answers):
                    run.answer(*(answer or "(no answer)" for answer in answers), call=call)
                else:
                    run.decline(call)
            start(run)


def resolve_answer(question: Mapping[str, Any], said: str) -> str:
    """Return the labels of the options if `said` is their numbers, and otherwise `said`."""
    labels = {str(n): option["label"] for n, option in enumerate(question["options"], 1)}
    picks = re.split(r"[,\s]+", said.strip())
    return ", ".join(labels[pick] for pick in picks) if {*picks} <= labels.keys() else said


def _read_line(label: str, is_wanted: Callable[[], bool]) -> str:
    if sys.platform != "win32":
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)  # Discard input typed before the prompt.
    print(label, end="", flush=True)
    while sys.platform != "win32" and not select.select([sys.stdin], [], [], _LOOK_SECONDS)[0]:
        if not is_wanted():
            print()
            raise NotFoundError("It has been answered.")
    if not (line := sys.stdin.readline()):
        raise KeyboardInterrupt
    return line.strip()


def _mention_refusals(run: Run) -> None:
    """Name the hosts that were refused, since the model may have worked round that silently."""
    with suppress(PinfoldError):
        sandbox = find_sandbox(run) if run.workspace.type == "pinfold" else None
        if sandbox and (hosts := refused_hosts(sandbox.network.suggest())[:_HOSTS_NAMED]):
            command = f"pinfold net allow {sandbox.name} {allow_flag(hosts).split(' ', 1)[1]}"
            notify(f"The network policy refused {', '.join(hosts)}. To permit that: {command}")


def _next_steps(run: Run, report: Report) -> list[tuple[str, str]]:
    steps = []
    for prompt in report.pending:
        which = run.id + (f" --call {prompt['call']}" if len(report.pending) > 1 else "")
        if prompt["type"] == "approval":
            steps.append(("Allow it", f"agent approve {which}"))
        else:
            steps.append(("Answer", f"agent answer {which}" + " ANSWER" * len(prompt["questions"])))
        steps.append(("Or refuse", f"agent decline {which}"))
    if report.changes != [] and (report.changes or report.usage.get("steps")) and is_upload(run):
        steps += [
            ("See the changes", f"agent diff {run.id}"),
            ("Take them", f"agent apply {run.id}"),
        ]
    if report.status == "running":
        steps.append(("Follow it", f"agent attach {run.id}"))
    elif report.status != "waiting":
        steps.append(
            ("Go on", f"agent resume {run.id}" + ' "MESSAGE"' * (report.status == "finished"))
        )
    return steps
