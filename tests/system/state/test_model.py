"""Random histories of every operation, against a model in which a disk is a dictionary."""

from dataclasses import dataclass, field

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from tests.support.api import DRIVES, EXTRAS, SNAPSHOTS, refusal
from tests.support.server import scaled
from tests.system.state.conftest import clear

KEPT_VERSIONS = 3
MODES = {
    "write": {},
    "discard": {"discard": True},
    "keep": {"keepPaths": ["a"]},
    "read": {"mode": "snapshot"},
}
picks = st.integers(0, 20)
names = st.sampled_from("abc")
modes = st.sampled_from([None, "write", *MODES])


@dataclass
class Sandbox:
    box: object
    persistent: bool
    mode: str | None
    snapshot: str | None
    disk: dict | None = None
    """None while it is stopped."""
    drive: dict = field(default_factory=dict)


def files_in(box, directory):
    listing = box.sh(f'for f in {directory}/?; do [ ! -f $f ] || echo "${{f##*/}} $(cat $f)"; done')
    return dict(line.split() for line in listing.splitlines())


class Machine(RuleBasedStateMachine):
    def __init__(self, server):
        super().__init__()
        self.server, self.api = server, server.api
        self.sandboxes, self.snapshots, self.brief, self.versions = [], {}, set(), []
        self.writes = 0
        self.trimmed = set()
        self.volumes = []
        """For each version, the number of the one that first held its files."""
        self.api.drive("d", keepVersions=KEPT_VERSIONS)

    def teardown(self):
        try:
            for sandbox in self.running:
                self.check(sandbox)
        finally:
            clear(self.server)

    @property
    def running(self):
        return [each for each in self.sandboxes if each.disk is not None]

    @property
    def holder(self):
        return next((each for each in self.running if each.mode not in (None, "read")), None)

    def check(self, sandbox):
        assert files_in(sandbox.box, "/tmp") == sandbox.disk
        assert files_in(sandbox.box, "/d") == sandbox.drive

    def obstacles(self, snapshot, mode):
        readable = self.versions or (self.holder and self.holder.mode == "write")
        found = {
            "snapshot_not_found": snapshot and snapshot not in self.snapshots,
            "drive_not_initialized": mode == "read" and not readable,
            "drive_attached": mode not in (None, "read") and self.holder,
        }
        return [code for code, applies in found.items() if applies]

    def boot(self, sandbox, call):
        if codes := self.obstacles(sandbox.snapshot, sandbox.mode):
            assert refusal(call).code in codes
            return False
        sandbox.box, holder = call(), self.holder
        seen = holder.drive if holder and holder.mode == "write" else ([{}, *self.versions])[-1]
        sandbox.drive = dict(seen) if sandbox.mode else {}
        sandbox.disk = dict(self.snapshots.get(sandbox.snapshot, {}))
        self.check(sandbox)
        return True

    def add(self, call, snapshot, mode, persistent, **body):
        mounts = {"/d": {"drive": "d", **MODES[mode]}} if mode else {}
        sandbox = Sandbox(None, persistent, mode, snapshot)
        body["keepLastSnapshots"] = None  # All are kept.
        if self.boot(sandbox, lambda: call(mounts=mounts, persistent=persistent, **body)):
            self.sandboxes.append(sandbox)

    def trim(self):
        """The latest versions stay, and so does the newest with each of the latest contents."""
        newest = {volume: number for number, volume in enumerate(self.volumes, 1)}
        stays = sorted(newest.values())[-KEPT_VERSIONS:]
        older = range(1, len(self.versions) - KEPT_VERSIONS + 1)
        self.trimmed |= {number for number in older if number not in stays}

    def saved(self, sandbox, snapshot_id):
        self.snapshots[snapshot_id], sandbox.snapshot = dict(sandbox.disk), snapshot_id

    def ended(self, sandbox):
        if sandbox.mode in ("write", "keep"):
            latest, files = ([{}, *self.versions])[-1], sandbox.drive
            if sandbox.mode == "keep":
                others = {k: v for k, v in latest.items() if k != "a"}
                files = others | {k: v for k, v in files.items() if k == "a"}
            if files != latest or not self.versions:
                self.versions.append(files)
                self.volumes.append(len(self.versions))
                self.trim()
        sandbox.disk = None
        assert self.api.get(f"{DRIVES}/d")["drive"]["version"] == len(self.versions)

    @precondition(lambda self: len(self.sandboxes) < 4)
    @rule(mode=modes, persistent=st.booleans())
    def create(self, mode, persistent):
        self.add(self.api.create, None, mode, persistent)

    @precondition(lambda self: self.snapshots and len(self.sandboxes) < 6)
    @rule(pick=picks, mode=modes)
    def create_from_snapshot(self, pick, mode):
        snapshot = choose([*self.snapshots], pick)
        source = {"type": "snapshot", "snapshotId": snapshot}
        self.add(self.api.create, snapshot, mode, True, source=source)

    @precondition(lambda self: 0 < len(self.sandboxes) < 6)
    @rule(pick=picks, mode=modes)
    def fork(self, pick, mode):
        source = choose(self.sandboxes, pick)
        self.add(source.box.fork, source.snapshot, mode, True)

    @precondition(lambda self: self.running)
    @rule(pick=picks, name=names, gone=names)
    def write(self, pick, name, gone):
        sandbox, self.writes = choose(self.running, pick), self.writes + 1
        for directory, files in (("/tmp", sandbox.disk), ("/d", sandbox.drive)):
            if directory == "/tmp" or sandbox is self.holder:
                sandbox.box.sh(f"rm -f {directory}/{gone}; echo {self.writes} > {directory}/{name}")
                files.pop(gone, None)
                files[name] = str(self.writes)

    @precondition(lambda self: self.running)
    @rule(pick=picks)
    def stop(self, pick):
        sandbox = choose(self.running, pick)
        self.check(sandbox)
        answer = sandbox.box.stop()
        assert ("snapshot" in answer) == sandbox.persistent
        if sandbox.persistent:
            self.saved(sandbox, answer["snapshot"]["id"])
        self.ended(sandbox)

    @precondition(lambda self: len(self.running) < len(self.sandboxes))
    @rule(pick=picks)
    def resume(self, pick):
        sandbox = choose([each for each in self.sandboxes if each.disk is None], pick)
        if sandbox.snapshot:
            self.boot(sandbox, sandbox.box.resume)
        else:
            assert refusal(sandbox.box.resume).code == "snapshot_not_found"

    @precondition(lambda self: self.running)
    @rule(pick=picks, stop=st.booleans(), brief=st.booleans())
    def snapshot(self, pick, stop, brief):
        sandbox = choose(self.running, pick)
        self.saved(sandbox, sandbox.box.snapshot(stop=stop, expiration=int(brief))["id"])
        if brief:
            self.brief.add(sandbox.snapshot)
        if stop:
            self.ended(sandbox)

    @precondition(lambda self: self.sandboxes)
    @rule(pick=picks)
    def delete(self, pick):
        sandbox = self.sandboxes.pop(pick % len(self.sandboxes))
        sandbox.box.delete()
        if sandbox.disk is not None:
            self.ended(sandbox)

    @precondition(lambda self: self.snapshots)
    @rule(pick=picks)
    def delete_snapshot(self, pick):
        snapshot = choose([*self.snapshots], pick)
        self.api.delete(f"{SNAPSHOTS}/{snapshot}")
        del self.snapshots[snapshot]

    @precondition(lambda self: self.versions and not self.holder)
    @rule(pick=picks)
    def restore(self, pick):
        number, restore = pick % len(self.versions) + 1, f"{EXTRAS}/drives/d/restore"
        if number not in self.trimmed:
            self.api.post(restore, {"version": number})
            self.versions.append(self.versions[number - 1])
            self.volumes.append(self.volumes[number - 1])
            self.trim()
        else:
            assert refusal(self.api.post, restore, {"version": number}).status == 404

    @precondition(lambda self: self.snapshots)
    @rule()
    def gc(self):
        removed = {each["name"] for each in self.api.post(f"{EXTRAS}/gc")["removed"]}
        assert removed == self.brief & self.snapshots.keys()
        self.snapshots = {k: v for k, v in self.snapshots.items() if k not in removed}


def choose(items, pick):
    return items[pick % len(items)]


def test_any_history_matches_the_model(site):
    # Shrinking would replay histories on real sandboxes for many minutes.
    examples, steps = scaled((12, 40), microvm=(3, 20))
    options = settings(max_examples=examples, stateful_step_count=steps, phases=[Phase.generate])
    run_state_machine_as_test(lambda: Machine(site), settings=options)
