import os
import stat
from dataclasses import replace

import pytest

from pinfold import InvalidRequestError, NotFoundError, PinfoldError
from pinfold.workspace.transfer import Transfers, render_plan, repository_root
from pinfold.workspace.transfer.git import worktree
from pinfold.workspace.transfer.upload import capture
from tests.support.projects import exactly, git, repository, write

RANDOM = "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7bC0eF3hJ6"
BEGIN = "-----BEGIN {}PRIVATE " + "KEY-----\n"
SECRET_NAMES = """.env .env.local prod.env .envrc .git-credentials .npmrc .pypirc .yarnrc.yml .netrc
a/auth.json credentials credentials.json my-service-account.json id_rsa id_ed25519 a.pem a.KEY a.p12
a.pfx a.jks a.keystore a.tfstate a.tfvars a.kubeconfig .docker/config.json .env~ b.key.bak"""
SECRET_CONTENTS = {
    "pem": BEGIN.format("") + RANDOM * 2,
    "encrypted": BEGIN.format("ENCRYPTED ") + RANDOM * 2,
    "legacy": BEGIN.format("RSA ") + "Proc-Type: 4,ENCRYPTED\nDEK-Info: AES,1\n\n" + RANDOM * 2,
    "jwt": f"t = 'eyJ{RANDOM}.eyJ{RANDOM}.{RANDOM}'",
    "netrc": "machine git.acme.io\n  login me\n  pass" + "word hunter2",
    "registry": f"//example.com/:_authToken={RANDOM}",
    "docker": '{"auths": {"example.com": {"auth": "' + RANDOM + '"}}}',
    "aws": "id=AKIA" + RANDOM[:16].upper(),
    "github": f"https://ghp_{RANDOM}@example.com",
    "fine-grained": f"github_pat_{RANDOM}",
    "gitlab": f"glpat-{RANDOM}",
    "slack": f"xoxb-123-{RANDOM}",
    "stripe": f"sk_live_{RANDOM}",
    "model": f'KEY="sk-ant-api03-{RANDOM}"',
    "shell-default": f"${{TOKEN:-ghp_{RANDOM}}}",
    "escaped": f'"token:\\nglpat-{RANDOM}"',
    "quoted-registry": f'//example.com/:_authToken="{RANDOM}"',
    "router": "sk-or-v1-" + "0a1b" * 16,
    "old-model": f"sk-{RANDOM}",
    "google": f"AIza{RANDOM}",
    "npm": f"npm_{RANDOM}",
    "pypi": f"pypi-AgE{RANDOM * 2}",
    "slack-app": f"xapp-1-{RANDOM}",
    "pgp": "-----BEGIN PGP PRIVATE " + "KEY BLOCK-----\n\n" + RANDOM * 2,
    "across-chunks": " " * ((1 << 20) - 10) + f"ghp_{RANDOM}",
}
HARMLESS = {
    ".env.example": "A=",
    ".env.sample": "A=",
    "id_rsa.pub": "ssh-rsa",
    "spin.css": ".sk-fading-circle-with-a-very-long-name-12 { top: 0 }",
    "module.css": f".sk-Spinner-module__cube-grid-1, .task-{RANDOM[::-1]} {{ top: 0 }}",
    "README": f"Set ghp_{'x' * 36} or sk-{'x' * 48}.",
    "client.py": "self._auth=HTTPBasicAuthHandler()",
    "parser.py": f"HEADER = {BEGIN.format('')!r}",
    "docs-site/a": "",
}


def test_secrets_are_held_back_with_reasons_and_never_copied(transfers, root, state):
    inside = [".ssh/", ".aws/", ".gnupg/", ".config/gcloud/", "web/node_modules/"]
    named = dict.fromkeys([*SECRET_NAMES.split(), *(f"{each}a/b" for each in inside)], RANDOM)
    repository(root, named | SECRET_CONTENTS | HARMLESS | {"docs/a": RANDOM})
    git(root, "rm", "-rq", "--cached", ".ssh", ".aws", "web")
    plan = transfers.plan(root, excludes=["docs/**"])
    assert set(plan.files) == set(HARMLESS)
    held = dict(plan.held_back)
    assert set(held) == {*SECRET_NAMES.split(), *inside, *SECRET_CONTENTS, "docs/a"}
    assert "GitHub token" in held["fine-grained"]
    assert all(f"{path}: {reason}" in render_plan(plan) for path, reason in held.items())
    assert not [
        name for name, (_, data) in exactly(state).items() if RANDOM.encode() in (data or b"")
    ]


