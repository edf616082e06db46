"""Rebuilds a run's state by replaying its journal, which records every change to that state."""

import re
from collections import Counter, defaultdict
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from pinfold.agent.attachments import AttachmentStore
from pinfold.agent.journal import Event, Journal
from pinfold.agent.timeline import Point
from pinfold.workspace.checkpoints import Checkpoint

MAIN = "main"
TOKEN_COUNTS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
_GIT_PUSH = re.compile(r"\bgit\b[^\n;&|]{0,200}\bpush\b")


@dataclass
class Call:
    """A call is one use of a tool. Its `id` is STEP.INDEX: 7.0, or 7.0/2.1 in 7.0's subagent."""

    id: str
    agent: str
    tool: str
    arguments: dict[str, Any]
    announced: bool = False
    prompt: Event | None = None
    """The approval or the question that was put to the user."""
    answer: Event | None = None
    started_in: int | None = None
    """How many times the workspace had been replaced when this call began."""
    result: str | None = None
    ok: bool = True
    attachments: list[Event] = field(default_factory=list)
    """The pictures and PDFs that came with the result, for as long as the model is shown them."""
    is_detached: bool = False
    """Whether the result had attachments, which are no longer shown."""
    refusal: str | None = None
    """What the provider said, if they were taken away because it refused them."""


@dataclass
class Step:
    """A step is a model's reply with its calls' results. Compaction never separates them."""

    number: int
    text: str
    message: Event
    size: int
    calls: list[Call]
    parsed: Any = None

    @property
    def attachments(self) -> list[Event]:
        return [each for call in self.calls for each in call.attachments]


@dataclass
class Thread:
    """A thread is one agent's conversation: the model's steps, and the user's texts between."""

    items: list[Step | str] = field(default_factory=list)
    steps: int = 0
    task: str = ""
    is_expanded: bool = False
    """Whether the instructions of the skill that `task` names have been added to the thread."""
    summary: str = ""
    elided_through: int = 0
    tokens_per_byte: float = 1 / 3
    window: int | None = None
    """A smaller window, in tokens, set once the provider has refused a request as too long."""
    skills: list[Event] = field(default_factory=list)
    """The skills loaded in this turn that restrict the tools, by `allowed-tools`."""
    last_step: Step | None = None

    @property
    def unanswered(self) -> list[Call]:
        calls = self.last_step.calls if self.last_step else []
        return [call for call in calls if call.result is None]

    @property
    def steps_with_attachments(self) -> list[Step]:
        return [item for item in self.items if isinstance(item, Step) and item.attachments]

    def detach(self, through: int, refusal: str | None = None) -> None:
        """Take the attachments away from every step up to the one numbered `through`."""
        for step in self.steps_with_attachments:
            for call in step.calls:
                if call.attachments and step.number <= through:
                    call.attachments, call.is_detached, call.refusal = [], True, refusal

    @property
    def is_done(self) -> bool:
        return not self.items or (isinstance(self.items[-1], Step) and not self.items[-1].calls)


@dataclass
class Moment:
    """A moment is all of a conversation that a rewind takes back."""

    threads: dict[str, Thread]
    open_calls: dict[str, Call]
    todos: list[Event]
    delivered: dict[str, Event]
    unanswered_messages: list[str]
    held_notices: list[str]
    pushes: int

    def copy(self) -> "Moment":
        """Copy what may yet change. Finished steps only ever lose attachments, so are shared."""
        if self.open_calls:
            return deepcopy(self)
        threads = {
            name: replace(each, items=[*each.items], skills=[*each.skills])
            for name, each in self.threads.items()
        }
        messages, notices = [*self.unanswered_messages], [*self.held_notices]
        return Moment(threads, {}, self.todos, {**self.delivered}, messages, notices, self.pushes)


