from tests.system.engines.conftest import client as client
from tests.system.engines.conftest import engine as engine
from tests.system.engines.conftest import microvm as microvm
