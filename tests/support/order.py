"""Runs the longest files first and the unit tests last, so that all workers finish together."""

import pytest

LONGEST = (
    # On a new machine this builds the images, while the next ones need none.
    "docs/test_samples.py",
    "system/state/test_kills.py",
    "system/dashboard/test_in_chromium.py",
    "system/state/test_recovery.py",
    "system/state/test_model.py",
    "system/state/test_drives.py",
    "system/state/test_snapshots.py",
    "system/load/test_hogs.py",
    "system/engines/test_microvm.py",
    "upgrade/test_stored_data.py",
    "system/panes/test_workflow.py",
    "system/vercel/test_js.py",
    "system/vercel/test_later_clients.py",
    "system/vercel/test_python.py",
    "system/output/test_owed.py",
    "system/operations/test_backup.py",
    "system/operations/test_unresponsive.py",
)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def rank(item):
        path = item.nodeid.removeprefix("tests/").partition("::")[0]
        return LONGEST.index(path) if path in LONGEST else len(LONGEST) + path.startswith("unit/")

    if hasattr(config, "workerinput"):
        items.sort(key=rank)
