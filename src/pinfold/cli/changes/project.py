"""Getting the user's yes for what a project file asks for, and naming the file in its errors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pinfold.cli.changes.questions import require_yes, tell
from pinfold.cli.display import printable
from pinfold.cli.outcome import UsageError
from pinfold.model.errors import InvalidRequestError
from pinfold.panes.agents import Agent
from pinfold.panes.consent import Consent
from pinfold.panes.project import FILE_NAME, Project
from pinfold.panes.state import State


def obtain_consent(state: State, project: Project, agents: Sequence[Agent], *, trust: bool) -> None:
    consent = Consent(state, project, agents)
    if not consent.is_needed:
        return
    tell(f"{printable(str(project.root / FILE_NAME))} asks to:")
    tell("\n".join(f"  {printable(request)}" for request in consent.requests))
    if not trust:
        require_yes("Allow that, now and later?", otherwise="Nothing was started.", flag="--trust")
        consent.remember()


@contextmanager
def blaming(project: Project, key: str) -> Iterator[None]:
    """The parsers are the command line's, and speak of its flags."""
    try:
        yield
    except UsageError as error:
        cause = error.message.removeprefix("--secret").lstrip(": ")
        message = f"{project.root / FILE_NAME}: {key}: {cause}"
        raise InvalidRequestError(message, code="project_file_invalid") from None