def test_a_common_name_or_a_dummy_login_holds_no_tracked_file_back(transfers, root):
    files = {
        "locales/en/auth.json": '{"password": "Password"}',
        "tests/test_utils.py": 'NETRC = "machine example.com login aaaa password bbbb\\n"',
        "tests/node_modules/a/index.js": "",
    }
    (repository(root, files) / "ca.pem").symlink_to("../certs/ca.pem")
    git(root, "add", ".")
    plan = transfers.plan(root)
    assert (set(plan.files), plan.held_back) == ({*files, "ca.pem"}, ())


def test_a_common_name_holds_back_a_file_that_git_does_not_track(transfers, root):
    repository(root, {"a": ""})
    write(root, dict.fromkeys(["auth.json", "a.pem", ".aws/config", "node_modules/a/b"], ""))
    plan = transfers.plan(root)
    assert plan.files == ("a",)
    assert dict(plan.held_back)["auth.json"].endswith("git does not track it")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_a_secret_is_found_however_its_file_was_saved(transfers, root, encoding, end):
    files = {
        ".pypirc": "# Zo\u00eb's\n[pypi]\npassword = sunshine\nusername = zoe\n",
        "notes": f"Zo\u00eb\nghp_{RANDOM}\n",
        "login": SECRET_CONTENTS["netrc"],
    }
    saved = {path: text.replace("\n", end).encode(encoding) for path, text in files.items()}
    assert transfers.plan(repository(root, saved)).files == ()


def test_a_doubtful_file_that_is_too_large_to_search_stays(transfers, root):
    repository(root, {"auth.json": "{}" + " " * (1 << 20)})
    assert "too large" in transfers.plan(root).held_back[0].reason


def test_an_exact_path_is_included_whatever_it_is(transfers, root):
    files = {".gitignore": "/.env\n", "[id].p12": "", "d.p12": "", "sub/.env": ""}
    repository(root, files | SECRET_CONTENTS)
    write(root, {".env": "A=1"})
    plan = transfers.plan(root, include=[".env", "[id].p12", "jwt"])
    assert set(plan.files) == {".gitignore", ".env", "[id].p12", "jwt"}
    assert "jwt: it holds what looks like a JWT" in render_plan(plan).partition("Held back")[0]


@pytest.mark.parametrize(
    "wrong", ["*.pem", "../gitconfig", "../*", ".git/config", ".git/*", ".", "", "/etc", ".env"]
)
def test_an_include_that_matches_nothing_here_is_refused(transfers, root, state, wrong):
    repository(root, {"sub/.env": ""})
    with pytest.raises(InvalidRequestError, match="cannot be included"):
        transfers.plan(root, include=[wrong])
    assert not list((state / "uploads").iterdir())


@pytest.mark.parametrize(
    ("include", "sent"),
    [
        (["tests/**"], "tests/a.p12 tests/deep/token tests/run.log"),
        (["./tests/"], "tests/a.p12 tests/deep/token tests/run.log"),
        (["tests/*", "!*.log", "!./tests/deep/token"], "tests/a.p12"),
        (["*.p12"], "[id]/a.p12 tests/a.p12"),
        (["/tests/*.p12"], "tests/a.p12"),
        (["[id]"], "[id]/a.p12"),
        (["dist"], "dist/js/a.js"),
        (["dist/js/*.js"], "dist/js/a.js"),
    ],
)
def test_a_pattern_includes_what_is_held_back_or_ignored_but_not_both(
    transfers, root, include, sent
):
    token, always = SECRET_CONTENTS["github"], {".gitignore", "tests/test_a.py"}
    repository(root, {"tests/a.p12": "", "[id]/a.p12": "", "tests/deep/token": token})
    write(root, {".gitignore": "*.log\n.env\ndist/\ncache/\n", "tests/test_a.py": ""})
    ignored = ["tests/run.log", "tests/.env", "tests/cache/a", "dist/js/a.js", "dist/b.p12"]
    write(root, dict.fromkeys([*ignored, "tests/git~1/a"], ""))
    write(root, {"tests/token.log": token, "dist/js/token.js": token})
    plan = transfers.plan(root, include=include)
    assert set(plan.files) - always == set(sent.split())
    assert [note.path for note in plan.included] == sent.split()


