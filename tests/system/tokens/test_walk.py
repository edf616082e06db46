"""Every route, with every kind of token that it must refuse."""

import json
import re

import httpx
import jwt
import pytest
from starlette.routing import Route

from pinfold.model.errors import ForbiddenError
from pinfold.model.tokens import Caller, SandboxRef
from pinfold.server.app import create_app
from pinfold.server.dashboard.pages import is_dashboard
from pinfold.server.middleware.gate import OPEN_PATHS
from pinfold.server.routing.access import require_access
from pinfold.server.routing.routes import RouteTable, list_routes
from tests.support.api import DRIVES, EXTRAS, SANDBOXES, SNAPSHOTS, Api
from tests.support.server import eventually
from tests.system.tokens.issuer import new_key
from tests.system.tokens.world import INTERACTIVE, LOGINS, TOKENS, WHOAMI, World, socket_status

# Who may call what, as the manual says. u: a user's token, s: a sandbox's, r: a project's
# read-only one. The calls are made in this order, so those that end things come last.
EXPECTED = """
usr GET    /X/whoami
usr POST   /X/logins
usr POST   /X/logins/codes
usr DELETE /X/logins/current
.sr GET    /X/activity
.sr GET    /X/events
.sr GET    /X/warnings
..r GET    /X/audit
... GET    /metrics
.sr GET    /X/tokens
.s. POST   /X/tokens
..r GET    /B
... POST   /B
... POST   /v3/sandboxes
usr GET    /B/{name}
... PATCH  /B/{name}
... POST   /B/{name}/fork
.sr GET    /B/sessions
usr GET    /S
.s. POST   /S/extend-timeout
... POST   /S/network-policy
... POST   /S/snapshot
us. POST   /S/cmd
usr GET    /S/cmd
usr GET    /S/cmd/{command_id}
usr GET    /S/cmd/{command_id}/logs
us. POST   /S/cmd/{command_id}/kill
us. POST   /S/cmd/{command_id}/stdin
us. POST   /XS/cmd/{command_id}/stdin
us. POST   /XS/cmd/{command_id}/resize
usr POST   /S/fs/read
us. POST   /S/fs/write
us. POST   /S/fs/mkdir
usr POST   /XS/fs/stat
usr POST   /XS/fs/list
usr POST   /XS/fs/archive
usr POST   /XS/fs/watch
us. POST   /XS/fs/remove
us. POST   /S/interactive
us. POST   /XS/terminals
us. GET    /XS/terminals
us. GET    /XS/terminals/{terminal_id}
us. GET    /XS/terminals/{terminal_id}/screen
us. POST   /XS/terminals/{terminal_id}/resize
us. DELETE /XS/terminals/{terminal_id}
.s. WEBSOCKET /XS/ports/{port}
us. WEBSOCKET /XS/ssh
.sr GET    /XS/users
.s. POST   /XS/users
.s. PATCH  /XS/users/{user}
.sr GET    /XS/groups
.s. POST   /XS/groups
.s. PUT    /XS/groups/{group}/members/{user}
.s. DELETE /XS/groups/{group}/members/{user}
.s. DELETE /XS/groups/{group}
.s. DELETE /XS/users/{user}
usr GET    /X/sandboxes/{name}/services
us. POST   /X/sandboxes/{name}/services
usr GET    /X/sandboxes/{name}/services/{service}
usr GET    /X/sandboxes/{name}/services/{service}/logs
us. POST   /X/sandboxes/{name}/services/{service}/restart
us. DELETE /X/sandboxes/{name}/services/{service}
.sr GET    /X/sandboxes/{name}/network/log
.sr GET    /X/sandboxes/{name}/network/suggestion
.s. POST   /X/sandboxes/{name}/preview-token
..r GET    /X/network/presets
..r GET    /X/network/jwks
..r GET    /X/subscriptions
..r GET    /X/subscriptions/{subscription}
... PUT    /X/subscriptions/{subscription}
... DELETE /X/subscriptions/{subscription}
..r GET    /B/snapshots
..r GET    /B/snapshots/tree
..r GET    /B/snapshots/{snapshot_id}
... DELETE /B/snapshots/{snapshot_id}
..r GET    /X/snapshots/{snapshot_id}/export
... POST   /X/snapshots/import
..r GET    /B/drives
..r GET    /B/drives/{name}
... DELETE /B/drives/{name}
... POST   /B/drives/{name}/fork
..r GET    /v1/drives
..r GET    /v1/drives/{name}
... DELETE /v1/drives/{name}
... POST   /v1/drives/{name}/fork
... PATCH  /X/drives/{name}
..r GET    /X/drives/{name}/versions
..r GET    /X/drives/{name}/diff
... POST   /X/drives/{name}/restore
..r GET    /X/drives/{name}/export
... POST   /X/drives/{name}/import
..r POST   /X/drives/{name}/fs/stat
..r POST   /X/drives/{name}/fs/list
..r POST   /X/drives/{name}/fs/read
..r POST   /X/drives/{name}/fs/archive
... POST   /X/drives/{name}/fs/write
... POST   /X/drives/{name}/fs/mkdir
... POST   /X/drives/{name}/fs/remove
..r GET    /X/images
... DELETE /X/images
... POST   /X/images/build
... POST   /X/images/pull
... POST   /X/images/import
... POST   /X/builds
... GET    /X/builds/{build_id}/context
... PUT    /X/builds/{build_id}/context
..r GET    /X/images/show
..r GET    /X/images/export
... POST   /X/images/commit
... POST   /X/images/push
... POST   /X/images/shared
... DELETE /X/images/shared
... PUT    /X/images/default
..r GET    /X/engines
... POST   /X/engines/microvm/prepare
... POST   /X/engines/container/prepare
..r GET    /X/storage
..r GET    /X/capacity
... POST   /X/gc
.s. DELETE /X/tokens/{token_id}
.s. POST   /S/stop
.s. POST   /XS/pause
... DELETE /B/{name}
... POST   /B/drives/{name}
... POST   /v1/drives/{name}
"""
PREFIXES = {
    "/XS": "/pinfold/v1/sessions/{session_id}",
    "/X": "/pinfold/v1",
    "/S": "/v2/sandboxes/sessions/{session_id}",
    "/B": "/v2/sandboxes",
}
NAMELESS = (
    WHOAMI,
    f"{SANDBOXES}/sessions",
    *(f"{EXTRAS}/{each}" for each in ("activity", "events", "warnings")),
)
BODY = {"command": "true", "path": "/tmp/x", "duration": 1000, "cols": 9, "rows": 9, "name": "copy"}
BODY |= {"version": 1}


