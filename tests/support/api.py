"""The HTTP API as Vercel's clients see it, with nothing of Pinfold's SDK in between."""

import base64
import gzip
import io
import json
import tarfile
from dataclasses import dataclass

import httpx

SANDBOXES = "/v2/sandboxes"
DRIVES = f"{SANDBOXES}/drives"
SNAPSHOTS = f"{SANDBOXES}/snapshots"
EXTRAS = "/pinfold/v1"


class ApiError(Exception):
    def __init__(self, response):
        self.status = response.status_code
        self.error = response.json()["error"]
        self.code, self.message = self.error["code"], self.error["message"]
        super().__init__(f"{self.status} {self.code}: {self.message}")


def refusal(call, *arguments, **options):
    """The error that a call must raise."""
    try:
        result = call(*arguments, **options)
    except ApiError as error:
        return error
    raise AssertionError(f"the call was not refused: {result}")


def tar_of(files, *, mode=0o644, compress=True):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size, info.mode = len(content), mode
            archive.addfile(info, io.BytesIO(content))
    return gzip.compress(buffer.getvalue(), 1) if compress else buffer.getvalue()


@dataclass
class Ran:
    command: dict
    stdout: str
    stderr: str

    @property
    def code(self):
        return self.command["exitCode"]

    @property
    def reason(self):
        return self.command.get("exitReason", {}).get("code")


def text_of(records, stream):
    return "".join(record["data"] for record in records if record.get("stream") == stream)


class Api:
    patience_s = 120

    def __init__(self, url, token):
        headers = {"Authorization": f"Bearer {token}"}
        limits = httpx.Limits(max_connections=None)
        self.http = httpx.Client(
            base_url=url,
            headers=headers,
            timeout=self.patience_s,
            trust_env=False,
            verify=False,
            limits=limits,
        )

    def request(self, method, path, body=None, **options):
        if body is not None:
            headers = {"Content-Type": "application/json", **options.pop("headers", {})}
            options |= {"content": json.dumps(body), "headers": headers}
        response = self.http.request(method, path, **options)
        if response.is_error:
            raise ApiError(response)
        return response

    def get(self, path, **params):
        return self.request("GET", path, params=params).json()

    def post(self, path, body=None, **options):
        return self.request("POST", path, body, **options).json()

    def patch(self, path, body):
        return self.request("PATCH", path, body).json()

    def delete(self, path, **params):
        return self.request("DELETE", path, params=params).json()

    def create(self, **body):
        """With the tiny image, unless the body names an image, a runtime or a source."""
        if body.keys().isdisjoint(("image", "runtime", "source")):
            body["image"] = "tiny"
        return Box(self, self.post("/v3/sandboxes", body))

    def drive(self, name, **body):
        return self.post(f"{DRIVES}/{name}", body)["drive"]

    def everything(self, path, key, **params):
        items, cursor = [], {}
        while True:
            page = self.get(path, **params, **cursor)
            items += page[key]
            if not page["pagination"]["next"]:
                return items
            cursor = {"cursor": page["pagination"]["next"]}


class Box:
    """A sandbox and its latest session. It never resumes by itself."""

    def __init__(self, api, full):
        self.api = api
        self._take(full)

    def _take(self, full):
        self.full, self.sandbox, self.session = full, full["sandbox"], full["session"]
        self.name, self.id = self.sandbox["name"], self.session["id"]
        self.path = f"{SANDBOXES}/{self.name}"
        self.session_path = f"{SANDBOXES}/sessions/{self.id}"
        self.extras_path = f"{EXTRAS}/sessions/{self.id}"
        return self

    def refresh(self):
        return self._take(self.api.get(self.path))

    def resume(self):
        return self._take(self.api.get(self.path, resume=True))

    def stop(self):
        return self.api.post(f"{self.session_path}/stop")

    def delete(self, **params):
        return self.api.delete(self.path, **params)

    def snapshot(self, **body):
        return self.api.post(f"{self.session_path}/snapshot", body)["snapshot"]

    def fork(self, **body):
        return Box(self.api, self.api.post(f"{self.path}/fork", body))

    def records(self, *argv, **body):
        body = {"command": argv[0], "args": argv[1:], "wait": True, "logs": True, **body}
        response = self.api.request("POST", f"{self.session_path}/cmd", body)
        return [json.loads(line) for line in response.content.splitlines()]

    def run(self, *argv, **body):
        records = self.records(*argv, **body)
        return Ran(records[-1]["command"], text_of(records, "stdout"), text_of(records, "stderr"))

    def sh(self, script, **body):
        """The output of a script that must succeed."""
        ran = self.run("sh", "-ec", script, **body)
        assert ran.code == 0, ran
        return ran.stdout

    def start(self, *argv, **body):
        """Returns the path of the command."""
        body = {"command": argv[0], "args": argv[1:], **body}
        command = self.api.post(f"{self.session_path}/cmd", body)["command"]
        return f"{self.session_path}/cmd/{command['id']}"

    def logs(self, command, **params):
        response = self.api.request("GET", f"{command}/logs", params=params)
        return [json.loads(line) for line in response.content.splitlines()]

    def finish(self, command):
        records = self.logs(command)
        ended = self.api.get(command, wait=True)["command"]
        return Ran(ended, text_of(records, "stdout"), text_of(records, "stderr"))

    def feed(self, command, data=b"", **body):
        return self.api.post(f"{command}/stdin", {"data": base64.b64encode(data).decode(), **body})

    def upload(self, archive, *, cwd=None, **params):
        headers = {"Content-Type": "application/gzip"} | ({"x-cwd": cwd} if cwd else {})
        path = f"{self.session_path}/fs/write"
        return self.api.post(path, content=archive, headers=headers, params=params)

    def write(self, path, content, *, mode=0o644, **params):
        cwd = "/" if path.startswith("/") else None
        return self.upload(tar_of({path.lstrip("/"): content}, mode=mode), cwd=cwd, **params)

    def read(self, path, **body):
        body = {"path": path, **body}
        return self.api.request("POST", f"{self.session_path}/fs/read", body).content

    def fs(self, verb, path, **body):
        base = self.session_path if verb == "mkdir" else self.extras_path
        return self.api.post(f"{base}/fs/{verb}", {"path": path, **body})
