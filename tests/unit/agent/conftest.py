from tests.system.agent.conftest import agent as agent
from tests.system.agent.conftest import agent_home as agent_home