def _expected():
    for line in EXPECTED.strip().splitlines():
        who, method, path = line.split()
        short = next((each for each in PREFIXES if path.startswith(each)), "")
        yield (method, PREFIXES.get(short, "") + path.removeprefix(short)), who


ROUTES = dict(_expected())


@pytest.fixture(scope="module")
def world(guarded):
    return World(guarded.api)


def fields_of(api, method, template):
    """The names that a route's JSON body may have, by the OpenAPI document."""
    body = json.dumps(api["paths"][template][method.lower()].get("requestBody"))
    schemas = (api["components"]["schemas"][name] for name in re.findall(r'schemas/(.+?)"', body))
    return {name for schema in schemas for name in schema["properties"]}


def walk(server, world, token):
    """Yields each route with its status and its answer."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    with httpx.Client(base_url=server.url, headers=headers, trust_env=False, timeout=120) as http:
        api = http.get("/openapi.json").json()
        for method, template in ROUTES:
            path = world.path(template)
            if method == "WEBSOCKET":
                yield (method, template), socket_status(server, path, token), ""
                continue
            body = {name: BODY[name] for name in BODY.keys() & fields_of(api, method, template)}
            body |= {"mode": "allow-all"} if path.endswith("policy") else {}
            body |= {"timeout": 1} if path.endswith("/watch") else {}
            query = {"follow": False} if path.endswith("/events") else {}
            sent = None if method == "GET" else body
            response = http.request(method, path, json=sent, params=query)
            yield (method, template), response.status_code, response.text


def state_of(world):
    api, box = world.api, world.box
    lists = (DRIVES, SNAPSHOTS, SANDBOXES, f"{box.session_path}/cmd", f"{box.extras_path}/groups")
    state = [api.get(each) for each in (*lists, f"{box.extras_path}/users")]
    for drive in state[0]["drives"]:
        drive.pop("liveSizeBytes", None)  # The server measures it whenever it likes.
    return state


def test_every_route_is_declared_and_walked(guarded):
    routes = create_app(None, str).routes
    guarded_routes = [r for r in routes if r.path not in OPEN_PATHS and not is_dashboard(r.path)]
    assert all(hasattr(route, "access") for route in guarded_routes)
    served = {(method, template) for method, template, *_ in list_routes(guarded_routes)}
    assert served == {*ROUTES, ("WEBSOCKET", INTERACTIVE)}
    paths = guarded.api.get("/openapi.json")["paths"]
    documented = {(method.upper(), path) for path in paths for method in paths[path]}
    assert documented - served == {("GET", "/health")}


@pytest.mark.parametrize("path", ["/new", "/no-such-route"])
def test_an_undeclared_route_is_for_a_projects_full_tokens_only(path):
    access = RouteTable([Route("/new", lambda: None)]).find("GET", path).access
    scope = {"project": "p", "subject": "", "expires_at": 0}
    require_access(None, Caller(**scope), access, [], [])
    for narrower in ({"read_only": True}, {"sandbox": SandboxRef("id", "name")}):
        with pytest.raises(ForbiddenError):
            require_access(None, Caller(**scope, **narrower), access, [], [])


def test_every_route_refuses_every_kind_of_bad_token(guarded, world, issuers, start_server):
    issuer = issuers["steady"]
    expired = guarded.mint(expiration=1000)
    revoked = guarded.api.post(TOKENS, {})
    guarded.api.delete(f"{TOKENS}/{revoked['token']['id']}")
    head, _, signature = guarded.token_for("default").split(".")
    claims = jwt.decode(guarded.token, options={"verify_signature": False})
    gone = guarded.api.create()
    of_deleted_sandbox = guarded.mint(sandbox=gone.name)
    gone.delete()
    bad = {
        "absent": None,
        "garbage": "not-a-token",
        "expired": expired,
        "revoked": revoked["secret"],
        "an id": world.ids["token_id"],
        "unsigned": jwt.encode(claims, None, "none"),
        "altered": ".".join([head, guarded.token.split(".")[1], signature]),
        "another home's": start_server(image=False).token,
        "a deleted sandbox's": of_deleted_sandbox,
        "a ticket": guarded.api.post(f"{world.box.session_path}/interactive")["token"],
        "forged OIDC": issuer.token(key=new_key("RS256")),
        "a stranger's OIDC": issuer.token(repository="stranger/web"),
    }
    eventually(lambda: Api(guarded.url, expired).http.get(WHOAMI).status_code == 401)
    before = state_of(world)
    for kind, token in bad.items():
        for route, status, text in walk(guarded, world, token):
            assert status == 401, (kind, route)
            assert not token or token not in text
        if kind != "a ticket":
            assert socket_status(guarded, f"{INTERACTIVE}?token={token}") == 401
    assert socket_status(guarded, INTERACTIVE, guarded.token) == 401
    assert socket_status(guarded, f"{INTERACTIVE}?token={guarded.token}") == 401
    assert state_of(world) == before


def test_another_project_cannot_tell_these_things_from_none(guarded, world):
    before, token = state_of(world), guarded.token_for("other")
    names = [world.box.name, world.drive["name"], world.drive["id"], *world.ids.values()]
    names = [each for each in names if len(str(each)) > 8]
    # They make things of the caller's own.
    makers = {
        "/v1/drives/{name}",
        "/v2/sandboxes/drives/{name}",
        "/pinfold/v1/drives/{name}/import",
        "/pinfold/v1/subscriptions/{subscription}",
    }
    for (method, template), status, text in walk(guarded, world, token):
        if "{" in template and not (method in ("POST", "PUT") and template in makers):
            assert status == 404, (method, template)
        assert status < 500
        assert not [n for n in names if n in text and n not in world.path(template)], template
    assert state_of(world) == before


def test_another_sandboxs_token_reaches_nothing_of_this_one(guarded, world, box):
    before = state_of(world)
    for route, status, text in walk(guarded, world, guarded.mint(sandbox=box.name)):
        if route[1].startswith((TOKENS, LOGINS)) or route[1] in NAMELESS:
            assert status == 404 if "{" in route[1] else status < 500
            assert world.box.name not in text
        else:
            assert status == 403, route
    assert state_of(world) == before


@pytest.mark.parametrize("letters", ["r", "sr", "usr", "u", "s"])
def test_a_narrow_token_gets_what_its_scope_allows_and_no_more(guarded, world, letters):
    reads = "r" in letters
    world = world if reads else World(guarded.api)
    grant = {"sandbox": world.box.name} if letters != "r" else {}
    grant |= {"user": "coder"} if "u" in letters else {}
    before = state_of(world)
    for route, status, text in walk(guarded, world, guarded.mint(**grant, readOnly=reads)):
        if set(letters) <= set(ROUTES[route]):
            assert status not in (401, 403, 500), (route, text)
        else:
            assert status == 403, (route, text)
    assert not reads or state_of(world) == before
