"""Each sample is run, or loaded as the file that it is, unless its marker says why it cannot be."""

import ast
import contextlib
import inspect
import subprocess
from functools import reduce

import pytest

import pinfold
from tests.docs import givens
from tests.docs.commands import host_wide, mistakes, pinfold_arguments, simple_commands
from tests.docs.loaders import CHECKERS, LOADERS, file_of
from tests.docs.manual import ROOT, SAMPLES
from tests.docs.reader import RUNNABLE, Reader
from tests.support.npm import with_packages

FILES = [sample for sample in SAMPLES if file_of(sample)]
PROGRAMS = [sample for sample in SAMPLES if not file_of(sample)]
SHELL = [sample for sample in PROGRAMS if sample.language in ("sh", "console")]
PYTHON = [sample for sample in PROGRAMS if sample.language == "python"]
RUN = [sample for sample in PROGRAMS if "not run" not in sample.marker]


def test_every_sample_can_be_run_or_says_why_not():
    odd = [each for each in PROGRAMS if each.language not in RUNNABLE]
    assert [str(each) for each in odd if "not run" not in each.marker] == []
    assert {name for each in PROGRAMS for name in each.givens} == set(givens.ALL)


@pytest.mark.parametrize("sample", FILES, ids=str)
def test_a_file_loads(sample, tmp_path):
    (path := tmp_path / file_of(sample)).parent.mkdir(exist_ok=True)
    path.write_text(sample.text)
    (LOADERS | CHECKERS)[file_of(sample)](path)


@pytest.mark.parametrize("sample", SHELL, ids=str)
def test_a_script_parses_and_its_commands_exist(sample):
    subprocess.run(["bash", "-n"], input=sample.code, text=True, check=True)
    calls = [each for words in simple_commands(sample.code) for each in pinfold_arguments(words)]
    assert [wrong for arguments in calls for wrong in mistakes(arguments)] == []
    assert "not run" in sample.marker or not host_wide(sample.code)


@pytest.mark.parametrize("sample", PYTHON, ids=str)
def test_a_program_parses_and_its_calls_fit_the_sdk(sample):
    for node in ast.walk(ast.parse(sample.code)):
        if isinstance(node, ast.ImportFrom) and node.module == "pinfold":
            assert {alias.name for alias in node.names} <= set(pinfold.__all__)
        elif isinstance(node, ast.Call):
            names = ast.unparse(node.func).split(".")
            if names[0] in pinfold.__all__ and all(map(str.isidentifier, names)):
                keywords = {each.arg: each.value for each in node.keywords}
                inspect.signature(reduce(getattr, names, pinfold)).bind(*node.args, **keywords)


@pytest.mark.parametrize(
    "script",
    ["pinfold uninstall --yes", "true && pinfold setup --service", "sudo true", "echo > /etc/x"],
)
def test_what_would_change_the_machine_is_recognised(script):
    assert host_wide(script)


@pytest.fixture
def node_modules(sample, tmp_path):
    """Comes before `online`, inside which npm would reach no registry."""
    if "vercel clients" not in sample.givens:
        return None
    return with_packages(ROOT / "tests/system/vercel/js", tmp_path / "js") / "node_modules"


@pytest.mark.container_only("the samples name no engine, and emulation is too slow for them")
@pytest.mark.parametrize("sample", RUN, ids=str)
def test_it_runs(sample, node_modules, online, tmp_path):
    assert sample not in SHELL or not host_wide(sample.code)
    with contextlib.ExitStack() as stack:
        reader = Reader(online, tmp_path, stack, node_modules)
        for name in sample.givens:
            givens.ALL[name](reader)
        shown = reader.type(reader.before + sample.code, sample.language)
    assert sample.marker.get("prints", "") in shown
    assert reader.replies == []
