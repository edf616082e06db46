"""OpenSSH's own clients, run by an ordinary user against a server that is behind TLS."""

import asyncio
import os
import shlex
import socket
import subprocess

import pytest

import pinfold
from tests.support.api import EXTRAS
from tests.support.server import eventually, scaled
from tests.system.ssh.conftest import URL


def sh(sandbox, script, **options):
    return sandbox.run(["sh", "-ec", script], check=True, **options).stdout_text


def with_token(remote, **grant):
    return {"PINFOLD_URL": URL, "PINFOLD_TOKEN": remote.mint(**grant)}


def connections(sandbox):
    return int(sh(sandbox, "ls /dev/sshd/ | grep -c ^login- || :", sudo=True))


def test_a_command_gets_its_streams_its_exit_code_and_a_terminal_if_asked(laptop, host):
    done = laptop.run(
        f"ssh {host} 'cat; id -un; pwd; echo no >&2; tty; exit 7'", stdin="a\n", exits=7
    )
    assert (done.stdout, done.stderr) == ("a\napp\n/home/app\nnot a tty\n", "no\n")
    typed = "echo $((6 * 7))$TERM$(tty)$USER; exit 3\n"
    shown = laptop.run(f"ssh -tt {host}", stdin=typed, exits=3, env={"TERM": "vt100"}).stdout
    assert "42vt100/dev/pts/0app" in shown


def test_pinfold_ssh_needs_no_configuration_and_reads_none(laptop, sandbox):
    laptop.write(".ssh/config", "nonsense\n")
    script, env = f"$PINFOLD ssh {sandbox.name}", {"PINFOLD_CA_FILE": "ca%h.crt"}
    done = laptop.run(f"{script} -u root -t -- 'id -u; tty; exit 9'", exits=9, env=env)
    assert done.stdout == "0\n/dev/pts/0\n"
    assert "There is no sandbox" in laptop.refusal(f"{script}-not", env=env)
    assert "name is empty" in laptop.refusal(f"{script} -u '' id", env=env)


def test_pinfold_ssh_takes_a_destination_as_ssh_does(laptop, sandbox, host):
    script = f"$PINFOLD ssh {host} whoami; $PINFOLD ssh root@{sandbox.name} whoami"
    assert laptop(script, env={"PINFOLD_CA_FILE": "ca%h.crt"}) == "app\nroot\n"


def test_the_sandboxs_variables_arrive_whatever_they_hold(laptop, new):
    odd = "two\nlines, 'quotes' \"too\" $HOME `id` \\ %h é"
    large = {f"LARGE{n}": "x" * 100_000 for n in range(4)}
    sandbox = new(env={"ODD": odd, "LD_PRELOAD": "/none", **large})
    script = f"ssh {sandbox.name}.pinfold env"
    seen = laptop(script)
    assert f"ODD={odd}\n" in seen
    assert set(sandbox.run(["env"]).stdout_text.splitlines()) <= set(seen.splitlines())
    assert "NSS_WRAPPER" not in seen
    assert "LD_LIBRARY_PATH" not in seen
    sandbox.update(env={"ODD": "changed"}, persistent=True)
    sandbox.stop()
    assert "ODD=changed\n" in laptop(script)


def test_scp_sftp_rsync_and_git_work(laptop, new, tools_image):
    host = f"{new(image=tools_image).name}.pinfold"
    laptop(f"""
        mkdir -p copies/tree; cd copies; head -c 5M /dev/urandom > tree/large
        scp tree/large {host}:sent; scp -O {host}:sent back; cmp tree/large back
        echo 'get sent fetched' | sftp -b - {host} >/dev/null; cmp tree/large fetched
        rsync -a tree {host}:; rsync -a {host}:tree/ again; diff -r tree again
        ssh {host} git -c init.defaultBranch=main init -q --bare --template= app.git
        git init -q -b main app; cp tree/large app; cd app; git add .
        git -c user.name=A -c user.email=a@example.com commit -qm Start
        git push -q {host}:app.git main; git clone -q ssh://{host}/~/app.git ../clone
        cmp large ../clone/large
    """)


