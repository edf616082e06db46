"""The parts of a project file that need the user's yes, and the memory of that yes."""

from collections.abc import Iterable

from pinfold.panes.agents import Agent
from pinfold.panes.project import Project
from pinfold.panes.state import State, digest


class Consent:
    """Holds for one directory, and for these `requests` or fewer."""

    def __init__(self, state: State, project: Project, agents: Iterable[Agent]) -> None:
        requests = [f"reach {each}" for each in project.allow]
        requests += [f"copy your variable {each} into the sandbox" for each in project.pass_env]
        requests += [f"lend the secret {each}" for each in project.secrets]
        requests += [f"upload {each}, even if it holds a secret" for each in project.include]
        if project.image:
            requests.append(f"use the image {project.image}")
        for agent in agents:
            if agent.is_custom:
                requests += [f"let the agent {agent.name} reach {each}" for each in agent.allow]
                requests += [f"lend {each} to the agent {agent.name}" for each in agent.keys]
        self.requests = sorted(set(requests))
        self._state, self._root = state, str(project.root)

    @property
    def is_needed(self) -> bool:
        return bool(self.requests) and not any(
            given["root"] == self._root and set(self.requests) <= set(given["requests"])
            for given in self._state.read_all("consents")
        )

    def remember(self) -> None:
        document = {"root": self._root, "requests": self.requests}
        self._state.write("consents", digest(self._root, self.requests), document)
