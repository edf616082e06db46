"""An image of a sandbox has what the sandbox saw, and nothing that Pinfold put there."""

import io
import json
import tarfile
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import pinfold
from pinfold.panes import agents
from tests.support import oci
from tests.support.api import EXTRAS
from tests.support.fixtures.engines import client as client
from tests.support.fixtures.engines import engine as engine
from tests.support.fixtures.engines import microvm as microvm
from tests.support.server import TINY
from tests.system.guest.test_trust_stores import keytool, other_ca, store_of_a_user

BUNDLE = "etc/ssl/certs/ca-certificates.crt"
HOSTS = b"127.0.0.1 localhost\n::1 localhost\n"
SECRET = pinfold.Secret.header("api.example.com", "X-Key", "brokered-key")

CHANGES = """
cd /srv
rm gone.txt; rm -r gone
rm -r emptied; mkdir emptied; echo new > emptied/new
mv moved /opt-moved; mv /opt-moved/inner /opt-moved/renamed; echo more > /opt-moved/renamed/more
mv sibling sibling2; rm sibling2/dropped
rm -r becomes-file; echo file > becomes-file
rm becomes-directory; mkdir becomes-directory
echo edited >> edited; chmod 4711 chmodded; chown 70000:1000 chowned
echo linked > first; ln first second; ln -s /nowhere link; mkfifo fifo
printf x > "$(printf 'odd\\377 name=')"; truncate -s 3M holes; chmod 2750 .
touch -d '2001-02-03 04:05:06' dated
"""
LISTING = """
find /srv /opt-moved | sort | while read -r path; do
    stat -c '%N %F %a %u %g %Y' "$path"
    [ ! -f "$path" ] || md5sum < "$path"
done
[ /srv/first -ef /srv/second ]
"""


def _files():
    names = "gone.txt gone/a emptied/old moved/inner/a sibling/kept sibling/dropped becomes-file/a"
    names += " becomes-directory edited chmodded chowned"
    return [
        *(oci.file(f"srv/{name}", name) for name in names.split()),
        oci.file("srv/attributed", xattrs={"user.note": b"kept"}),
        oci.file("etc/hosts", HOSTS),
        oci.file("etc/hostname", "built\n"),
        oci.symlink("etc/resolv.conf", "../run/resolv.conf"),
        oci.file(BUNDLE, other_ca("public")),
        oci.file("etc/ssl/certs/java/cacerts", store_of_a_user("JKS")),
        oci.file("jdk/lib/security/cacerts", store_of_a_user("PKCS12")),
    ]


@pytest.fixture(scope="module")
def base(client):
    archive = oci.busybox_archive(files=_files(), env={"JAVA_HOME": "/jdk", "KEPT": "1"})
    yield pinfold.Images.import_archive(io.BytesIO(archive), name="commit-base", client=client).name
    pinfold.Images.remove("commit-base", client=client)


@pytest.fixture
def commit(client):
    names = []

    def commit(sandbox, **settings):
        name = f"commit-{uuid.uuid4().hex[:8]}"
        image = pinfold.Images.commit(sandbox.name, name, client=client, **settings)
        names.append(name)
        return image

    yield commit
    for name in names:
        pinfold.Images.remove(name, client=client)


def contents(client, image):
    """Each path of an image's export, with all that it has but its time."""
    pinfold.Images.export(image, archive := io.BytesIO(), client=client)
    archive.seek(0)
    with tarfile.open(fileobj=archive) as outer:
        [name] = json.load(outer.extractfile("manifest.json"))[0]["Layers"]
        with tarfile.open(fileobj=outer.extractfile(name)) as layer:
            return {
                each.name: (
                    layer.extractfile(each).read() if each.isfile() else each.linkname,
                    (each.type, each.mode, each.uid, each.gid),
                    {key: value for key, value in each.pax_headers.items() if "xattr" in key},
                )
                for each in layer
            }


def sh(sandbox, script):
    return sandbox.run(["sh", "-ec", script], sudo=True, check=True).stdout


def test_an_image_has_what_its_sandbox_saw_and_its_base_is_unchanged(client, base, engine, commit):
    before = contents(client, base)
    with pinfold.Sandbox.create(image=base, engine=engine, client=client) as sandbox:
        sh(sandbox, CHANGES + "touch /srv/attributed")
        seen, image = sh(sandbox, LISTING), commit(sandbox)
        sh(sandbox, "true")
    with pinfold.Sandbox.create(image=image.name, engine="container", client=client) as copy:
        assert sh(copy, LISTING) == seen
    after = contents(client, image.name)
    assert after["srv/attributed"][2] == {"SCHILY.xattr.user.note": "kept"}
    others = {path for path in {*after, *before} if not path.startswith(("srv", "opt-moved"))}
    assert {path for path in others if after.get(path) != before.get(path)} == set()
    assert contents(client, base) == before


