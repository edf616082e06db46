from tests.support.fixtures.agent import agent as agent
from tests.support.fixtures.agent import agent_home as agent_home
from tests.support.fixtures.agent import connected as connected
from tests.support.fixtures.agent import sandboxed as sandboxed