def test_an_editor_starts_its_server_from_stdin_and_reaches_it_through_socks(laptop, host):
    script = "echo inside > index.html; httpd -p 127.0.0.1:3000; echo up\n"
    with laptop.start(f"exec ssh -T -D 4003 -o ConnectTimeout=60 {host} sh") as ssh:
        print(script, file=ssh.stdin, flush=True)
        assert ssh.stdout.readline() == "up\n"
        assert laptop("curl -s --socks5-hostname 127.0.0.1:4003 localhost:3000") == "inside\n"
        assert ssh.communicate() == ("", "")
    assert laptop(f"ssh {host} wget -qO- 127.0.0.1:3000") == "inside\n"


def test_one_master_carries_sessions_and_every_kind_of_forwarded_port(laptop, sandbox, host):
    sandbox.files.write("site/index.html", "inside\n")
    sh(sandbox, "httpd -p 127.0.0.1:3000 -h site")
    laptop.write("index.html", "outside\n")
    ssh = f"ssh -o ControlPath=/tmp/{sandbox.name}.socket"
    said = laptop(f"""
        busybox httpd -f -p 127.0.0.1:4001 & trap 'kill $!' EXIT
        {ssh} -MNf -o ExitOnForwardFailure=yes -L 4000:localhost:3000 -D 4002 \\
            -R 5000:127.0.0.1:4001 {host} >/dev/null 2>&1
        curl -s http://127.0.0.1:4000
        curl -s --socks5-hostname 127.0.0.1:4002 http://localhost:3000
        curl -s -o /dev/null --retry 30 --retry-connrefused http://127.0.0.1:4001
        {ssh} -o ProxyCommand=false {host} wget -qO- http://127.0.0.1:5000
        {ssh} -O exit {host} 2>/dev/null
    """)
    assert said == "inside\ninside\noutside\n"


@pytest.mark.parametrize(
    ("user", "passwd", "expected"),
    [
        ("root", "root:!:0:0::/root:/bin/sh\n", "0 /root"),
        ("1234", "root:x:0:0::/root:/bin/sh\n", "1234 /"),
        ("app", ":x:7:7:::\napp:x:1000:1000::/home/app:/sbin/nologin\n", "1000 /home/app"),
    ],
    ids=["locked", "unlisted", "without a shell"],
)
def test_any_images_user_can_log_in(laptop, new, add_image, user, passwd, expected):
    files = {"etc/passwd": passwd, "etc/shadow": "root:!::0:::::\n", "etc/group": "tty:x:9:\n"}
    host = f"{new(image=add_image(user=user, files=files)).name}.pinfold"
    assert laptop(f"ssh -tt {host} 'echo $(id -u) $PWD'").strip() == expected


def test_a_token_gets_its_scope_and_no_more(remote, laptop, new, sandbox, host):
    sandbox.users.create("coder", processes=20)
    sandbox.users.create("other")
    assert laptop(f"ssh other@{host} id -un; ssh root@{host} id -un") == "other\nroot\n"
    assert "no user 'nobody'" in laptop.refusal(f"ssh nobody@{host} true")
    for grant in ({"readOnly": True}, {"sandbox": new("-b").name}):
        assert "This token is" in laptop.refusal(
            f"ssh {host} true", env=with_token(remote, **grant)
        )
    elsewhere = with_token(remote, project="other")
    assert "There is no sandbox" in laptop.refusal(f"ssh {host} true", env=elsewhere)

    env = with_token(remote, sandbox=sandbox.name, user="coder")
    script = "id -Gn; grep NoNewPrivs /proc/self/status; echo $TMPDIR; cat /proc/self/cgroup"
    groups, barred, temporary, *cgroups = laptop(f"ssh {host} '{script}'", env=env).splitlines()
    assert (groups, barred, temporary) == ("coder", "NoNewPrivs:\t1", "/home/coder/.tmp")
    assert any("/user-" in each for each in cgroups)
    # The API is asked for the token's own user, and sshd for another.
    proxy = f"{laptop.pinfold} ssh-proxy {sandbox.name}"
    for other in ("root", "app", "other"):
        assert "acts only as the user 'coder'" in laptop.refusal(f"ssh {other}@{host} id", env=env)
        sly = f"PINFOLD_CA_FILE=ca%h.crt ssh -o ProxyCommand='{proxy}' {other}@{host} id"
        assert "Permission denied" in laptop.refusal(sly, env=env)


