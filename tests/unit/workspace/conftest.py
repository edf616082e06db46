from tests.system.transfer.conftest import _git_settings as _git_settings
from tests.system.transfer.conftest import root as root
from tests.system.transfer.conftest import state as state
from tests.system.transfer.conftest import transfers as transfers
from tests.system.workspace.conftest import local_state as local_state
from tests.system.workspace.conftest import opened as opened
