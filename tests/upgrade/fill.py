"""Fills a home with one of everything, and prints what the tests cannot know beforehand.

An earlier release's Python runs this, in the directory that the archives go to. So it may use only
what every release documents.
"""

import json

from pinfold import Drive, Images, Mount, NetworkPolicy, Sandbox, Secret, Tokens

VARIABLE = "variable-hunter2"
ARGUMENT = "argument-hunter2"
BROKERED = "brokered-hunter2"
IMAGE = "tools"
# It prints before the upgrade, during it, and after it has been given a line.
JOB = "echo before; until [ -e go ]; do echo -n .; sleep .05; done; read line; echo $line; exit 7"


def sh(sandbox, script, **options):
    return sandbox.run(script, shell=True, check=True, **options).stdout_text


def fill_drives():
    data = Drive.get_or_create("data", max_size="1G", keep_versions=7)
    for script in ("echo one > n; seq 50000 > big; ln -s n link; chmod 640 n", "echo two > n"):
        with Sandbox.create(image=IMAGE, mounts={"/d": data}) as writer:
            sh(writer, script, cwd="/d")
    data.fork("branch", version=1)
    data.export("drive.pinfold")
    Drive.get_or_create("live")


def fill_team():
    """Make a stopped sandbox that has users, variables, a secret, a mount and a history."""
    team = Sandbox.create(
        "team",
        image=IMAGE,
        timeout="17m",
        env={"KEY": VARIABLE},
        tags={"kind": "team"},
        mounts={"/d": Mount("data", read_only=True)},
        network=NetworkPolicy(domains=["app.test"]),
        secrets=[Secret.header("api.test", "Authorization", BROKERED)],
    )
    team.users.create("coder", memory="64M")
    team.users.create("reviewer")
    team.groups.create("code")
    team.groups.add_member("code", "coder")
    team.groups.add_member("code", "reviewer", read_only=True)
    sh(team.as_user("coder"), "echo draft > /shared/code/main")
    command = team.start(["sh", "-c", "seq 100000; echo oops >&2; exit 3", ARGUMENT])
    command.wait()
    team.stop()
    return {"session": command.info.session_id, "command": command.id}


def fill_snapshots():
    closed = Sandbox.create("closed", image=IMAGE, network=NetworkPolicy.deny_all())
    sh(closed, "echo first > note; rm /bin/yes", sudo=True)
    taken = closed.snapshot()
    taken.export("snapshot.pinfold")
    brief = closed.snapshot(expiration="3d")
    sh(closed, "echo second > note", sudo=True)
    closed.stop()
    monthly = Sandbox.create("monthly", image=IMAGE, snapshot_expiration="30d")
    asked = monthly.snapshot(stop=True)
    return {"taken": taken.id, "brief": brief.id, "asked": asked.id}


def fill_running():
    running = Sandbox.create(
        "running",
        image=IMAGE,
        env={"KEY": VARIABLE},
        ports=[8000],
        mounts={"/d": Drive.get("live")},
        network=NetworkPolicy(domains=["app.test"]),
        secrets=[Secret.header("api.test", "Authorization", BROKERED)],
    )
    sh(running, "echo unsaved > note; echo uncommitted > /d/note; echo page > index.html")
    running.start(["httpd", "-f", "-p", "8000"])
    terminal = running.terminals.start(["sh"], name="shell")
    terminal.write("kept=in-memory; echo on-$((6 * 7))\r")
    job = running.start(["sh", "-c", JOB], open_stdin=True)
    return {"job": job.id, "preview": running.url(8000)}


def fill_tokens():
    revoked = Tokens.create("revoked")
    Tokens.revoke(revoked.info.id)
    return {
        "revoked": revoked.secret,
        "other": Tokens.create("other", project="other", jwt=True).secret,
        "reader": Tokens.create("reader", read_only=True).secret,
        "coder": Tokens.create("coder", sandbox="team", user="coder").secret,
    }


if __name__ == "__main__":
    Images.import_archive("image.tar", name=IMAGE)
    fill_drives()
    print(json.dumps(fill_team() | fill_snapshots() | fill_running() | fill_tokens()))