def test_a_connection_is_audited_stores_no_output_and_ends_with_its_token(
    remote, laptop, sandbox, host
):
    def spooled():
        return {name for _, _, names in os.walk(remote.home / "output") for name in names}

    made, before = remote.api.post(f"{EXTRAS}/tokens", {}), spooled()
    env = {"PINFOLD_URL": URL, "PINFOLD_TOKEN": made["secret"]}
    with laptop.connected(f"exec ssh {host} 'echo up; cat'", env=env) as ssh:
        assert list(sandbox.commands()) == []
        assert spooled() <= before
        assert "LISTEN" not in sh(sandbox, "netstat -ltn")
        remote.api.delete(f"{EXTRAS}/tokens/{made['token']['id']}")
        assert ssh.wait() == 255
    found = eventually(
        lambda: remote.api.get(f"{EXTRAS}/audit", subject=made["token"]["id"])["entries"]
    )
    assert [(each["action"], each["target"]) for each in found] == [("ssh.connect", sandbox.name)]


def test_it_wakes_a_sandbox_and_leaves_nothing_in_its_files(laptop, new):
    sandbox = new(persistent=True)
    host, files = f"{sandbox.name}.pinfold", "find / -xdev | sort"
    before = sh(sandbox, files, sudo=True)
    sandbox.stop()
    with laptop.connected(f"exec ssh root@{host} 'echo up; cat'") as ssh:
        fork = sandbox.fork(f"{sandbox.name}-fork")
        assert sh(fork, files, sudo=True) == before
        sh(fork, "test ! -e /dev/sshd")
        sandbox.delete()
        assert ssh.wait() == 255
    new()
    assert laptop(f"ssh {fork.name}.pinfold hostname; ssh {host} true").strip() == fork.name
    assert [each.name for each in (laptop.home / ".ssh").iterdir()] == ["config"]


def test_it_keeps_the_sandbox_alive_unless_the_token_may_not(remote, laptop, new):
    sandbox = new(timeout=scaled(50, microvm=59))
    host, deadline = f"{sandbox.name}.pinfold", sandbox.info.expires_at
    sandbox.users.create("coder")
    env = with_token(remote, sandbox=sandbox.name, user="coder")
    with laptop.connected(f"exec ssh {host} 'sleep 1.5; echo up; cat'", env=env):
        assert sandbox.refresh().expires_at == deadline
    with laptop.connected(f"exec ssh {host} 'echo up; cat'"):
        eventually(lambda: sandbox.refresh().expires_at > deadline)


@pytest.mark.parametrize(
    "ending",
    [
        "logout",
        "killed client",
        "killed server",
        pytest.param("stuck sshd", marks=pytest.mark.slow),
    ],
)
def test_what_a_login_leaves_running_runs_on(remote, laptop, client, sandbox, host, ending):
    daemon = 'setsid sh -c "touch left; exec sleep 4321" </dev/null >/dev/null 2>&1'
    script = f"{daemon} & until [ -e left ]; do usleep 10000; done; echo up; exec cat"
    with laptop.connected(f"exec ssh -tt {host} '{script}'") as ssh:
        if ending == "logout":
            ssh.communicate("\x04")
        elif ending == "stuck sshd":
            sh(sandbox, "kill -STOP $(ps | awk '/[s]shd/ {print $1}')")
        elif ending == "killed server":
            remote.kill()
            assert ssh.wait() == 255
            remote.start()
    eventually(lambda: connections(sandbox) == 0)
    eventually(lambda: not {"cat", "sshd-session:"} & set(sh(sandbox, "ps -o args").split()))
    eventually(lambda: "sleep 4321" in sh(sandbox, "ps -o args"))