class History:
    """The history holds a run's threads, open calls and usage. `record` alone changes it."""

    def __init__(self, journal: Journal, attachments: AttachmentStore) -> None:
        self.attachments = attachments
        self.threads: defaultdict[str, Thread] = defaultdict(Thread)
        self.open_calls: dict[str, Call] = {}
        self.status = "new"
        self.cancelling = False
        self.todos: list[Event] = []
        self.usage = Counter(dict.fromkeys(("steps", *TOKEN_COUNTS), 0))
        self.turn_usage: Counter[str] = Counter()
        self.workspace: Event | None = None
        self.baseline: Event | None = None
        self.replacements = 0
        self.disruptions = 0
        """The number of failures, cancels and restarts. After one, git commands get new keys."""
        self.delivered: dict[str, Event] = {}
        self.pull_request: str | None = None
        self.inbox_taken: set[str] = set()
        self.points: dict[int, Point] = {}
        self.head = 0
        """The number of the latest point in the conversation as it now stands."""
        self.moments: dict[int, Moment] = {}
        """The conversation at each point that has a checkpoint."""
        self.rewinding: Event | None = None
        """The rewind that has taken the conversation back, and has yet to take the files."""
        self.rewinds = 0
        self.pushes = 0
        self.last_push_position = 0
        """Where in the journal the run last pushed, or the model seemed to."""
        self._position = 0
        self._is_head_open = True
        self._unanswered_messages: list[str] = []
        self._held_notices: list[str] = []
        """These wait for the next message, since they alone would make a finished turn go on."""
        self._journal = journal
        for event in journal.read():
            self._apply(event)

    def record(self, kind: str, /, *, durable: bool = True, **fields: Any) -> None:
        self._apply(self._journal.append(kind, fields, durable=durable))

    def delete_unused_attachments(self) -> None:
        steps = [step for thread in self.threads.values() for step in thread.steps_with_attachments]
        self.attachments.keep_only({each["sha256"] for step in steps for each in step.attachments})

    @property
    def main(self) -> Thread:
        return self.threads[MAIN]

    @property
    def pending(self) -> list[Event]:
        """The approvals and questions that wait for the user."""
        return [call.prompt for call in self.open_calls.values() if call.prompt and not call.answer]

    @property
    def is_at_head(self) -> bool:
        """Whether the head's step has ended, and nothing has begun or been left idle since."""
        return self._is_head_open and not self.open_calls and not self.rewinding

    def _apply(self, event: Event) -> None:
        self._position += 1
        if "_mail" in event:
            self.inbox_taken.add(event["_mail"])
        match event["type"]:
            case "created":
                self.points[0] = Point(0, "start", event["time"])
            case "status":
                self.status = event["status"]
                self.disruptions += self.status in ("failed", "cancelled")
                if self.status not in ("running", "waiting"):
                    self.turn_usage.clear()
                    self.cancelling = False
                    self._close_head()
            case "_cancel":
                self.cancelling = True
            case "user":
                thread = self.threads[event["agent"]]
                if event["agent"] == MAIN:
                    self._add_message(event["text"])
                thread.items.append(event["text"])
                thread.task, thread.skills, thread.is_expanded = event["text"], [], False
            case "_expansion":
                self.main.items.append(event["text"])
                self.main.is_expanded = True
            case "notice" if event["kind"] in ("restarted", "restored"):
                self.replacements += event["kind"] == "restored"
                self.disruptions += 1
                for thread in self.threads.values():
                    thread.items.append(f"[Notice] {event['text']}")
            case "_state":
                self.workspace = event["state"]
            case "_baseline":
                self.baseline = event
            case "response":
                self._add_step(event)
            case "tool_call":
                self.open_calls[event["call"]].announced = True
            case "approval" | "question":
                self.open_calls[event["call"]].prompt = event
            case "answer":
                self.open_calls[event["call"]].answer = event
            case "_start":
                call = self.open_calls[event["call"]]
                call.started_in = self.replacements
                if _GIT_PUSH.search(str(call.arguments.get("command", ""))):
                    self.last_push_position = self._position
            case "tool_result":
                call = self.open_calls.pop(event["call"])
                call.result, call.ok = event["text"], event["ok"]
                call.attachments = event.get("attachments", [])
                self.threads.pop(call.id, None)
            case "todos":
                self.todos = event["todos"]
            case "_skill":
                self.main.skills.append(event)
            case "_window":
                self.threads[event["agent"]].window = event["tokens"]
            case "_detach":
                self.threads[event["agent"]].detach(event["through"], event["refusal"])
            case "compaction" if event["kind"] == "elided":
                thread = self.threads[event["agent"]]
                thread.elided_through = event["_through"]
                thread.detach(event["_through"])
            case "compaction":
                thread = self.threads[event["agent"]]
                thread.summary = event["text"]
                del thread.items[: event["_items"]]
                self._spend(event["usage"])
            case "_message":
                self.delivered["message"] = event
                self._spend(event["usage"])
            case "git":
                self.delivered[event["action"]] = event
                self.pull_request = event.get("url", self.pull_request)
                if event["action"] == "push":
                    self.pushes, self.last_push_position = self.pushes + 1, self._position
            case "_mark":
                self._mark(event)
            case "_forget":
                self._forget(event["steps"])
            case "_rewinding":
                self._go_back(event["step"])
                self.rewinding = event
            case "_branch":
                self._go_back(event["step"])
                self._forget([*self.moments])
                self.workspace, self.pull_request, self._is_head_open = event["state"], None, True
                self.usage = Counter(dict.fromkeys(self.usage, 0))
                self.pushes = self.last_push_position = 0
                self.delivered.pop("push", None)
                self.delivered.pop("pull_request", None)
            case "rewind":
                self.rewinding = None
                self._tell_of_rewind(event["_notice"])

    def _add_message(self, text: str) -> None:
        self._close_head()
        self.main.items += self._held_notices
        self._held_notices = []
        is_task = not self.main.task
        (self.points[0].messages if is_task else self._unanswered_messages).append(text)

    def _close_head(self) -> None:
        """Keep later files from being taken for the head's. The start waits for its checkpoint."""
        if not self.open_calls and (self.head or 0 in self.moments):
            self._is_head_open = False

    def _add_point(self, point: Point) -> None:
        point.parent, point.messages = self.head, self._unanswered_messages
        self.points[point.number], self.head, self._unanswered_messages = point, point.number, []

    def _mark(self, event: Event) -> None:
        """Tie the conversation as it stands to a checkpoint: the head's, or else a new point's."""
        if event.get("is_left"):
            self.main.steps += 1
            is_finished = self.status == "finished"
            self._add_point(Point(self.main.steps, "left", event["time"], was_finished=is_finished))
            self._is_head_open = False
        point = self.points[self.head]
        point.checkpoint, point.position = Checkpoint(**event["checkpoint"]), self._position
        self.moments[self.head] = Moment(
            dict(self.threads),
            self.open_calls,
            self.todos,
            self.delivered,
            self._unanswered_messages,
            self._held_notices,
            self.pushes,
        ).copy()

    def _forget(self, numbers: list[int]) -> None:
        for number in numbers:
            self.points[number].checkpoint = None
            del self.moments[number]

    def _go_back(self, number: int) -> None:
        """Take the conversation back. What was spent stays spent, and what counts up goes on."""
        moment, steps = self.moments[number].copy(), self.main.steps
        self.threads, self.open_calls = defaultdict(Thread, moment.threads), moment.open_calls
        self.todos, self.delivered = moment.todos, moment.delivered
        self._unanswered_messages = moment.unanswered_messages
        self._held_notices = moment.held_notices
        self.main.steps, self.head, self._is_head_open = steps, number, False
        self.turn_usage.clear()
        self.cancelling = False
        self.rewinds += 1
        self.replacements += 1
        self.disruptions += 1

    def _tell_of_rewind(self, text: str | None) -> None:
        for name, thread in self.threads.items() if text else ():
            is_held = name == MAIN and thread.is_done
            (self._held_notices if is_held else thread.items).append(f"[Notice] {text}")

    def _add_step(self, event: Event) -> None:
        agent = event["agent"]
        thread = self.threads[agent]
        thread.steps += 1
        if agent == MAIN:
            point = Point(thread.steps, "reply", event["time"], text=event["text"])
            point.calls, self._is_head_open = event["_calls"], True
            self._add_point(point)
        position = f"{thread.steps}" if agent == MAIN else f"{agent}/{thread.steps}"
        calls = [
            Call(f"{position}.{n}", agent, tool, arguments)
            for n, (tool, arguments) in enumerate(event["_calls"])
        ]
        self.open_calls |= {call.id: call for call in calls}
        thread.last_step = Step(
            thread.steps, event["text"], event["_message"], event["_size"], calls
        )
        # The step goes before any notice that arrived during the reply, as the model missed it.
        thread.items.insert(event["_seen"], thread.last_step)
        if event["_follow_up"]:
            thread.items.append(event["_follow_up"])
        if event["usage"]["input_tokens"]:
            thread.tokens_per_byte = event["usage"]["input_tokens"] / event["_request_size"]
        else:  # The server counts nothing, and a budget must still end.
            size = event["_request_size"] + event["_size"]
            self.turn_usage["input_tokens"] += round(size * thread.tokens_per_byte)
        self.delivered.clear()
        self._spend(event["usage"] | {"steps": 1})

    def _spend(self, usage: dict[str, int]) -> None:
        self.usage.update(usage)
        self.turn_usage.update(usage)
