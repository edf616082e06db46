"""Stand-ins, in the made-up internet, for the services that samples name."""

import contextlib
import io
import json
import select
import socket
import subprocess
import zipfile


def route(reader, host, path, answer):
    """For this sample alone. `answer` is given the `BaseHTTPRequestHandler`."""
    add_host(reader, host)
    reader.internet.routes[path] = answer
    reader.stack.callback(reader.internet.routes.pop, path, None)


def add_host(reader, host, *addresses):
    reader.internet.dns.add(host, *addresses)
    reader.stack.callback(reader.internet.dns.records.pop, host, None)


def send(handler, body, headers, status=200):
    handler.send_response(status)
    for name, value in (headers | {"Content-Length": len(body)}).items():
        handler.send_header(name, value)
    handler.end_headers()
    handler.wfile.write(body)


def serving(body, content_type="application/octet-stream"):
    return lambda handler: send(handler, body, {"Content-Type": content_type})


def _body(handler):
    return handler.rfile.read(int(handler.headers["Content-Length"] or 0))


def git_backend(root):
    def answer(handler):
        path, _, query = handler.path.partition("?")
        env = {
            "GIT_PROJECT_ROOT": str(root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REQUEST_METHOD": handler.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": handler.headers["Content-Type"] or "",
        }
        output = subprocess.check_output(["git", "http-backend"], input=_body(handler), env=env)
        head, _, body = output.partition(b"\r\n\r\n")
        send(handler, body, dict(line.split(": ", 1) for line in head.decode().splitlines()))

    return answer


def pull_requests(handler):
    _body(handler)
    made = {"html_url": "https://git.example.com/team/app/pull/1"}
    found = made if handler.command == "POST" else []
    serving(json.dumps(found).encode(), "application/json")(handler)


def whole_response(handler):
    """OpenAI's Responses without a stream, which `ScriptedModel` does not speak."""
    _body(handler)
    said = {"type": "output_text", "text": "Done.", "annotations": []}
    message = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
    response = {"id": "resp_1", "object": "response", "output": [message | {"content": [said]}]}
    serving(json.dumps(response).encode(), "application/json")(handler)


def empty_wheel(name):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as wheel:
        info = f"{name}-1.0.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    return archive.getvalue()


def relay_to(namespace, port):
    """Carries a connection to that port on the namespace's loopback."""

    def relay(peer):
        with namespace.socket(socket.AF_INET) as server, contextlib.suppress(OSError):
            server.connect(("127.0.0.1", port))
            other = {peer: server, server: peer}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)

    return relay
