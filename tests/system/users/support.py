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
