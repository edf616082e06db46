"""Removes a tree of any shape."""

import os

from pinfold.host.trees.jobs.cursor import Cursor


def empty_tree(root: str) -> None:
    with Cursor(root) as cursor:
        _empty(cursor)


def remove_entry(cursor: Cursor, name: str) -> None:
    """Remove whatever has this name in the cursor's directory, if anything does."""
    try:
        os.unlink(name, dir_fd=cursor.fd)
    except FileNotFoundError:
        pass
    except IsADirectoryError:
        cursor.enter(name)
        _empty(cursor)
        cursor.leave()
        os.rmdir(name, dir_fd=cursor.fd)


def _empty(cursor: Cursor) -> None:
    pending = [os.listdir(cursor.fd)]
    while pending:
        if not pending[-1]:
            pending.pop()
            if pending:
                emptied = cursor.leave()
                os.rmdir(emptied, dir_fd=cursor.fd)
            continue
        name = pending[-1].pop()
        try:
            os.unlink(name, dir_fd=cursor.fd)
        except IsADirectoryError:
            cursor.enter(name)
            pending.append(os.listdir(cursor.fd))