def test_a_client_that_leaves_at_once_leaves_nothing(remote, laptop, sandbox, host):
    with socket.create_connection(("127.0.0.1", int(remote.url.rpartition(":")[2]))) as hasty:
        hasty.sendall(
            f"GET {EXTRAS}/sessions/{sandbox.info.session_id}/ssh HTTP/1.1\r\nHost: a\r\n"
            f"Authorization: Bearer {remote.token}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
            f"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {'A' * 22}==\r\n\r\n".encode()
        )
    laptop(f"ssh {host} true")
    eventually(lambda: connections(sandbox) == 0)
    assert "Traceback" not in remote.log()


@pytest.mark.parametrize("emptied", ["/dev/shm", "/dev/sshd/"])
def test_no_user_can_plant_a_file_for_roots_sshd(laptop, sandbox, host, emptied):
    sandbox.users.create("mallory")
    with laptop.connected(f"exec ssh root@{host} 'echo up; cat'"):
        place = sh(sandbox, "realpath /dev/sshd").strip()
        sh(sandbox, f"rm -rf $(realpath {emptied})/* /dev/shm/.[!.]*", sudo=True)
        trap = f"mkdir -p {place} && touch {place}/libc.so.6 && echo planted || :"
        assert sh(sandbox.as_user("mallory"), trap) == ""
    assert laptop(f"ssh root@{host} id -u") == "0\n"


def test_a_full_dev_shm_does_not_keep_ssh_out(laptop, new):
    sandbox = new(memory=scaled("128M", microvm="256M"))
    sh(sandbox, "cat /dev/zero > /dev/shm/full || :")
    laptop(f"ssh {sandbox.name}.pinfold true")


def test_a_full_dev_is_named_as_the_cause(laptop, new):
    sandbox = new(memory="256M")
    fill = "head -c 5000000 /dev/zero > /dev/room; cat /dev/zero > /dev/big || rm /dev/room"
    sh(sandbox, fill, sudo=True)
    assert "/dev, which is full" in laptop.refusal(f"ssh {sandbox.name}.pinfold true")
    sh(sandbox, "rm /dev/big; test ! -e /dev/sshd", sudo=True)
    laptop(f"ssh {sandbox.name}.pinfold true")


def test_a_reader_that_stalls_holds_the_sender_back(remote, laptop, sandbox, host):
    """Each would take a gigabyte, if anything on the way buffered it."""
    flood = "dd if=/dev/zero bs=1M count=1024 2>/dev/null"
    with laptop.connected(f"exec ssh {host} 'echo up; {flood}'"):
        eventually(lambda: sandbox.run(["pidof", "dd"]).stdout_text)
        written = "awk '/wchar/ {print $2}' /proc/$(pidof dd)/io"
        seen = [None]
        eventually(
            lambda: seen.append(sh(sandbox, f"sleep 0.5; {written}")) or seen[-1] == seen[-2]
        )
        assert int(seen[-1]) < 32 << 20


@pytest.mark.slow
def test_a_gigabyte_passes_each_way_in_bounded_memory(remote, laptop, sandbox, host):
    def peak_kib():
        return int(open(f"/proc/{remote.pid}/status").read().partition("VmHWM:")[2].split()[0])

    laptop(f"ssh {host} true")
    before, size = peak_kib(), scaled("1G", microvm="64M")
    laptop(f"""
        head -c {size} /dev/urandom > large; scp large {host}:; scp {host}:large back
        cmp large back; rm large back
    """)
    assert peak_kib() - before < 32 << 10


