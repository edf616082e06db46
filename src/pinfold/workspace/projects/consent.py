"""Lists what a project file asks for, and remembers what the user has agreed to."""

from collections.abc import Iterable

from pinfold.workspace.projects.file import Project
from pinfold.workspace.projects.store import LocalStore, digest


class Consent:
    """Holds the requests of a project file that need the user's consent, with any `more`.

    Consent covers one directory, and these `requests` or any subset of them. They are stored as
    they are worded, so a change of wording asks every user again.
    """

    def __init__(self, project: Project, more: Iterable[str] = ()) -> None:
        requests = [*more, *(f"reach {each}" for each in project.allow)]
        definition = project.definition
        variables = [*project.pass_env, *(definition.local_variables if definition else ())]
        requests += [f"copy your variable {each} into the sandbox" for each in variables]
        requests += [f"lend the secret {each}" for each in project.secrets]
        requests += [f"upload {each}, even if it holds a secret" for each in project.include]
        if project.image:
            requests.append(f"use the image {project.image}")
        if definition:
            requests.append("build its own image, which may start from any of your images")
        self.requests = sorted(set(requests))
        self._state, self._root = LocalStore(), str(project.root)

    @property
    def is_needed(self) -> bool:
        return bool(self.requests) and not any(
            given["root"] == self._root and set(self.requests) <= set(given["requests"])
            for given in self._state.read_all("consents")
        )

    def remember(self) -> None:
        document = {"root": self._root, "requests": self.requests}
        self._state.write("consents", digest(self._root, self.requests), document)
