from tests.support.fixtures.transfer import _git_settings as _git_settings
from tests.support.fixtures.transfer import root as root
from tests.support.fixtures.transfer import state as state
from tests.support.fixtures.transfer import transfers as transfers
from tests.support.fixtures.workspace import local_state as local_state
from tests.support.fixtures.workspace import opened as opened