def test_the_sandbox_gets_no_agent_even_if_every_host_should(laptop, host):
    everywhere = "Host *\n ForwardAgent yes\n ForwardX11 yes\n PasswordAuthentication yes\n"
    script = f"ssh-agent ssh {{}} {host} 'echo \"agent=$SSH_AUTH_SOCK\"'"
    laptop.write(".ssh/config", laptop.block + everywhere + " GSSAPIDelegateCredentials yes\n")
    assert laptop(script.format("")) == "agent=\n"
    settings = set(laptop(f"ssh -TG {host}").splitlines())
    off = "forwardx11 gssapidelegatecredentials passwordauthentication kbdinteractiveauthentication"
    assert {f"{name} no" for name in off.split()} <= settings
    assert "agent=/" in laptop(script.format("-A -o IdentityAgent=SSH_AUTH_SOCK"))

    # An earlier rule wins, and the check sees only the usual file.
    laptop.write("other", everywhere + laptop.block)
    assert laptop(script.format("-F other")) == "agent=\n"
    assert "numberofpasswordprompts 0" in laptop(f"ssh -F other -TG {host}")


@pytest.mark.parametrize(
    "rule",
    ["ForwardAgent yes", "ForwardX11 yes", "GSSAPIDelegateCredentials yes", "RemoteForward 9 a:9"],
)
def test_a_rule_that_the_block_cannot_override_stops_the_connection(laptop, host, rule):
    laptop.write(".ssh/config", f"Host *\n {rule}\n{laptop.block}")
    assert f"has {rule.split()[0]} for every host" in laptop.refusal(f"ssh {host} true")
    laptop.write(".ssh/config", f"Host * !*.pinfold\n {rule}\n{laptop.block}")
    laptop(f"ssh {host} true")


def test_names_stay_text(laptop, host):
    """Newer clients refuse such names on their command line, but not in a file or a URL's user."""
    for name in ("x'$(>caught)'", "$(>caught)", "`>caught`", "--help"):
        quoted = name.replace("'", "\\'")
        laptop.write(".ssh/config", f"Host *\n User {quoted}\n{laptop.block}")
        said = laptop.refusal(f"ssh {host} true")
        assert "'" in name or f"no user {name!r}" in said
        laptop.refusal(f"ssh -- {shlex.quote(name)}.pinfold true")
        laptop.refusal(f"$PINFOLD ssh -u {shlex.quote(name)} -- {shlex.quote(name)}")
    assert not (laptop.home / "caught").exists()


def test_the_block_edits_no_list_in_a_way_that_older_clients_refuse(laptop):
    assert " ^" not in laptop.block


def test_a_block_or_a_name_picks_the_context(laptop, sandbox, host):
    env = {"PINFOLD_CA_FILE": "ca%h.crt"}
    pinned = laptop("$PINFOLD ssh-config --context work", env=env)
    assert "no context 'none'" in laptop.run("$PINFOLD ssh-config --context none", exits=1).stderr
    laptop.write("pinned", pinned)
    laptop.run("$PINFOLD context use local")
    try:
        laptop(f"ssh {sandbox.name}.work.pinfold true; ssh -F pinned {host} true")
    finally:
        laptop.run("$PINFOLD context use work")


def test_the_sdk_gives_a_socket_that_any_client_can_use(client, new):
    def log_in(connection):
        argv = ["ssh", "-F", "/dev/null", "-o", "StrictHostKeyChecking=no"]
        argv += ["-o", "UserKnownHostsFile=/dev/null", "-o", "ProxyUseFdpass=yes"]
        # ssh closes the descriptors that it inherits, except for the standard ones.
        passing = "import socket as s; s.send_fds(s.socket(fileno=1), [b'0'], [2])"
        argv += ["-o", f'ProxyCommand=python3 -c "{passing}"', "-E", "/dev/null", "_default@any"]
        return subprocess.check_output(
            [*argv, "id -un"], stderr=connection, stdin=subprocess.DEVNULL
        )

    async def asynchronously():
        found = await pinfold.AsyncSandbox.get(sandbox.name, client=client)
        async with found.as_user("root").ssh_socket() as connection:
            return await asyncio.to_thread(log_in, connection)

    sandbox = new(persistent=True)
    sandbox.stop()
    with sandbox.ssh_socket() as connection:
        assert log_in(connection) == b"app\n"
    assert asyncio.run(asynchronously()) == b"root\n"
    eventually(lambda: connections(sandbox) == 0)
    with pytest.raises(pinfold.InvalidRequestError, match="no user"):
        sandbox.as_user("nobody").ssh_socket().__enter__()
