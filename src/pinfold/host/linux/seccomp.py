"""Compiles and loads seccomp allow-lists. libseccomp knows each call's number."""

import contextlib
import ctypes
import errno
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from pinfold.host.linux.files import closing_fd

_ACT_KILL_PROCESS = 0x80000000
_ACT_ERRNO = 0x00050000
_ACT_NOTIFY = 0x7FC00000
_ACT_ALLOW = 0x7FFF0000
_ATTR_ACT_BADARCH = 2
_ATTR_CTL_TSYNC = 4
_ATTR_CTL_OPTIMIZE, _BINARY_TREE = 8, 2
_CMP_MASKED_EQ = 7
_UNKNOWN_NAME = -1


class Argument(NamedTuple):
    """This condition holds if the argument at `position`, masked with `mask`, equals `value`."""

    position: int
    value: int
    mask: int = 0xFFFFFFFF


class Call(NamedTuple):
    """This names a system call to allow, if all the conditions on its arguments hold."""

    name: str
    arguments: tuple[Argument, ...] = ()
    error: int = 0
    """If set, the call fails with this errno instead."""
    notify: bool = False
    """If set, whoever holds the filter's listener answers the call instead."""


class _Comparison(ctypes.Structure):
    """This is libseccomp's `struct scmp_arg_cmp`."""

    _fields_ = (
        ("arg", ctypes.c_uint),
        ("op", ctypes.c_int),
        ("datum_a", ctypes.c_uint64),
        ("datum_b", ctypes.c_uint64),
    )


@functools.cache
def library() -> ctypes.CDLL:
    """Load libseccomp. Raises OSError if it is not installed."""
    loaded = ctypes.CDLL("libseccomp.so.2")
    loaded.seccomp_init.restype = ctypes.c_void_p
    return loaded


def call_number(name: str) -> int:
    """Return a system call's number on this architecture, which is negative if it has none."""
    return int(library().seccomp_syscall_resolve_name(name.encode()))


def is_known(name: str) -> bool:
    """Say whether this libseccomp has heard of a system call. An old one lacks the newest."""
    return call_number(name) != _UNKNOWN_NAME


def allow_only(calls: Iterable[Call]) -> None:
    """Allow only `calls` from now on. Raises OSError if the filter is not in force."""
    with _filter(calls) as act:
        act("seccomp_attr_set", _ATTR_CTL_TSYNC, 1)
        act("seccomp_load")


def compile_filter(calls: Iterable[Call], *, allows_others: bool = False) -> bytes:
    """Return the BPF program that allows only `calls`, for another process to load."""
    with _filter(calls, allows_others) as act, closing_fd(os.memfd_create("filter")) as fd:
        act("seccomp_export_bpf", fd)
        return os.pread(fd, os.fstat(fd).st_size, 0)


@contextlib.contextmanager
def _filter(calls: Iterable[Call], allows_others: bool = False) -> Iterator[Callable[..., None]]:
    """Build a filter, and yield a function that calls libseccomp on it.

    Calls that are not listed fail with ENOSYS, and a foreign ABI kills the process. A name that
    this architecture has no call for is left out.
    """
    lib = library()
    context = ctypes.c_void_p(
        lib.seccomp_init(_ACT_ALLOW if allows_others else _ACT_ERRNO | errno.ENOSYS)
    )

    def act(function: str, *arguments: object) -> None:
        if (result := getattr(lib, function)(context, *arguments)) < 0:
            raise OSError(-result, f"{function}: {os.strerror(-result)}")

    try:
        act("seccomp_attr_set", _ATTR_ACT_BADARCH, ctypes.c_uint32(_ACT_KILL_PROCESS))
        # As a tree, the filter takes a few comparisons instead of one for each call in the list.
        act("seccomp_attr_set", _ATTR_CTL_OPTIMIZE, _BINARY_TREE)
        for name, arguments, error, notify in calls:
            if (number := call_number(name)) == _UNKNOWN_NAME:
                raise OSError(errno.EINVAL, f"libseccomp does not know the system call {name}")
            if number >= 0:
                tests = [
                    _Comparison(at, _CMP_MASKED_EQ, mask, value) for at, value, mask in arguments
                ]
                array = (_Comparison * len(tests))(*tests)
                action = _ACT_ERRNO | error if error else _ACT_NOTIFY if notify else _ACT_ALLOW
                act("seccomp_rule_add_array", action, number, len(tests), array)
        yield act
    finally:
        lib.seccomp_release(context)
