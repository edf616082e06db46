"""What a benchmark returns: times beside a peer's, and sizes."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Row:
    work: str
    contender: str
    median_ms: float
    p95_ms: float
    ratio: float
    """Of its median to the peer's."""
    peer: str
    rounds: int
    target: float | None = field(default=None, kw_only=True)
    """The most that the ratio should be."""

    @property
    def figure(self) -> float:
        return self.ratio

    def spell(self, figure: float) -> str:
        return significant(figure)


@dataclass(frozen=True)
class RateRow(Row):
    per_second: float
    unit: str


@dataclass(frozen=True)
class SizeRow:
    work: str
    contender: str
    """What was counted, or how."""
    megabytes: float
    target: float | None = field(default=None, kw_only=True)
    """The most that it should be, in megabytes."""

    @property
    def figure(self) -> float:
        return self.megabytes

    def spell(self, figure: float) -> str:
        return f"{significant(figure)} MB"


AnyRow = Row | SizeRow


def missed(row: AnyRow) -> bool:
    return row.target is not None and row.figure > row.target


def significant(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"
