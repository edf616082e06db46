"""Layers, image archives and a registry, small enough to make afresh in each test."""

import contextlib
import functools
import gzip
import hashlib
import io
import json
import platform
import re
import subprocess
import tarfile
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import zstandard

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
OTHER_ARCHITECTURE = "s390x"
MTIME = 1_700_000_000
COMPRESSORS = {
    "": bytes,
    "gzip": functools.partial(gzip.compress, compresslevel=1, mtime=0),
    "zstd": zstandard.compress,
}
EVERY_SETTING = {
    "User": "7:8",
    "ExposedPorts": {"53/udp": {}, "80/tcp": {}},
    "Env": ["Z=last", "A=é"],
    "Entrypoint": ["/serve"],
    "Cmd": ["--port", "80"],
    "Volumes": {"/data": {}},
    "WorkingDir": "/srv/",
    "Labels": {"team": "web"},
    "StopSignal": "SIGINT",
    "Shell": ["/bin/bash", "-c"],
    "Healthcheck": {"Test": ["CMD", "/check"], "Interval": 5 * 10**9, "Retries": 2},
    "OnBuild": ["RUN make"],
}
"""An image's `config` object that uses every member."""

_MEDIA = "application/vnd.oci.image."
_BUSYBOX = Path("/bin/busybox")


def entry(name, kind, content=b"", *, mode=0o644, uid=0, gid=0, xattrs=None, **fields):
    """One member of a layer. `fields` are further attributes of its TarInfo."""
    header = tarfile.TarInfo(name)
    header.type, header.size, header.mode = kind, len(content), mode
    header.uid, header.gid, header.mtime = uid, gid, MTIME
    header.pax_headers = {
        f"SCHILY.xattr.{key}": value.decode(errors="surrogateescape")
        for key, value in (xattrs or {}).items()
    }
    for key, value in fields.items():
        setattr(header, key, value)
    return header, content


def file(name, content=b"", **options):
    content = content.encode() if isinstance(content, str) else content
    return entry(name, tarfile.REGTYPE, content, **options)


def directory(name, *, mode=0o755, **options):
    return entry(name, tarfile.DIRTYPE, mode=mode, **options)


def symlink(name, target, **options):
    return entry(name, tarfile.SYMTYPE, mode=0o777, linkname=target, **options)


def hard_link(name, target, **options):
    return entry(name, tarfile.LNKTYPE, linkname=target, **options)


def layer(*entries, dialect=tarfile.PAX_FORMAT):
    """An uncompressed tar."""
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w", format=dialect) as tar:
        for header, content in entries:
            tar.addfile(header, io.BytesIO(content))
    return output.getvalue()


