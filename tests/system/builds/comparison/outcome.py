"""Reduces an image to what two builders must agree on: all but its times and its history."""

import hashlib
import io
import json
import posixpath
import tarfile

import zstandard

from pinfold.model.machine.image_config import ImageConfig

_KINDS = {tarfile.DIRTYPE: "directory", tarfile.SYMTYPE: "link", tarfile.FIFOTYPE: "pipe"}
# Every runtime makes these if they are missing, and Pinfold copies nothing to them.
_MOUNT_POINTS = ("/dev", "/proc", "/sys")


def settings(config):
    """Takes a whole configuration. Neither a directory of `/` nor the order of ENV counts."""
    stated = ImageConfig.from_oci(config["config"]).to_oci()
    stated["Env"] = sorted(stated.get("Env", []))
    return {"WorkingDir": "/", **stated, "Author": config.get("author") or ""}


def files(layers):
    """Map each path to its kind, mode, owner and content, and the other names of the same file."""
    tree = {}
    for content in layers:
        with tarfile.open(fileobj=io.BytesIO(content)) as tar:
            members = {_clean(member.name): member for member in tar}
            members.pop("/", None)
            for path in members:
                _white_out(tree, path)
            for path, member in members.items():
                if not posixpath.basename(path).startswith(".wh."):
                    _add(tree, path, member, tar)
    for path in _MOUNT_POINTS:
        tree.pop(path, None)
    names = {}
    for path, entry in sorted(tree.items()):
        names.setdefault(id(entry), []).append(path)
    return {path: (*entry, *names[id(entry)][1:]) for path, entry in sorted(tree.items())}


def read_archive(archive):
    """The configuration and the layers of the image in an OCI archive."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:

        def blob(descriptor):
            content = tar.extractfile("blobs/" + descriptor["digest"].replace(":", "/")).read()
            if descriptor["mediaType"].endswith("zstd"):
                return zstandard.ZstdDecompressor().decompressobj().decompress(content)
            return content

        manifest = json.loads(blob(json.load(tar.extractfile("index.json"))["manifests"][0]))
        return json.loads(blob(manifest["config"])), [blob(each) for each in manifest["layers"]]


def _clean(name):
    return posixpath.normpath("/" + name.lstrip("/"))


def _white_out(tree, path):
    parent, name = posixpath.split(path)
    if name == ".wh..wh..opq":
        _empty(tree, parent)
    elif name.startswith(".wh."):
        tree.pop(gone := posixpath.join(parent, name.removeprefix(".wh.")), None)
        _empty(tree, gone)


def _empty(tree, directory):
    for path in [path for path in tree if path.startswith(directory.rstrip("/") + "/")]:
        del tree[path]


def _add(tree, path, member, tar):
    if not member.isdir() and path in tree:
        _empty(tree, path)
    if member.islnk():
        tree[path] = tree[_clean(member.linkname)]
        return
    content = tar.extractfile(member).read() if member.isfile() else member.linkname
    if len(content) > 200:
        content = hashlib.sha256(content).hexdigest()
    kind = "file" if member.isfile() else _KINDS[member.type]
    tree[path] = [kind, f"{member.mode & 0o7777:o}", f"{member.uid}:{member.gid}", content]
