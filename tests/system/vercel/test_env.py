"""What `pinfold env` does to a shell, and to programs that have nothing to do with sandboxes."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pinfold import redirects
from tests.support.npm import path_with_node
from tests.support.server import PINFOLD

AWKWARD = "a b'c\"d\\e$f`g;\u2019é"
SERVER = {"PATH": os.environ["PATH"], "PINFOLD_URL": "http://127.0.0.1:1", "PINFOLD_TOKEN": "t"}
SERVER["LANG"] = "C.UTF-8"
SHOW = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
PYTHONS = [sys.executable, "/usr/bin/python3"]


def output(*argv, env):
    done = subprocess.run(
        argv, env=env | {"PATH": path_with_node()}, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def redirected(**before):
    return SERVER | before | redirects.client_variables(before)


@pytest.mark.parametrize(
    ("shell", "line"),
    [("sh", 'eval "$({} env)"'), ("fish", "{} env --shell fish | source")],
)
def test_the_line_keeps_what_was_set_and_can_be_repeated(shell, line, tmp_path):
    own = {"NODE_OPTIONS": "--no-warnings", "PYTHONPATH": f"/one:two:/{AWKWARD}"}
    own |= {"VERCEL_OIDC_TOKEN": "real", "HOME": str(tmp_path)}
    line = line.format(shlex.join(PINFOLD))
    script = f"{line}; {line}; exec {shlex.join(SHOW)}"
    after = json.loads(output(shell, "-c", script, env=SERVER | own))
    assert after.items() >= (redirected(**own) | {"PATH": after["PATH"]}).items()
    assert after["NODE_OPTIONS"].endswith('preload.cjs" --no-warnings')
    assert after["PYTHONPATH"].endswith(f"/python:{own['PYTHONPATH']}")
    assert after["VERCEL_OIDC_TOKEN"] == "real"
    assert "VERCEL_TOKEN" not in after


def test_powershell_gets_literal_strings():
    printed = output(*PINFOLD, "env", "--shell=powershell", env=SERVER | {"PYTHONPATH": AWKWARD})
    assert "$env:PINFOLD_TOKEN = 't'\n" in printed
    assert ":a b''c\"d\\e$f`g;\u2019\u2019é'\n" in printed


def test_an_installation_in_an_awkward_place_replaces_an_earlier_one(tmp_path, monkeypatch):
    earlier = redirected()
    place = tmp_path / AWKWARD / "pinfold/redirects"
    shutil.copytree(Path(redirects.__file__).parent, place)
    monkeypatch.setattr(redirects, "_HERE", place)
    env = redirected(**earlier)
    assert env == redirected() == redirected(**env)
    assert env["BUN_OPTIONS"] == ""
    assert output("node", "-p", "Object.keys(require.cache)[0]", env=env).startswith(str(place))
    finder = "import sys; print(type(sys.meta_path[0]).__module__)"
    assert output(sys.executable, "-c", finder, env=env) == "sitecustomize\n"


@pytest.mark.parametrize("python", PYTHONS)
def test_python_starts_as_it_would_have(python):
    probe = "import sys; print(sys.path, sorted(set(sys.modules) - {'sitecustomize'}))"
    assert output(python, "-c", probe, env=redirected()) == output(python, "-c", probe, env=SERVER)


def test_another_sitecustomize_runs_and_reports_its_own_errors(tmp_path):
    env = redirected(PYTHONPATH=str(tmp_path), PYTHONDONTWRITEBYTECODE="1")
    (tmp_path / "sitecustomize.py").write_text("print('ran'); mark = 'theirs'")
    probe = [sys.executable, "-c", "import sitecustomize; print(sitecustomize.mark)"]
    assert output(*probe, env=env) == "ran\ntheirs\n"

    (tmp_path / "sitecustomize.py").write_text("import missing_module")
    done = subprocess.run([sys.executable, "-c", ""], env=env, capture_output=True, text=True)
    assert (done.returncode, "missing_module" in done.stderr) == (0, True)


@pytest.mark.parametrize("kind", ["commonjs", "module"])
def test_node_starts_as_it_would_have(kind):
    probe = """fetch("data:,hi").then(async (answer) => console.log(await answer.text(),
        fetch.name, fetch.length, Object.keys(globalThis),
        Reflect.ownKeys(Object.prototype).filter((name) => name !== "isJwtToken")))"""
    argv = "node", f"--input-type={kind}", "-e", probe
    assert output(*argv, env=redirected()) == output(*argv, env=SERVER)
