"""Sets up users and a team in a sandbox, and checks what each may do."""

import pytest

import pinfold

CHANGES = (
    "rm -f src/theirs",
    "touch src/new",
    "echo >> src/own",
    "chmod 777 src",
    "chmod 666 src/own",
    "mv src/own src/moved",
)


def sh(sandbox, script, **options):
    return sandbox.run(["sh", "-ec", script], check=True, **options).stdout_text


def denied(sandbox, script):
    result = sandbox.run(["sh", "-ec", script])
    refusals = ("Permission denied", "not permitted", "Read-only")
    return result.exit_code != 0 and any(each in result.stderr_text for each in refusals)


def add_users(sandbox, *names, **options):
    return [sandbox.as_user(sandbox.users.create(name, **options).name) for name in names]


def add_team(sandbox, *members, readers=(), **options):
    group = sandbox.groups.create("team", **options)
    for name in (*members, *readers):
        sandbox.groups.add_member("team", name, read_only=name in readers)
    return group.path


def work_together(sandbox, **options):
    coder, rev = add_users(sandbox, "coder", "rev")
    team = add_team(sandbox, "coder", "rev", **options)
    sh(rev, "mkdir src; echo rev > src/own", cwd=team)
    sh(coder, "echo coder > src/theirs", cwd=team)
    return team


def assert_only_reads(sandbox, team):
    rev = sandbox.as_user("rev")
    with pytest.raises(pinfold.InvalidRequestError, match="Permission denied"):
        rev.files.remove(f"{team}/src/theirs")
    for script in CHANGES:
        assert denied(rev, f"cd {team}; {script}"), script
    assert sh(rev, "cat src/own src/theirs", cwd=team) == "rev\ncoder\n"
