"""Expands variables and removes quotes, and knows the arguments that Docker declares itself."""

from collections.abc import Mapping

from e2b_dockerfile_utils import ShellLex

from pinfold.model.units import KIB, MIB, format_size

MAX_WORD_BYTES = 127 * KIB
"""This is just under what Linux passes to a program as one argument or variable."""
MAX_HEREDOC_BYTES = 2 * MIB

PROXY_ARGS = ("HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY")


class Variables:
    """Holds the variables that an instruction can see."""

    def __init__(self, escape: str, values: Mapping[str, str]) -> None:
        self.values = dict(values)
        self._words = ShellLex(escape, env=self.values, skip_unset_env=False)
        self._heredocs = ShellLex(
            "\\", env=self.values, skip_unset_env=False, skip_process_quotes=True
        )

    def expand(self, word: str) -> str:
        return limited(self._words.process_word(word))

    def expand_and_split(self, word: str) -> list[str]:
        return self._words.process_words(word)

    def expand_heredoc(self, body: str) -> str:
        return limited(self._heredocs.process_word(body), MAX_HEREDOC_BYTES)


def limited(text: str, most: int = MAX_WORD_BYTES) -> str:
    """Return `text`, unless it is too long. A variable that doubles at each line soon is."""
    if len(text) > most or len(text.encode()) > most:
        raise ValueError(f"this comes to more than {format_size(most)}. Put the text in a file")
    return text


def platform_args(architecture: str, target: str | None) -> dict[str, str]:
    """Return the arguments that count as declared before the first `FROM`."""
    values = {
        "PLATFORM": f"linux/{architecture}",
        "OS": "linux",
        "OSVERSION": "",
        "ARCH": architecture,
        "VARIANT": "",
    }
    both = {side + name: value for side in ("BUILD", "TARGET") for name, value in values.items()}
    return {**both, "TARGETSTAGE": target or "default"}


def proxy_variables(args: Mapping[str, str]) -> dict[str, str]:
    """Return what commands get of the proxy arguments, in both cases, without any `ARG`."""
    return {
        spelling: value
        for name, value in sorted(args.items())
        if name.upper() in PROXY_ARGS and value
        for spelling in (name.upper(), name.lower())
    }
