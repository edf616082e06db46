import io
import json
import tarfile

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


def member(name, kind=tarfile.REGTYPE, **fields):
    entry = tarfile.TarInfo(name)
    entry.type = kind
    for field, value in fields.items():
        setattr(entry, field, value)
    return entry


def tar_of(*members):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for each in members:
            archive.addfile(each, io.BytesIO(b"x" * each.size))
    data.seek(0)
    return data
