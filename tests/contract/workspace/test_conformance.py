import pytest

from pinfold.workspace import WorkspaceState

pytest.register_assert_rewrite("pinfold.workspace.conformance")

from pinfold.workspace.conformance import WorkspaceConformance  # noqa: E402


class TestLocal(WorkspaceConformance):
    @pytest.fixture
    def new_state(self, local_state):
        return local_state


class TestSandbox(WorkspaceConformance):
    @pytest.fixture
    def new_state(self, environment):
        return WorkspaceState("pinfold", directory="project")
