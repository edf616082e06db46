"""schemathesis against every operation, where no address that it makes up leads anywhere."""

import contextlib
import json

import pytest
import requests
import schemathesis
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.api import SANDBOXES, Api
from tests.support.network import Namespace
from tests.support.server import TINY, Server
from tests.system.tokens.world import World

# The schema cannot say that these must exist, and without them a call would get no further.
REAL = {"image": TINY, "command": "true", "cwd": "/tmp", "user": "coder"}

schemathesis.serializer.alias(["application/gzip", "application/x-tar"], "application/octet-stream")


@pytest.fixture(scope="module")
def sealed():
    with contextlib.closing(Namespace()) as namespace:
        server = Server('[engine]\nallowed = ["container"]')
        with namespace.entered():
            server.start().add_tiny_image()
        try:
            yield server, namespace
        finally:
            with namespace.entered():
                server.remove()


def make_real(case, world):
    known = world.parameters(case.operation.path)
    case.path_parameters = {name: known[name] for name in case.path_parameters or ()}
    if isinstance(case.query, dict) and "snapshotId" in case.query:
        case.query["snapshotId"] = known["snapshot_id"]
    if isinstance(case.body, dict):
        case.body |= {name: value for name, value in REAL.items() if name in case.body}
        case.body.pop("projectId", None)
        if case.operation.path.endswith("/sandboxes") and "source" not in case.body:
            case.body |= {"image": TINY, "runtime": None}


def faults_of(operation, world, session, examples):
    faults, statuses = [], set()
    cases = st.one_of(operation.as_strategy(generation_mode=m) for m in schemathesis.GenerationMode)

    @settings(max_examples=examples, phases=[Phase.generate])
    @given(cases, st.integers(0, 4))
    def call(case, dice):
        if dice < 4:
            make_real(case, world)
        if case.operation.path.endswith("/events"):  # Or its answer would have no end.
            case.query = (case.query if isinstance(case.query, dict) else {}) | {"follow": "false"}
        if case.operation.path.endswith("/watch") and isinstance(case.body, dict):
            case.body["timeout"] = 1
        with contextlib.suppress(requests.exceptions.InvalidHeader):
            response = case.call(session=session, timeout=120)
            statuses.add(response.status_code)
            if response.status_code == 500 or b'"internal_error"' in response.content:
                faults.append((operation.label, case.query, ascii(case.body), response.content))

    call()
    return faults, statuses


@pytest.mark.timeout(3600)
@pytest.mark.slow
def test_no_request_makes_the_server_fail(sealed):
    server, namespace = sealed
    with namespace.entered(), requests.Session() as session:
        # Not an operator's, which could have the built-in images built.
        token = server.mint()
        api = Api(server.url, token)
        session.trust_env = False
        session.headers["Authorization"] = f"Bearer {token}"
        schema = schemathesis.openapi.from_dict(api.get("/openapi.json"))
        schema.config.update(base_url=server.url)
        operations = [each.ok() for each in schema.get_all_operations()]
        # What deletes goes last, and what holds the most last of all.
        operations.sort(key=lambda each: (each.method == "delete", -each.path.count("/")))

        world, faults, succeeded = World(api), [], 0
        for operation in operations:
            found, statuses = faults_of(operation, world, session, examples=100)
            faults += found
            succeeded += min(statuses) < 300
            if operation.method != "get" and "/sandboxes" in operation.path:
                world = tidied(api, world)
    assert not faults, json.dumps(faults, indent=1, default=ascii)
    assert "Traceback" not in server.log(), server.log()
    assert succeeded > len(operations) / 2


def tidied(api, world):
    """Without the sandboxes that were made meanwhile, and running again if it was ended."""
    alive = False
    for each in api.everything(SANDBOXES, "sandboxes"):
        if (each["currentSessionId"], each["status"]) == (world.box.id, "running"):
            alive = True
        else:
            api.delete(f"{SANDBOXES}/{each['name']}")
    return world if alive else World(api)
