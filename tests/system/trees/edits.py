"""Small random edits of a tree, of the kinds that a comparison could overlook."""

import contextlib
import errno
import mmap
import os
import shutil
import subprocess
from pathlib import Path

from tests.support.trees import NOT_UTF8, acl

_NAMES = ["a", "b", "c d", "é", NOT_UTF8, "x" * 255, "back\\slash", "=%\n", "-"]
_REFUSALS = (errno.EEXIST, errno.EINVAL, errno.EISDIR, errno.ENOTDIR, errno.ENOTEMPTY)


def plant(root, chance):
    """Enough for a B-tree of three levels, if its blocks have 4 KiB."""
    places = [root]
    for number in range(12):
        places.append(chance.choice(places) / f"directory{number}")
        places[-1].mkdir()
    for number in range(200):
        place = places[1] if number < 100 else chance.choice(places)
        size = chance.choice([0, 10, 1500, 1500, 9000])
        (place / f"{number:0>{chance.choice([3, 200])}}").write_bytes(chance.randbytes(size))


class Editor:
    def __init__(self, root, chance):
        self._root = root
        self._chance = chance

    def edit(self):
        """Make one edit. Half of the time, put back all the times that it changed."""
        self._entries = sorted(_below(self._root))
        times = {path: path.lstat().st_mtime_ns for path in [self._root, *self._entries]}
        name = self._chance.choice([each for each in dir(self) if each.startswith("_do_")])
        try:
            getattr(self, name)()
        except OSError as error:
            if error.errno not in _REFUSALS:
                raise
        if self._chance.random() < 0.5:
            for path in [self._root, *_below(self._root)]:
                if path.lstat().st_mtime_ns != times.get(path, 0):
                    os.utime(path, ns=(0, times.get(path, 0)), follow_symlinks=False)

    def _do_create(self):
        self._new_name().write_bytes(self._chance.randbytes(self._chance.choice([0, 9, 9000])))

    def _do_create_other(self):
        self._chance.choice([os.mkdir, os.mkfifo, lambda at: os.symlink("/", at)])(self._new_name())

    def _do_create_and_remove(self):
        (path := self._new_name()).mkdir()
        path.rmdir()

    def _do_overwrite(self):
        with self._file().open("r+b") as file:
            file.write(self._chance.randbytes(1))

    def _do_write_the_same(self):
        (path := self._file()).write_bytes(path.read_bytes())

    def _do_write_through_memory(self):
        if (path := self._file()).stat().st_size:
            with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
                memory[-1] ^= 1

    def _do_resize(self):
        os.truncate(self._file(), self._chance.choice([0, 4096, 1 << 20]))

    def _do_punch_a_hole(self):
        subprocess.run(["fallocate", "--punch-hole", "--length=4096", self._file()], check=True)

    def _do_reflink(self):
        source, target = self._file(), self._file()
        if not source.samefile(target):
            subprocess.run(["cp", "--reflink=always", source, target], check=True)

    def _do_link(self):
        os.link(self._file(), self._new_name())

    def _do_replace_with_a_copy(self):
        path, draft = self._file(), self._root / "draft"
        shutil.copy2(path, draft)
        draft.rename(path)

    def _do_remove_the_newest(self):
        """A clone numbers its inodes from its highest, so the next one reuses this number."""
        _remove(max(self._entries, key=lambda path: path.lstat().st_ino))

    def _do_remove(self):
        self._file().unlink()

    def _do_remove_neighbours(self):
        """These fill whole leaves, which go with them."""
        place = self._file().parent
        files = [path for path in self._entries if path.parent == place and _is_file(path)]
        start = self._chance.randrange(len(files))
        for path in sorted(files, key=lambda path: path.stat().st_ino)[start : start + 30]:
            path.unlink()

    def _do_remove_a_directory(self):
        if (path := self._directory()) != self._root and len(_below(path)) < 50:
            _remove(path)

    def _do_rename(self):
        self._file().rename(self._chance.choice([self._new_name(), self._file()]))

    def _do_rename_a_directory(self):
        self._directory().rename(self._new_name())

    def _do_swap(self):
        pick = self._chance.choice([self._file, self._directory])
        first, second, spare = pick(), pick(), self._root / "spare"
        if not first.is_relative_to(second) and not second.is_relative_to(first):
            first.rename(spare)
            second.rename(first)
            spare.rename(second)

    def _do_chmod(self):
        self._any().chmod(self._chance.choice([0o700, 0o755, 0o4755]))

    def _do_chown(self):
        os.chown(self._any(), self._chance.randrange(2), self._chance.randrange(2))

    def _do_touch(self):
        os.utime(self._any(), ns=(0, self._chance.randrange(1 << 60)))

    def _do_set_attributes(self):
        path = self._any()
        for number in range(self._chance.choice([1, 5])):
            os.setxattr(path, f"user.{number}", self._chance.randbytes(3000))

    def _do_set_an_acl(self):
        os.setxattr(self._any(), "system.posix_acl_access", acl(self._chance.randrange(9)))

    def _do_remove_an_attribute(self):
        marked = [path for path in self._entries if os.listxattr(path, follow_symlinks=False)]
        with contextlib.suppress(IndexError):
            path = self._chance.choice(marked)
            os.removexattr(path, self._chance.choice(sorted(os.listxattr(path))))

    def _file(self):
        files = [path for path in self._entries if _is_file(path)]
        linked = [path for path in files if path.stat().st_nlink > 1]
        return self._chance.choice(linked if linked and self._chance.random() < 0.3 else files)

    def _directory(self):
        return self._chance.choice([self._root, *filter(_is_directory, self._entries)])

    def _any(self):
        return self._chance.choice([self._file, self._directory])()

    def _new_name(self):
        while os.path.lexists(path := self._directory() / self._chance.choice(_NAMES)):
            pass
        return path


def _below(root):
    return [Path(top, name) for top, some, more in os.walk(root) for name in some + more]


def _is_file(path):
    return not path.is_symlink() and path.is_file()


def _is_directory(path):
    return not path.is_symlink() and path.is_dir()


def _remove(path):
    if _is_directory(path):
        shutil.rmtree(path)
    else:
        path.unlink()
