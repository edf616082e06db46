"""No field or route that Pinfold adds to Vercel's API has a name that Vercel's clients use.

Vercel once gave `stopReason` another type than ours, and its client then refused every answer that
had one. So the lists below say which names are Vercel's, and every other one must stay unknown to
its clients. If Vercel takes one, move ours to a name that starts with `pinfold`.
"""

import functools
import json
import os
import re
import subprocess

import pytest

from pinfold.server.api import files
from pinfold.server.api.commands import routes as commands
from pinfold.server.api.sandboxes import options
from pinfold.server.api.storage import drives, snapshots
from pinfold.server.app import create_app
from tests.support.npm import path_with_node
from tests.system.vercel.shell import PINNED_AND_NEWEST

_MACHINE = "vcpus memory timeout region cwd status networkPolicy createdAt updatedAt"
ANSWERS = {
    "Sandbox": f"""{_MACHINE} image expiresAt name persistent currentSessionId currentSnapshotId
        statusUpdatedAt failoverRegions tags mounts snapshotExpiration keepLastSnapshots routes
        totalActiveCpuDurationMs totalDurationMs totalEgressBytes totalIngressBytes""",
    "Session": f"""{_MACHINE} id projectId interactivePort sourceSandboxName sourceSnapshotId
        requestedAt startedAt requestedStopAt stoppedAt snapshottedAt duration activeCpuDurationMs
        networkTransfer stopReason""",
    "Command": "id name args cwd sessionId startedAt exitCode durationMs",
    "Snapshot": """id sourceSessionId region status sizeBytes creationMethod parentId createdAt
        updatedAt lastUsedAt expiresAt""",
    "Drive": """id name projectId region maxSizeBytes parentDriveId rootDriveId currentSessionId
        currentSandboxName createdAt updatedAt""",
    "Mount": "drive mode",
    "Route": "url subdomain port",
}
_CONFIG = """projectId timeout resources persistent env tags ports region failoverRegions
    networkPolicy mounts snapshotExpiration keepLastSnapshots"""
REQUESTS = {
    "createSandbox": (options.CreateBody, f"{_CONFIG} name image source"),
    "forkSandbox": (options.ForkBody, f"{_CONFIG} name image"),
    "updateSandbox": (options.UpdateBody, f"{_CONFIG} currentSnapshotId"),
    "runCommand": (commands.RunBody, "command args cwd env sudo timeout attachStdin wait logs"),
    "killCommand": (commands.KillBody, "signal"),
    "readFile": (files.PathBody, "path cwd"),
    "mkDir": (files.MkdirBody, "path cwd recursive"),
    "createSnapshot": (snapshots.SnapshotBody, "expiration"),
    "getOrCreateDrive": (drives.DriveBody, "projectId region maxSizeBytes"),
    "forkDrive": (drives.DriveForkBody, "name"),
}
"""By the method of the JS clients that sends each."""
PYTHON_FIELDS = """
import json
from vercel.sandbox._internal import api_client
print(json.dumps({
    name: [field.serialization_alias or key for key, field in model.model_fields.items()]
    for name, model in vars(api_client).items() if name.endswith(("Payload", "Request"))
    and hasattr(model, "model_fields")
}))
"""
PYTHON_NAMES = {
    "Sandbox": "_SandboxPayload",
    "Session": "_RuntimeSessionPayload",
    "Command": "_CommandPayload",
    "Snapshot": "_SnapshotPayload",
    "Drive": "_DrivePayload",
    "Mount": "_SandboxMountPayload",
    "Route": "_SandboxRoutePayload",
    "createSandbox": "_CreateSandboxRequest",
    "forkSandbox": "_ForkSandboxRequest",
    "updateSandbox": "_UpdateSandboxRequest",
    "runCommand": "_RunCommandRequest",
    "readFile": "_FilesystemPathRequest",
    "mkDir": "_MkdirRequest",
    "createSnapshot": "_CreateSnapshotRequest",
    "getOrCreateDrive": "_GetOrCreateDriveRequest",
}


@functools.cache
def openapi():
    return create_app(None, str).openapi()


def added(name):
    """Return the fields that Pinfold adds to an answer's object, or to a client method's body."""
    if name in ANSWERS:
        ours, vercels = openapi()["components"]["schemas"][name]["properties"], ANSWERS[name]
    else:
        body, vercels = REQUESTS[name]
        ours = [field.alias for field in body.model_fields.values()]
    return set(ours) - set(vercels.split())


def printed_json(*argv):
    env = os.environ | {"PATH": path_with_node()}
    return json.loads(subprocess.check_output(argv, env=env))


def clashes(theirs):
    assert all(theirs.values()), theirs
    return {name: clash for name in theirs if (clash := added(name) & set(theirs[name]))}


def source_of(js):
    paths = (f"@vercel/{name}/dist/api-client/api-client.js" for name in ("sandbox", "drives"))
    return "".join((js / "node_modules" / path).read_text() for path in paths)


@pytest.mark.parametrize("version", PINNED_AND_NEWEST)
def test_the_js_clients_read_none_of_ours(js_with, version):
    theirs = printed_json("node", js_with(version) / "validators.js")
    assert clashes({name: theirs[name] for name in ANSWERS}) == {}


@pytest.mark.parametrize("version", PINNED_AND_NEWEST)
def test_the_js_clients_send_none_of_ours(js_with, version):
    _, *parts = re.split(r"^\s+async \*?(\w+)\(params", source_of(js_with(version)), flags=re.M)
    methods = dict(zip(parts[::2], parts[1::2], strict=True))
    sent = {name: re.findall(r"(\w+): params\.", methods[name]) for name in REQUESTS}
    assert clashes(sent) == {}


@pytest.mark.parametrize("version", PINNED_AND_NEWEST)
def test_the_python_client_knows_none_of_ours(python_with, version):
    theirs = printed_json(python_with(version), "-c", PYTHON_FIELDS)
    assert clashes({ours: theirs[name] for ours, name in PYTHON_NAMES.items()}) == {}


@pytest.mark.parametrize("version", PINNED_AND_NEWEST)
def test_every_path_of_the_js_clients_is_served(js_with, version):
    def shape(path):
        return re.sub(r"\$?\{.*?\}", "*", path.replace("${querystring}", ""))

    theirs = set(map(shape, re.findall(r"[`\"](/v\d+/.*?)[`\"]", source_of(js_with(version)))))
    assert "/v1/drives/*/fork" in theirs
    assert theirs - set(map(shape, openapi()["paths"])) == set()
