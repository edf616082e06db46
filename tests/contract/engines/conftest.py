from tests.support.fixtures.engines import client as client
from tests.support.fixtures.engines import engine as engine
from tests.support.fixtures.engines import microvm as microvm