def test_a_commit_gives_no_file_a_second_name(client, base, commit):
    with pinfold.Sandbox.create(image=base, client=client) as sandbox:
        image = commit(sandbox)
        with pinfold.Sandbox.create(image=image.name, client=client) as copy:
            assert [sh(each, "stat -c %h /srv/edited") for each in (sandbox, copy)] == [b"1\n"] * 2


@pytest.mark.parametrize("has_stores", [True, False])
def test_an_untouched_sandbox_gives_its_own_image_back(client, base, commit, has_stores):
    image, drive = (
        base if has_stores else TINY,
        pinfold.Drive.get_or_create("committed", client=client),
    )
    options = {"secrets": [SECRET], "env": {"TOKEN": "hunter2"}, "mounts": {"/usr/data": drive}}
    with pinfold.Sandbox.create(image=image, client=client, **options) as sandbox:
        sh(sandbox, f"echo private > /usr/data/file; grep -q Pinfold /{BUNDLE}")
        for store in ("/jdk/lib/security/cacerts", "/etc/ssl/certs/java/cacerts") * has_stores:
            sh(sandbox, f"grep -q 'Pinfold sandbox' {store}")
        made = commit(sandbox)
    drive.delete()
    files = contents(client, made.name)
    del files["usr/data"]
    assert files == contents(client, image)
    assert pinfold.Images.get(made.name, client=client).env == (
        pinfold.Images.get(image, client=client).env
    )


def test_changes_to_the_files_that_pinfold_edits_are_kept(client, base, commit):
    mine = other_ca("mine")
    with pinfold.Sandbox.create(image=base, secrets=[SECRET], client=client) as sandbox:
        sandbox.files.write("/tmp/mine", mine)
        sh(
            sandbox,
            # The marks go, as when update-ca-certificates rebuilds the bundle.
            f"grep -v '^#' /{BUNDLE} | grep . | cat - /tmp/mine > /tmp/new; mv /tmp/new /{BUNDLE}\n"
            "ln -s vercel-proxy-ca.pem /etc/ssl/certs/0123abcd.0\n"
            "cat /tmp/mine /dev/pinfold/ca.crt > /srv/cacert.pem\n"
            "echo '10.0.0.1 db' >> /etc/hosts; echo 'search lan' >> /etc/resolv.conf\n"
            "echo name=mine >> /root/.pki/nssdb/pkcs11.txt",
        )
        files = {path: each[0] for path, each in contents(client, commit(sandbox).name).items()}
    assert files[BUNDLE].decode() == other_ca("public") + mine
    assert files["srv/cacert.pem"].decode() == mine
    assert files["etc/hosts"] == HOSTS + b"10.0.0.1 db\n"
    assert files["etc/resolv.conf"] == b"search lan\n"
    assert files["root/.pki/nssdb/pkcs11.txt"] == b"name=mine\n"
    assert "etc/ssl/certs/0123abcd.0" not in files


def test_a_copied_keystore_loses_the_ca_or_is_refused(client, base, commit, tmp_path):
    with pinfold.Sandbox.create(image=base, client=client) as sandbox:
        (store := tmp_path / "store").write_bytes(
            sandbox.files.read_bytes("/etc/ssl/certs/java/cacerts")
        )
        sandbox.files.write("/tmp/copied.jks", store.read_bytes())
        keytool("-storepasswd", "-keystore", store, "-storepass", "changeit", "-new", "another")
        sandbox.files.write("/tmp/cacerts", store.read_bytes())
        with pytest.raises(pinfold.InvalidRequestError, match=r"'/tmp/cacerts'.*keytool -delete"):
            commit(sandbox)
        sh(sandbox, f"cp /{BUNDLE} /tmp/cacerts")
        files = contents(client, commit(sandbox).name)
    assert files["tmp/copied.jks"][0] == store_of_a_user("JKS")
    assert files["tmp/cacerts"][0].decode() == other_ca("public")


