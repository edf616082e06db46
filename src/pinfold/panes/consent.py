"""The parts of a project file that need the user's yes, and the memory of that yes."""

from collections.abc import Iterable

from pinfold.panes.agents import Agent
from pinfold.panes.project import Project
from pinfold.panes.state import State, digest


class Consent:
    """Holds for one directory, and for exactly these `requests`."""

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
        self._key = digest(self._root, self.requests)

    @property
    def is_needed(self) -> bool:
        return bool(self.requests) and self._state.read("consents", self._key) is None

    def remember(self) -> None:
        self._state.write("consents", self._key, {"root": self._root, "requests": self.requests})
