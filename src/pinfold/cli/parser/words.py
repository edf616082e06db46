"""Sorts the words of a command line into flags and positional arguments."""

from collections import deque
from collections.abc import Iterable, Sequence

from pinfold.cli.output.outcome import UsageError
from pinfold.cli.parser.grammar import Command, Parameter


class Words:
    """Holds the words that follow one command's name, sorted but not yet checked.

    For a group, the first positional word names a subcommand, and the others are that one's.
    """

    def __init__(self, command: Command, words: Sequence[str]) -> None:
        self.command = command
        self.flags: dict[Parameter, list[str]] = {}
        """The values of each flag that was given, or for a switch the spellings that were used."""
        self.positionals: list[str] = []
        self.flags_ended = False
        self.unfinished: Parameter | None = None
        """The last flag, if the line ends before its value."""
        self._left = deque(words)
        program_at = len(command.arguments) if command.ends_in_program else None
        last_own = 1 if command.subcommands else program_at
        while self._left and not self.flags_ended:
            word = self._left.popleft()
            if word == "--":
                self.flags_ended = True
            elif word.startswith("--"):
                self._take_long(word)
            elif word.startswith("-") and word != "-":
                self._take_short(word)
            else:
                self.positionals.append(word)
                self.flags_ended = len(self.positionals) == last_own
        self.positionals += self._left

    def _take_long(self, word: str) -> None:
        """Take `--name`, `--name=VALUE` or `--name VALUE`."""
        spelling, equals, value = word.partition("=")
        if (flag := self._flag(spelling)).kind is not bool:
            self._take_value(flag, value if equals else None)
        elif equals:
            raise bad_usage(self.command, f"The option {spelling} takes no value.")
        else:
            self.flags.setdefault(flag, []).append(spelling)

    def _take_short(self, word: str) -> None:
        """Take a run of letters such as `-it`, whose last may have a value: `-ieA=b`, `-ie A=b`."""
        for after, letter in enumerate(word[1:], 2):
            if (flag := self._flag(f"-{letter}")).kind is not bool:
                self._take_value(flag, word[after:] or None)
                return
            self.flags.setdefault(flag, []).append(f"-{letter}")

    def _take_value(self, flag: Parameter, attached: str | None) -> None:
        if attached is None and not self._left:
            self.unfinished = flag
        else:
            value = self._left.popleft() if attached is None else attached
            self.flags.setdefault(flag, []).append(value)

    def _flag(self, spelling: str) -> Parameter:
        if spelling not in self.command.flags:
            hint = did_you_mean(spelling, self.command.flags) if spelling.startswith("--") else ""
            raise bad_usage(self.command, f"There is no option {spelling}.{hint}")
        return self.command.flags[spelling]


def bad_usage(command: Command, cause: str) -> UsageError:
    return UsageError(f"{cause} See `{' '.join(command.path)} --help`.")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence to append to an error, or nothing if no known word is close."""
    from difflib import get_close_matches

    close = get_close_matches(word, [*known], n=1, cutoff=0.7)
    return f" Did you mean {close[0]}?" if close else ""