def test_patterns_match_however_they_were_typed(transfers, root):
    repository(root, dict.fromkeys(["caf\u00e9/a", "the\u0301/a", "b/a", "kept/b", ".env"], ""))
    plan = transfers.plan(root, excludes=["cafe\u0301/", "th\u00e9/", "./b"], include=["./.env"])
    assert plan.files == (".env", "kept/b")


def test_what_git_counts_goes_and_its_directory_is_not_written(transfers, root, tmp_path):
    repository(root, {".gitignore": "*.log\n", "kept.log": "", "gone": "", "was/dir": ""})
    repository(root / "module", {"a": "", ".gitignore": "b\n"})
    git(root, "-c", "advice.addEmbeddedRepo=false", "add", "module")
    repository(root / "nested", {"a": ""})
    write(root, {"new": "", "new.log": "", "module/b": "", "../outside/dir": "private"})
    (root / "gone").unlink()
    (root / "was/dir").unlink()
    (root / "was").rmdir()
    (root / "was").symlink_to(tmp_path / "outside")
    os.mkfifo(root / "pipe")
    before = exactly(root, with_git=True)
    expected = {".gitignore", "kept.log", "module/.gitignore", "module/a", "nested/a", "new", "was"}
    assert set(transfers.plan(root).files) == expected
    assert exactly(root, with_git=True) == before


def test_subdirectories_worktrees_and_plain_directories(transfers, root, tmp_path):
    repository(root, {"a": "", "sub/b": "", ".gitignore": "*.o\nignored/\n"})
    write(root, {"sub/c.o": "", "ignored/d": ""})
    git(root, "worktree", "add", "-q", tmp_path / "tree")
    write(tmp_path / "plain", {"a": "", "b.o": "", ".gitignore": "*.o"})
    assert repository_root(root / "sub") == root
    assert repository_root(tmp_path / "plain") == tmp_path / "plain"
    assert transfers.plan(root / "sub").files == ("b",)
    assert transfers.plan(root / "ignored").files == ("d",)
    assert transfers.plan(tmp_path / "tree").files == (".gitignore", "a", "sub/b")
    assert transfers.plan(tmp_path / "plain").files == (".gitignore", "a")


def test_the_digest_follows_contents_modes_and_names(transfers, root):
    repository(root, {"a": "1"})
    digests = [transfers.plan(root).digest]
    assert transfers.plan(root).digest == digests[0]
    for edit in (
        lambda: write(root, {"a": "2"}),
        lambda: (root / "a").chmod(0o755),
        lambda: (root / "a").rename(root / "b"),
    ):
        edit()
        digests.append(transfers.plan(root).digest)
    assert len(set(digests)) == 4


def test_a_file_that_changes_while_it_is_read_is_read_again(tmp_path):
    write(tmp_path, {"a": "old"})
    seen = []

    def sink(size, chunks):
        if not seen:
            write(tmp_path, {"a": "newer"})
        seen.append(size)
        return b"".join(chunks)

    assert worktree.read_file(str(tmp_path / "a"), sink).oid == b"newer"


def test_the_state_is_private_versioned_and_outside(transfers, root, state, tmp_path):
    transfers.discard(transfers.plan(repository(root, {"a": ""})))
    assert not list((state / "uploads").iterdir())
    assert stat.S_IMODE(state.stat().st_mode) == 0o700
    with pytest.raises(NotFoundError):
        transfers.open("../nothing")
    with pytest.raises(InvalidRequestError, match="own state"):
        transfers.plan(tmp_path)
    (state / "format").write_text("2")
    with pytest.raises(PinfoldError, match="Upgrade"):
        Transfers(state)


def test_several_processes_make_the_same_plan(transfers, root, monkeypatch):
    repository(root, SECRET_CONTENTS | HARMLESS | {"pickle.py": "raise SystemExit"})
    write(root, {".pypirc": "password = sunshine"})
    git(root, "add", ".")
    alone = transfers.plan(root, include=["git*"])
    monkeypatch.chdir(root)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(capture, "FILES_PER_WORKER", 2)
    shared = transfers.plan(root, include=["git*"])
    assert shared == replace(alone, id=shared.id)
