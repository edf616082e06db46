import pytest

import pinfold
from pinfold.cli.commands.panes.preparing import Preparation
from pinfold.panes.custom_agents import agents_of, requests_of
from pinfold.panes.pane import Choices
from pinfold.workspace.projects.consent import Consent
from pinfold.workspace.projects.file import load_project
from pinfold.workspace.projects.store import LocalStore
from tests.system.panes.developer import sh

SAMPLE = """ports = [3000]
exclude = ["données/"]

[env]
GREETING = "héllo"

[setup]
run = '''
echo é
echo ü
'''
"""


def load(root, content):
    (root / "pinfold.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_project(root)


def test_it_reads_the_same_however_it_was_saved(tmp_path):
    plain = load(tmp_path, SAMPLE)
    assert (plain.env, plain.setup.run) == ({"GREETING": "héllo"}, "echo é\necho ü\n")
    assert load(tmp_path, SAMPLE.replace("\n", "\r\n").encode("utf-8-sig")) == plain
    assert load(tmp_path, SAMPLE.encode("utf-16")) == plain


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("excludes = []", "no key 'excludes'. The nearest is 'exclude'"),
        ("[setup]\nimputs = []", "The nearest is 'setup.inputs'"),
        ("[agents.mine]\nlunch = ['x']", "The nearest is 'agents.mine.launch'"),
        ("[agents.claude]\ninstall = 'x'", "no key 'agents.claude.install'"),
        ("[agents.mine]\nlaunch = ['x']\nkeys = ['HOME']", "one of ANTHROPIC_API_KEY"),
        ("[agents.mine]\nlaunch = ['x']\nlogin_files = ['../x']", "below the home"),
        ("[setup]", "setup.run is missing"),
        ("ports = [true]", "ports must be a list"),
        ("allow = ['a.test,*']", "is a domain"),
        ("[env]\nPORT = 1", "env.PORT must be text"),
        ("idle = 'soon'", "idle: 'soon' is not a duration"),
        ("format = 2\nnovel = 1", "newer Pinfold"),
        ("\nports = ", "not valid TOML"),
        ("# caf\xe9".encode("latin-1"), "save the file as UTF-8"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, said):
    with pytest.raises(pinfold.InvalidRequestError, match=r"pinfold\.toml[:,] ") as raised:
        agents_of(load(tmp_path, content))
    assert said in raised.value.message


def test_it_cannot_be_a_link_to_another_tools_variables(tmp_path):
    (tmp_path / "mise.toml").write_text("[env]\nPASSWORD = 'mine'")
    (clone := tmp_path / "clone").mkdir()
    (clone / "pinfold.toml").symlink_to("../mise.toml")
    with pytest.raises(pinfold.InvalidRequestError, match="it is a symlink"):
        load_project(clone)


@pytest.mark.parametrize(
    "content",
    [
        "allow = ['x.test']",
        "pass_env = ['x']",
        "secrets = ['x.test:Key=$x']",
        "include = ['x']",
        "image = 'x'",
        "[agents.mine]\nlaunch = ['a']\nallow = ['x.test']",
        "[agents.mx]\nlaunch = ['a']\nkeys = ['OPENAI_API_KEY']",
    ],
)
def test_a_yes_holds_for_those_requests_in_that_directory(tmp_path, monkeypatch, content):
    monkeypatch.setenv("PINFOLD_PANES_HOME", str(tmp_path / "state"))
    (tmp_path / "clone").mkdir()

    def consent(text, root=tmp_path):
        project = load(root, text)
        return Consent(project, requests_of(agents_of(project).values()))

    assert not consent(SAMPLE).is_needed
    assert consent(content).is_needed
    consent(content).remember()
    assert not consent(f"ports = [80]\n{content}").is_needed
    assert consent(content.replace("x", "y")).is_needed
    assert consent(content, tmp_path / "clone").is_needed


def test_yes_does_not_speak_for_the_project_file(dev):
    dev.write({"pinfold.toml": "pass_env = ['MINE']\nports = [3000]\nexclude = ['src/']\n"})
    dev.env["MINE"] = "private"
    refused = dev.pane("start", "-yd", "-a", "shell", code=1).stderr
    assert "copy your variable MINE" in refused
    assert not dev.sandboxes()

    window = dev.window("start", "-yd", "-a", "shell")
    window.shows("Allow that")
    window.enter("y")
    assert "Port 3000 is at" in window.ended(0)
    sandbox = dev.start()
    assert sh(sandbox, "echo $MINE; ls") == "private\nnotes.txt\npinfold.toml\n"
    assert sandbox.info.private_previews


@pytest.mark.parametrize("content", ["allow = ['pip']", "secrets = ['x.test']"])
def test_a_mistake_that_is_found_after_the_yes_names_the_file(tmp_path, monkeypatch, content):
    monkeypatch.setenv("PINFOLD_PANES_HOME", str(tmp_path / "state"))
    with pytest.raises(pinfold.InvalidRequestError, match=rf"toml: {content.split()[0]}: [^-]"):
        Preparation(load(tmp_path, content), [], Choices(), trust=True)


def test_state_from_a_newer_version_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("PINFOLD_PANES_HOME", str(tmp_path))
    (LocalStore().private("panes") / "a.json").write_text('{"format": 3}')
    with pytest.raises(pinfold.PinfoldError, match="newer Pinfold"):
        list(LocalStore().read_all("panes"))