def test_logins_are_left_out(client, commit):
    config = '[remote "origin"]\n\turl = https://{}forge.test/a@b.git\n[http]\n{}\tversion = 2\n'
    with pinfold.Sandbox.create(image=TINY, client=client) as sandbox:
        header = "\textraheader = AUTHORIZATION: basic hunter2\n"
        for name in ("app/.git/config", "app/.git/config.worktree", "mirror.git/config"):
            sandbox.files.write(name, config.format("me:hunter2@", header))
        of_panes = [name for agent in agents.BUILT_IN.values() for name in agent.login_files]
        for name in (".git-credentials", ".netrc", ".config/gh/hosts.yml", *of_panes):
            sandbox.files.write(name, "hunter2")
        files = contents(client, commit(sandbox).name)
    assert files["home/app/app/.git/config"][0].decode() == config.format("", "")
    assert "hunter2" not in repr(files)


def test_a_stopped_sandbox_gives_the_same_image_each_time_with_the_given_settings(client, commit):
    with pinfold.Sandbox.create(image=TINY, client=client) as sandbox:
        sandbox.users.create("coder")
        sandbox.files.write("/tmp/note", "saved")
        sandbox.stop()
        settings = {"user": "coder", "cwd": "/tmp", "env": {"A": "b"}, "command": ["httpd", "-f"]}
        image, again, other = (
            commit(sandbox, **settings),
            commit(sandbox, **settings),
            commit(sandbox),
        )
        assert pinfold.Sandbox.get(sandbox.name, client=client).info.status == "stopped"
    assert image.digest == again.digest != other.digest
    assert pinfold.Images.get(image.name, client=client).cmd == ("httpd", "-f")
    with pinfold.Sandbox.create(image=image.name, client=client) as copy:
        assert copy.run("echo $(id -un) $A $(cat note)", shell=True).stdout == b"coder b saved\n"
        assert "coder" in [each.name for each in copy.users.list()]


def test_what_cannot_be_committed_is_refused(client, commit):
    with pinfold.Sandbox.create(image=TINY, persistent=False, client=client) as sandbox:
        with pytest.raises(pinfold.InvalidRequestError, match="built-in"):
            pinfold.Images.commit(sandbox.name, "default", client=client)
        with pytest.raises(pinfold.InvalidRequestError, match="USER"):
            commit(sandbox, user="two words")
        sh(
            sandbox,
            "n=$(printf %0200d 0); for _ in $(seq 15); do p=$p/$n; done\n"
            "mkdir -p /a$p /b$p; mv /a /b$p",
        )
        with pytest.raises(pinfold.InvalidRequestError, match="too long for an image"):
            commit(sandbox)
        sandbox.stop()
        with pytest.raises(pinfold.InvalidRequestError, match="not persistent"):
            commit(sandbox)


def test_a_fork_that_saved_nothing_is_not_committed_as_its_parent(client, commit):
    with (
        pinfold.Sandbox.create(image=TINY, client=client) as parent,
        parent.fork(persistent=False) as fork,
    ):
        fork.files.write("/tmp/work", "lost")
        fork.stop()
        with pytest.raises(pinfold.InvalidRequestError, match="not persistent"):
            commit(fork)


@pytest.mark.parametrize(("sandboxes", "at_once"), [(1, 1), (8, 4)])
def test_commits_that_wait_for_a_turn_are_held_to_the_quota(start_server, sandboxes, at_once):
    api = start_server('[quotas]\nstorage = "10M"').api
    boxes = [api.create(persistent=False) for _ in range(sandboxes)]
    for box in boxes:
        box.sh("truncate -s 10M /tmp/big")

    def commit(number):
        body = {"sandbox": boxes[number % sandboxes].name}
        api.post(f"{EXTRAS}/images/commit", body, params={"name": f"made-{number}"})

    with ThreadPoolExecutor(8) as threads:
        errors = [each.exception() for each in [threads.submit(commit, n) for n in range(8)]]
    assert 1 <= errors.count(None) <= at_once
    assert all("quota of 10M" in error.message for error in errors if error)


def test_an_image_of_a_built_in_one_is_treated_like_it(client, commit):
    facts = "readlink /usr/local/share/ca-certificates/*-ca.crt; cat /etc/apt/apt.conf.d/*; echo ~"
    facts += "; apt-config dump Dir::Bin::Methods; sudo -i sh -c 'echo $PATH'"
    with pinfold.Sandbox.create(image="default", client=client) as sandbox:
        usual, image = sandbox.run(["bash", "-lec", facts], check=True).stdout, commit(sandbox)
    with pinfold.Sandbox.create(image=image.name, client=client) as copy:
        assert copy.run(["bash", "-lec", facts], check=True).stdout == usual
