"""A file of colon-separated records, such as /etc/passwd."""

import os


class Table:
    """The sandbox wrote it. What is not understood is passed over, and kept as it is."""

    def __init__(self, content: bytes | None, *, width: int) -> None:
        self.exists = content is not None
        self._width = width
        lines = os.fsdecode(content or b"").removesuffix("\n").split("\n") if content else []
        self._lines = [line.split(":") for line in lines]
        self._original = self.content()

    def records(self) -> list[list[str]]:
        """Changes to them are changes to the table."""
        return [each for each in self._lines if len(each) == self._width]

    def get(self, name: str) -> list[str] | None:
        return next((each for each in self.records() if each[0] == name), None)

    def put(self, name: str, *fields: object) -> None:
        self.remove(name)
        self._lines.append([name, *map(str, fields), *[""] * (self._width - 1 - len(fields))])

    def remove(self, name: str) -> None:
        self._lines = [each for each in self._lines if each[0] != name]

    @property
    def changed(self) -> bool:
        return self.content() != self._original

    def content(self) -> bytes:
        return os.fsencode("".join(":".join(each) + "\n" for each in self._lines))