def digest_of(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


def image_config(layers, *, user="", env=(), workdir="", architecture=ARCHITECTURE, diff_ids=None):
    """`env` is a mapping. `diff_ids` replaces the true ones."""
    variables = [f"{key}={value}" for key, value in dict(env).items()]
    return {
        "architecture": architecture,
        "os": "linux",
        "config": {"User": user, "Env": variables, "WorkingDir": workdir},
        "rootfs": {"type": "layers", "diff_ids": diff_ids or [digest_of(each) for each in layers]},
    }


class Layout:
    """An OCI image layout under construction. Each method returns a descriptor."""

    def __init__(self):
        self.blobs = {}

    def blob(self, kind, content):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.blobs[digest_of(content)] = content
        return {"mediaType": _MEDIA + kind, "digest": digest_of(content), "size": len(content)}

    def image(self, layers, *, compression="gzip", config=None, **settings):
        kind = f"layer.v1.tar+{compression}".rstrip("+")
        manifest = {
            "schemaVersion": 2,
            "mediaType": _MEDIA + "manifest.v1+json",
            "config": self.blob("config.v1+json", config or image_config(layers, **settings)),
            "layers": [self.blob(kind, COMPRESSORS[compression](each)) for each in layers],
        }
        runs_on = {"os": "linux", "architecture": settings.get("architecture", ARCHITECTURE)}
        return {**self.blob("manifest.v1+json", manifest), "platform": runs_on}

    def index(self, *manifests):
        return self.blob("index.v1+json", _index(manifests))

    def archive(self, *manifests):
        """The layout as a tar, with `manifests` in its index.json."""
        return layer(
            file("oci-layout", '{"imageLayoutVersion": "1.0.0"}'),
            file("index.json", json.dumps(_index(manifests))),
            *(file("blobs/" + key.replace(":", "/"), blob) for key, blob in self.blobs.items()),
        )


def _index(manifests):
    return {"schemaVersion": 2, "mediaType": _MEDIA + "index.v1+json", "manifests": manifests}


def oci_archive(*layers, **options):
    """An archive of one image. `options` are those of `Layout.image` and `image_config`."""
    layout = Layout()
    return layout.archive(layout.image(layers, **options))


def docker_archive(*layers, **settings):
    """An archive as `docker save` wrote it before version 25: a repeated layer is a symlink."""
    names = [f"{number}/layer.tar" for number in range(len(layers))]
    members = [
        file(name, content) if name == first else symlink(name, f"../{first}")
        for name, content in zip(names, layers, strict=True)
        for first in [names[layers.index(content)]]
    ]
    return layer(
        *members,
        file("config.json", json.dumps(image_config(layers, **settings))),
        file("manifest.json", json.dumps([{"Config": "config.json", "Layers": names}])),
    )


@functools.cache
def busybox_layer():
    """The host's static busybox with all its applets, and the users root and app."""
    applets = subprocess.check_output([_BUSYBOX, "--list"], text=True).split()
    return layer(
        *map(directory, ["bin", "etc", "home", "usr"]),
        directory("root", mode=0o700),
        directory("tmp", mode=0o1777),
        directory("home/app", uid=1000, gid=1000),
        file("bin/busybox", _BUSYBOX.read_bytes(), mode=0o755),
        *(symlink(f"bin/{name}", "busybox") for name in applets if name != "busybox"),
        symlink("usr/bin", "../bin"),
        file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n"),
        file("etc/group", "root:x:0:\napp:x:1000:\n"),
    )


def busybox_archive(*, user="app", env=(), workdir="/home/app", files=()):
    """A tiny image that works.

    `files` maps paths to contents (root's, mode 755), or lists entries such as `file(...)`.
    """
    if isinstance(files, dict):
        files = [file(path.lstrip("/"), content, mode=0o755) for path, content in files.items()]
    layers = [busybox_layer(), layer(*files)] if files else [busybox_layer()]
    return oci_archive(*layers, user=user, env=env, workdir=workdir)


async def chunks(content, size=1 << 16):
    """`content` as an upload."""
    for start in range(0, len(content), size):
        yield content[start : start + size]


@dataclass(frozen=True)
class Registry:
    address: str
    credentials: tuple[str, str] | None

    def push(self, archive, name):
        """Store an OCI archive as `name`, such as `tools:1`, and return its reference."""
        # By hand, since a skopeo before 1.6 cannot be kept from compressing what it pushes.
        repository, tag = name.split(":")
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            files = {each.name: tar.extractfile(each).read() for each in tar if each.isfile()}

        def put(descriptor, tag=None):
            digest, kind = descriptor["digest"], descriptor["mediaType"]
            content = files["blobs/" + digest.replace(":", "/")]
            if not re.search(r"\.(manifest|index)\.", kind):
                place = httpx.URL(client.post("blobs/uploads/").headers["Location"])
                place = place.copy_add_param("digest", digest)
                return client.put(place, content=content).raise_for_status()
            document = json.loads(content)
            for part in document.get("manifests") or [document["config"], *document["layers"]]:
                put(part)
            place, headers = f"manifests/{tag or digest}", {"Content-Type": kind}
            return client.put(place, content=content, headers=headers).raise_for_status()

        url = f"http://{self.address}/v2/{repository}"
        options = {"auth": self.credentials, "timeout": 60, "trust_env": False}
        with httpx.Client(base_url=url, **options) as client:
            put(*json.loads(files["index.json"])["manifests"], tag)
        return f"{self.address}/{name}"


CREDENTIALS = ("tester", "open sesame")
_HTPASSWD = "tester:$2b$04$f58MnKHngxHHoQZex8p6/OPqHP9sg9gbb04HRfsDh6uwEOP2k13lW"  # bcrypt


@contextlib.contextmanager
def registry(*, private=False, relative_urls=False):
    """A real registry on loopback, over plain HTTP. A private one asks for CREDENTIALS."""
    with tempfile.TemporaryDirectory(prefix="registry-") as name:
        home = Path(name)
        config = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(home / "data")}},
            "http": {"addr": "127.0.0.1:0", "relativeurls": relative_urls},
        }
        if private:
            (home / "users").write_text(_HTPASSWD)
            config["auth"] = {"htpasswd": {"realm": "tests", "path": str(home / "users")}}
        (home / "config.yml").write_text(json.dumps(config))
        with (home / "log").open("wb") as log:
            argv = ["docker-registry", "serve", home / "config.yml"]
            server = subprocess.Popen(argv, stdout=log, stderr=log)
        try:
            yield Registry(_listening_address(home / "log"), CREDENTIALS if private else None)
        finally:
            server.kill()
            server.wait()


def _listening_address(log):
    deadline = time.monotonic() + 30
    while not (found := re.search(r"listening on (127\.0\.0\.1:\d+)", log.read_text())):
        assert time.monotonic() < deadline, f"The registry did not start:\n{log.read_text()}"
        time.sleep(0.02)
    return found[1]
