"""Whatever is done on one side, the other can be made the same."""

import inspect
import os
import random
import shutil

import pytest

from tests.support.projects import as_it_travels, exactly


def edit_at_random(top, seed):
    """Runs here and in the sandbox. With so few names, files and directories trade places."""
    chance = random.Random(seed)
    names = ["a", "b c", "é", "-n\n*", "\udcff"]

    def clear(path):
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        elif os.path.lexists(path):
            os.unlink(path)

    for _ in range(14):
        path = top
        for name in chance.choices(names, k=chance.randint(1, 3)):
            if os.path.islink(path) or not os.path.isdir(path):
                clear(path)
                os.mkdir(path)
            path = os.path.join(path, name)
        action = chance.choice(["write", "write", "write", "append", "chmod", "link", "move", "rm"])
        is_file = os.path.isfile(path) and not os.path.islink(path)
        if action == "chmod" and is_file:
            os.chmod(path, os.stat(path).st_mode ^ 0o111)
        elif action == "move" and is_file:
            clear(path + "2")
            os.rename(path, path + "2")
        else:
            if not (action == "append" and is_file):
                clear(path)
            if action == "link":
                os.symlink(chance.choice([*names, "..", "/nowhere"]), path)
            elif action != "rm":
                with open(path, "ab") as file:
                    lines = b"".join(b"%d\r\n" % chance.randrange(99) for _ in range(30))
                    file.write(chance.choice([b"", lines, lines, chance.randbytes(70_000)]))


PROGRAM = f"""import os, random, shutil, sys
{inspect.getsource(edit_at_random)}
edit_at_random(".", sys.argv[1])"""
QUICK = (24, 30)
SEEDS = [pytest.param(seed, marks=() if seed in QUICK else pytest.mark.slow) for seed in range(40)]


@pytest.mark.parametrize("seed", SEEDS)
def test_upload_edits_apply_undo_and_sync_agree(start, root, seed):
    root.mkdir()
    edit_at_random(str(root), seed)
    pane = start()
    assert pane.files() == as_it_travels(root)
    for turn in range(2):
        before = exactly(root)
        pane.sh('python -c "$1" "$2"', PROGRAM, f"sandbox {seed} {turn}")
        changes = pane.changes()
        assert sum(line.startswith("+") for line in pane.link.diff(changes)) >= changes.insertions
        assert pane.link.apply(changes).result == "applied"
        assert as_it_travels(root) == pane.files()
        assert pane.link.undo().result == "applied"
        assert exactly(root) == before
        pane.link.apply(changes)
        edit_at_random(str(root), f"local {seed} {turn}")
        assert pane.sync().result == "applied"
        assert pane.files() == as_it_travels(root)
        assert not pane.changes()
