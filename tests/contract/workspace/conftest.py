from tests.system.workspace.conftest import environment as environment
from tests.system.workspace.conftest import local_state as local_state
from tests.system.workspace.conftest import opened as opened
