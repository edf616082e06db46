"""What the network tests of the SDK and the CLI talk to."""

import io
import socket
import subprocess
import tarfile
import threading

from pinfold.model.egress.git import basic_authorization
from tests.support.network import reply

REPOSITORY = "https://forge.test/team/app.git"
TARBALL = "http://forge.test/app.tgz"
PASSWORD = "forge-pa55word"

# Each returns once its server listens, on a port that is written in hex in /proc.
_LISTENING = "until grep -qi ':{:04x} ' /proc/net/tcp*; do sleep 0.02; done"
WEB_SERVER = f"echo hello > /tmp/index.html; httpd -p 3000 -h /tmp; {_LISTENING.format(3000)}"


def tcp_server(port, program):
    return f"setsid nc -ll -p {port} -e {program} >/dev/null 2>&1 & {_LISTENING.format(port)}"


def exchange(address, data):
    """Send `data` and half-close, and meanwhile read the whole answer."""
    with socket.create_connection(address) as peer, peer.makefile("rb") as answer:
        sender = threading.Thread(
            target=lambda: (peer.sendall(data), peer.shutdown(socket.SHUT_WR))
        )
        sender.start()
        try:
            return answer.read()
        finally:
            sender.join()


def serve_sources(internet, directory):
    """`TARBALL`, and behind `PASSWORD`, `REPOSITORY`, whose tag v2 is the second of 3 commits."""

    def git(*arguments, **options):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@forge.test"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=directory, **options)

    git("init", "-q")
    for version in ("v1", "v2", "v3"):
        git("commit", "-q", "--allow-empty", "-m", version)
        git("tag", version)

    def upload_pack(request):
        sent = request.rfile.read(int(request.headers["Content-Length"] or 0))
        if request.headers["Authorization"] != basic_authorization("me", PASSWORD):
            reply(request, 401)
        elif request.command == "GET":
            refs = git("upload-pack", "--stateless-rpc", "--advertise-refs", ".")
            body = b"001e# service=git-upload-pack\n0000" + refs
            reply(request, 200, body, "application/x-git-upload-pack-advertisement")
        else:
            argv = ["git", "upload-pack", "--stateless-rpc", "."]
            body = subprocess.run(argv, cwd=directory, input=sent, capture_output=True).stdout
            reply(request, 200, body, "application/x-git-upload-pack-result")

    archive = io.BytesIO()
    # BusyBox's tar recognises compression only in a file of 512 bytes or more.
    with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=0) as tar:
        tar.addfile(tarfile.TarInfo("unpacked"))
    internet.dns.add("forge.test")
    internet.routes |= {
        "/team/app.git/info/refs": upload_pack,
        "/team/app.git/git-upload-pack": upload_pack,
        "/app.tgz": lambda request: reply(request, 200, archive.getvalue()),
    }
