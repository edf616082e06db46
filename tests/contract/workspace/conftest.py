from tests.support.fixtures.workspace import environment as environment
from tests.support.fixtures.workspace import local_state as local_state
from tests.support.fixtures.workspace import opened as opened
