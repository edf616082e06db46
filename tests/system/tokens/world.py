"""One of everything that a route's path can name."""

import secrets

from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.api import EXTRAS, Api

TOKENS = f"{EXTRAS}/tokens"
LOGINS = f"{EXTRAS}/logins"
WHOAMI = f"{EXTRAS}/whoami"
INTERACTIVE = f"{EXTRAS}/interactive"
PORT = 4000


class World:
    def __init__(self, api):
        self.api = api
        self.drive = api.drive(f"drive-{secrets.token_hex(4)}")
        self.box = box = api.create(mounts={"/d": {"drive": self.drive["name"]}})
        box.sh("touch /d/file", sudo=True)
        box.stop()
        box.resume()
        api.post(f"{box.extras_path}/users", {"name": "coder"})
        api.post(f"{box.extras_path}/users", {"name": "spare"})
        api.post(f"{box.extras_path}/groups", {"name": "team"})
        box.start("nc", "-ll", "-p", str(PORT), "-e", "cat")
        secret = api.post(TOKENS, {"sandbox": box.name, "user": "coder"})["secret"]
        coder = Api(api.http.base_url, secret)
        idle = {"name": "idle", "command": "sleep", "args": ["777"]}
        coder.post(f"{EXTRAS}/sandboxes/{box.name}/services", idle)
        terminal = api.post(f"{box.extras_path}/terminals", {"command": "cat", "user": "coder"})
        login = {"provider": "openai", "accessToken": "a" * 20, "refreshToken": "r" * 20}
        api.request("PUT", f"{EXTRAS}/subscriptions/codex.spare", login | {"expiresAt": 0})
        self.ids = {
            "session_id": box.id,
            "command_id": box.run("true", user="coder").command["id"],
            "terminal_id": terminal["terminal"]["command"]["id"],
            "snapshot_id": box.sandbox["currentSnapshotId"],
            "token_id": api.post(TOKENS, {"sandbox": box.name})["token"]["id"],
            "build_id": "build_that_has_ended",
            "user": "spare",
            "group": "team",
            "service": "idle",
            "subscription": "codex.spare",
            "port": PORT,
        }

    def parameters(self, template):
        return self.ids | {"name": self.drive["name"] if "/drives/" in template else self.box.name}

    def path(self, template):
        return template.format(**self.parameters(template))


def open_socket(server, path, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return connect(server.url.replace("http", "ws") + path, additional_headers=headers, proxy=None)


def socket_status(server, path, token=None):
    try:
        with open_socket(server, path, token):
            return 101
    except InvalidStatus as refused:
        return refused.response.status_code
