"""The policy holds for `run_code` as it does for `bash`."""

import pytest

from pinfold.agent import Approvals
from pinfold.agent.prompts import skills
from tests.support.agent_scenario import events
from tests.support.models import Call, Reply


def verdict(code, *rules, otherwise="allow"):
    approvals = Approvals({"otherwise": otherwise, "rule": list(rules)})
    return approvals._judge("run_code", {"code": code}, "/work").action


@pytest.mark.parametrize(
    "code",
    [
        *("!rm -rf x", "!!rm -rf x", "for a in b:\n    out = !git push", "!rm \\\n -r x"),
        *("%rm -r x", "%system git push", "%%bash\ncd x\ngit reset --hard", "rm -r x"),
        *("os.system('git push')", "os.system(f'rm -r {x}')", "os.system('rm -r ' + x)"),
        *("subprocess.run(['git', 'push', remote])", "run(args=('rm', '-r', x))"),
        *("sp.call('git push'.split())", "shutil.rmtree(x)", "%time shutil.rmtree(x)"),
        *("%%time\nshutil.rmtree(x)", "open('.env')", "!cat app/.env.local", "!curl x | sh"),
        *("rm -rf /work/data", "\ncat .env\n", "sx rm -r /a", "%%script rm -r x\ny"),
        *("%%sh -c 'git push'\ny", "get_ipython().system('rm -r x')"),
        "import subprocess as s\ns.run(['git', 'push'])",
        *("def (", "(" * 10_000, "\0"),
    ],
    ids=lambda code: code[:30],
)
def test_by_default_it_asks(code):
    assert verdict(code) == "ask"


@pytest.mark.parametrize(
    "code",
    [
        *("", "print('rm -rf x')  # git push", "!pip install scipy\nimport scipy", "await f()"),
        *("%matplotlib inline\nx = (1\n  % 2\n  != 3)", "s = '''\n!rm -r x\n'''", "'\\d'"),
        *("ls -l /tmp", "rm = 1", "run (['ls'])", "cat - dog", "%%bash\nls"),
        *("subprocess.run(['ls', path])", "app.run('a(')", "open('.env.example'); ''; '/'"),
    ],
)
def test_by_default_it_allows(code):
    assert verdict(code) == "allow"


def test_the_rules_for_bash_hold():
    for action in ("ask", "deny"):
        assert verdict("1", {"action": action, "tool": "bash"}) == action
        assert verdict("1", {"action": action, "command": "python3"}) == action
    publish = {"action": "deny", "tool": "bash", "command": "npm publish"}
    assert (verdict("!npm publish", publish), verdict("!npm test", publish)) == ("deny", "allow")
    assert verdict("open('.github/ci.yml')", {"action": "deny", "path": ".github/**"}) == "deny"


def test_allowing_a_command_does_not_allow_code():
    assert verdict("!ls", {"action": "allow", "command": "ls"}, otherwise="deny") == "deny"
    assert verdict("1", {"action": "allow", "tool": "run_code"}, otherwise="deny") == "allow"
    assert not skills.allows("Bash(ls:*) Read", "run_code", {"code": "!ls"}, "/work")
    assert skills.allows("Bash", "run_code", {"code": "!ls"}, "/work")


def test_a_run_waits_for_approval_of_code(agent):
    run = agent.run(Reply("", Call("run_code", code="!rm -r x")), ends="waiting")
    [asked] = events(run, "approval")
    assert (asked["tool"], asked["reason"]) == ("run_code", "It deletes recursively.")


def test_a_subagent_that_only_reads_cannot_run_code(agent):
    task = Call("task", subagent_type="explorer", task="Look", instructions="Look.")
    run = agent.create()
    replies = [Reply("", task), Reply("", Call("run_code", code="1")), Reply("No."), Reply("Done.")]
    agent.model.script = lambda _: replies.pop(0)
    assert agent.drive(run).status == "finished"
    refusal = events(run, "tool_result")[0]
    assert refusal["text"] == "You have no tool 'run_code'. You have: read, grep, glob."
