"""Draws a run's events for a person. Any text in them may be the model's or the sandbox's."""

import io
import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from pinfold.agent import Report
from pinfold.cli.output.display import counted, printable

Event = Mapping[str, Any]

_OUTPUT_LINES, _DIFF_LINES, _COMMAND_LINES, _FILES = 6, 40, 6, 30
_NEVER_CUT = 64
_SUBJECTS = ("command", "code", "url", "pattern", "file_path", "command_id", "task", "skill")
_SHOWN_OTHERWISE = ("todo_write", "ask_user_question")
_COUNTED = {"read": "line", "grep": "line", "glob": "file"}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
_TODOS = {"completed": ("✓", "dim"), "in_progress": ("▸", "bold"), "pending": ("○", "")}
_ENDINGS = {
    "finished": ("Finished.", "bold green"),
    "waiting": ("Waiting for you.", "bold yellow"),
    "cancelled": ("Cancelled.", "bold yellow"),
    "exhausted": ("Out of budget.", "bold yellow"),
    "rewound": ("Rewound.", "bold yellow"),
    "failed": ("Failed.", "bold red"),
    "interrupted": ("Interrupted: no process is driving it.", "bold red"),
    "running": ("Running.", "bold"),
}


class Renderer:
    """Prints each event with the method named after its type, such as `_tool_call`."""

    def __init__(self) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # Its encoding may lack some characters.
        self.console = Console(highlight=False)
        self.echoes_user = True
        self._mid_line = False
        self._place: object = None
        self._last_call: str | None = None
        self._shown_whole: str | None = None
        self._ending: Event | None = None

    def show(self, event: Event) -> None:
        is_main = event.get("agent", "main") == "main"
        if event["type"] == "text":
            if is_main:
                self._stream(event["text"])
        elif draw := getattr(self, f"_{event['type']}", None):
            self.end_line()
            draw(event, "" if is_main else "  │ ")

    def end_line(self) -> None:
        if self._mid_line:
            self._mid_line = False
            print(flush=True)

    def line(self, *parts: str | tuple[str, str], whole: bool = True) -> None:
        pairs = [(part, "") if isinstance(part, str) else part for part in parts]
        text = Text.assemble(*((printable(said.expandtabs(4)), style) for said, style in pairs))
        if not whole:
            text.truncate(max(self.console.width, 80), overflow="ellipsis")
        self.console.print(text, soft_wrap=True)

    def ending(self, report: Report) -> None:
        self.end_line()
        self._ending = None
        self.line()
        self.line(_ENDINGS[report.status])
        self._block(report.reason or "", "")

    def summary(self, report: Report) -> None:
        self.ending(report)
        if report.changes is not None:
            self._changes(report.changes)
        if report.pull_request:
            self.line("Pull request: ", (report.pull_request, "cyan"))
        if (usage := report.usage).get("steps"):
            cached = f" ({usage['cache_read_tokens']:,} cached)" * bool(usage["cache_read_tokens"])
            tokens = f"{usage['input_tokens']:,} tokens in{cached}, {usage['output_tokens']:,} out"
            self.line((f"{counted(usage['steps'], 'step')}, {tokens}", "dim"))

    def _changes(self, changes: Sequence[Event]) -> None:
        self.line(f"{counted(len(changes), 'file')} changed:" if changes else "No file changed.")
        for change in changes[:_FILES]:
            counts = [(f"+{change['added']} ", "green"), (f"-{change['removed']}", "red")]
            self.line(f"  {change['path']}  ", *(["binary"] if change["added"] is None else counts))
        if len(changes) > _FILES:
            self.line((f"  and {len(changes) - _FILES:,} more", "dim"))

    def _stream(self, text: str) -> None:
        if not self._mid_line:
            if not (text := text.lstrip("\n")):
                return
            print()
        print("\n".join(map(printable, _lines(text))), end="", flush=True)
        self._mid_line = True

    def _block(self, text: str, indent: str, style: str = "", *, limit: int | None = None) -> None:
        lines = _lines(text.strip("\n")) if text else []
        if limit and len(lines) > limit + 1:
            lines[limit // 3 : limit // 3 - limit] = [f"… {len(lines) - limit} more lines"]
        for line in lines:
            self.line((indent, "dim"), (line, style), whole=not limit)

    def _status(self, event: Event, _: str) -> None:
        """Delay printing an early end until the next status. The summary prints the last one."""
        if ending := self._ending:
            self.line(_ENDINGS[ending["status"]], f" {ending['reason'] or ''}")
        is_plain = event["status"] in ("running", "waiting", "finished", "rewound")
        self._ending = None if is_plain else event

    def _user(self, event: Event, indent: str) -> None:
        if self.echoes_user and not indent:
            self.line()
            self._block(event["text"], "> ", "bold")

    def _workspace(self, event: Event, _: str) -> None:
        place = event["directory"], event["branch"], event["previews"]
        if place != self._place:
            self._place = place
            branch = f" on {event['branch']}" if event["branch"] else ""
            self.line((f"In {event['name']}:{event['directory']}{branch}", "dim"))
            if not event["isolated"]:
                self.line(("This workspace has no isolation: commands run as you.", "yellow"))
            for port, url in event["previews"].items():
                self.line((f"Port {port}: ", "dim"), (url, "cyan"))

    def _response(self, event: Event, _: str) -> None:
        """Print nothing for a model's response, since its text has already been streamed."""

    def _tool_call(self, event: Event, indent: str) -> None:
        self._last_call = event["call"]
        if event["tool"] in _SHOWN_OTHERWISE:
            return
        arguments = event["arguments"]
        subject = subject_of(arguments)
        first, _, rest = subject.partition("\n")
        tool = str(arguments.get("subagent_type") or "task") if event["tool"] == "task" else None
        name = (tool or event["tool"], "bold")
        self.line((indent, "dim"), ("● ", "cyan"), name, f" {first}", whole=False)
        self._block(rest, f"{indent}       ", limit=_COMMAND_LINES)
        diff = _lines(event["diff"] or "")[2:]
        if 0 < len(diff) <= _DIFF_LINES and max(map(len, [first, *diff])) <= _NEVER_CUT:
            self._shown_whole = event["call"]
        for line in diff[:_DIFF_LINES]:
            self.line(
                (f"{indent}  ", "dim"), (line, _DIFF_STYLES.get(line[:1], "dim")), whole=False
            )
        if len(diff) > _DIFF_LINES:
            self.line((f"{indent}  … {len(diff) - _DIFF_LINES} more lines", "dim"))

    def _tool_result(self, event: Event, indent: str) -> None:
        tool, text = event["tool"], event["text"]
        if not event["ok"]:
            self._block(text, f"{indent}  ✗ ", "red", limit=_OUTPUT_LINES)
        elif tool == "read" and event.get("attachments"):
            self._block(_lines(text)[0], f"{indent}  ", "dim")
        elif tool in _COUNTED:
            if event["call"] == self._last_call:  # Below another call, a count would mislead.
                count = counted(text.count("\n") + 1, _COUNTED[tool])
                self._block(text if text == "No matches." else count, f"{indent}  ", "dim")
        elif tool not in (*_SHOWN_OTHERWISE, "edit", "write", "skill"):
            output = re.sub(r"\AExit code 0\.(\nstdout:\n|\n|\Z)", "", text)
            self._block(
                output.replace("\nstdout:\n", "\n", 1), f"{indent}  ", "dim", limit=_OUTPUT_LINES
            )

    def _approval(self, event: Event, indent: str) -> None:
        """Show the call in full, with nothing cut, since it is what the person agrees to."""
        self.line((indent, "dim"), (f"  Needs approval. {event['reason']}", "yellow"))
        arguments = event["arguments"]
        if event["tool"] == "bash":
            place = "" if arguments["cwd"] == "." else f"  (in {arguments['cwd']})"
            self._block(arguments["command"] + place, f"{indent}  $ ", "bold")
        elif event["tool"] == "run_code":
            place = "  (in a new kernel)" if arguments["restart"] else ""
            self._block(arguments["code"] + place, f"{indent}  >>> ", "bold")
        elif event["call"] != self._shown_whole:
            self._block(json.dumps(arguments, ensure_ascii=False), f"{indent}  ", "bold")

    def _question(self, event: Event, _: str) -> None:
        for asked in event["questions"]:
            several = " (any number)" if asked["multi_select"] else ""
            self.line((f"? {asked['header']}: ", "bold yellow"), asked["question"] + several)
            for number, option in enumerate(asked["options"], 1):
                self.line(f"  {number}. {option['label']}  ", (option["description"], "dim"))

    def _answer(self, event: Event, _: str) -> None:
        said = "; ".join(event["answers"] or ()) or (
            "Approved" if event["approved"] else "Declined"
        )
        self.line((f"  → {said}", "yellow"))

    def _todos(self, event: Event, _: str) -> None:
        self.line(("● ", "cyan"), ("to do", "bold"))
        for todo in event["todos"]:
            mark, style = _TODOS[todo["status"]]
            self.line((f"  {mark} {todo['content']}", style))

    def _notice(self, event: Event, _: str) -> None:
        self.line((f"! {event['text']}", "yellow"))

    def _rewind(self, event: Event, _: str) -> None:
        self.line()
        for line in rewind_lines(event):
            self.line((f"! {line}", "yellow"))

    def _retry(self, event: Event, _: str) -> None:
        self.line((f"! Trying again in {event['seconds']} s: {event['reason']}", "yellow"))

    def _compaction(self, event: Event, indent: str) -> None:
        self.line((f"{indent}Earlier steps were {event['kind']} to make room.", "dim"))

    def _git(self, event: Event, _: str) -> None:
        detail = event.get("url") or event.get("branch")
        detail = detail or f"{event['commit'][:8]} {_lines(event['message'])[0]}"
        self.line(("● ", "green"), (event["action"].replace("_", " "), "bold"), f" {detail}")


def subject_of(arguments: Mapping[str, Any]) -> str:
    """Return the argument that best tells what a call is about."""
    return next((str(arguments[name]) for name in _SUBJECTS if name in arguments), "")


def rewind_lines(rewind: Event) -> list[str]:
    source = f" of run {rewind['run']}" if rewind.get("run") else ""
    what = "processes and files" if rewind["processes"] else "files"
    gone = "" if rewind["processes"] else " Its processes are gone."
    where = f"The {what} and the conversation are as they were at step {rewind['step']}{source}."
    return [where + gone, *rewind["warnings"]]


def _lines(text: str) -> list[str]:
    return text.replace("\r\n", "\n").expandtabs(4).split("\n")
