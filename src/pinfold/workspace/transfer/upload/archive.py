"""Packs an upload's files as a tar archive, for a sandbox that may have no git."""

import tarfile
from collections.abc import Iterable, Iterator, Mapping

from pinfold.sdk.files.packing import pack_members
from pinfold.workspace.transfer.git.objects import ObjectStore
from pinfold.workspace.transfer.records import FileVersion
from pinfold.workspace.transfer.safety.paths import decode


def archive(objects: ObjectStore, files: Mapping[str, FileVersion]) -> Iterator[bytes]:
    sizes = objects.sizes({each.oid for each in files.values()})

    def member_of(path: str, version: FileVersion) -> tuple[tarfile.TarInfo, Iterable[bytes]]:
        member = tarfile.TarInfo(path)
        if version.is_symlink:
            member.type, member.linkname = tarfile.SYMTYPE, decode(objects.read(version.oid))
            return member, ()
        member.mode, member.size = version.mode & 0o777, sizes.get(version.oid, 0)
        return member, objects.chunks(version.oid)

    with objects:
        yield from pack_members(member_of(*each) for each in files.items())
