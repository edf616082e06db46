import json

from agents.testing import function_call

import pinfold


async def sh(session, line, **options):
    result = await session.exec(line, **options)
    assert result.ok(), result.stderr
    return result.stdout.decode().strip()


def names(sdk_client):
    return {each.name for each in pinfold.Sandbox.list(prefix="openai-agents-", client=sdk_client)}


def saved(client, session):
    """The state, after a trip through JSON."""
    text = json.dumps(client.serialize_session_state(session.state))
    return client.deserialize_session_state(json.loads(text))


def command(line, **arguments):
    return [function_call("exec_command", {"cmd": line, **arguments}, call_id=line)]


def tool_outputs(items):
    return [each["output"] for each in items if each.get("type") == "function_call_output"]
