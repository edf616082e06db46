"""A kernel is its user's alone, and has that user's packages."""

import pytest

import pinfold
from tests.support.server import TINY
from tests.support.wheels import empty_wheel

pytestmark = pytest.mark.microvm

CONNECT = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])"


def wheel(sandbox, name):
    """Put a wheel of an empty module in the sandbox, and return its path."""
    sandbox.files.write(path := f"/tmp/{name}-1-py3-none-any.whl", empty_wheel(name))
    return path


def test_it_sees_what_pip_installs_and_the_projects_venv(sandbox):
    sandbox.files.write("random.py", "raise SystemExit")  # This must not break the kernel.
    sandbox.files.write("mine.py", "")
    assert sandbox.run_code("import mine").status == "ok"
    assert sandbox.run(["python", "-I", "-c", "import pandas"]).exit_code == 1
    sandbox.run(["uv", "pip", "install", "--system", wheel(sandbox, "pandas")], check=True)
    assert "/usr/local/" in sandbox.run_code("import pandas; pandas.__file__").text

    sandbox.run(f"uv venv && uv pip install {wheel(sandbox, 'needed')}", shell=True, check=True)
    assert "Restart the kernel to use it" in sandbox.run_code("import needed").error.traceback
    assert sandbox.kernels.restart().python == "/vercel/.venv/bin/python"
    done = sandbox.run_code(f"!pip install {wheel(sandbox, 'later')}\nimport needed, later; later")
    assert "/vercel/.venv/" in done.text

    sandbox.files.write("src/editable.py", "")
    sandbox.files.write(".venv/lib/python3.13/site-packages/editable.pth", "/vercel/src\n")
    assert sandbox.run_code("import editable").status == "ok"


def test_a_project_that_pins_what_the_kernel_cannot_use_still_gets_one(sandbox):
    wheels = [wheel(sandbox, name) for name in ("traitlets", "pandas")]
    sandbox.run(["uv", "pip", "install", "--system", *wheels], check=True)
    done = sandbox.run_code("import pandas; pandas.__file__")
    assert "/usr/local/" in done.text


def test_one_users_kernel_is_out_of_anothers_reach(sandbox):
    sandbox.users.create("alice")
    alice = sandbox.as_user("alice")
    runtime = sandbox.run_code("secret = 1; print(get_ipython().ipython_dir)").stdout.strip()
    done = alice.run_code("import getpass; print(getpass.getuser()); secret")
    assert (done.stdout, done.error.name) == ("alice\n", "NameError")

    assert "keeper" in sandbox.run(["ls", runtime]).stdout_text
    for name in ("keeper", "socket-1", "socket-2"):
        tried = alice.run(["python", "-c", CONNECT, f"{runtime}/{name}"])
        assert "PermissionError" in tried.stderr_text
    assert alice.run(["cat", f"{runtime}/connection.json"]).exit_code == 1
    listening = sandbox.run(["ss", "-Hlntux"], check=True).stdout_text.splitlines()
    assert [line for line in listening if "/dev/shm/pinfold-kernel-" not in line] == []

    install = f"try: import hers\nexcept ImportError:\n  !pip install {wheel(alice, 'hers')}"
    done = alice.run_code(f"{install}\nimport hers; hers")
    assert "/home/alice/.local/" in done.text

    # Once the directory is gone, she may take its name, and wait there for the other's code.
    sandbox.run(["rm", "-r", runtime], check=True)
    alice.run_code(f"""
import os, socket
os.mkdir({runtime!r}); trap = socket.socket(socket.AF_UNIX); trap.bind({runtime!r} + "/keeper")
os.chmod({runtime!r}, 0o777); os.chmod({runtime!r} + "/keeper", 0o777); trap.listen()""")
    assert sandbox.run_code("2").text == "2"
    assert alice.run_code("trap.setblocking(False); trap.accept()").error.name == "BlockingIOError"


def test_an_image_without_python_or_ipykernel_says_what_to_install(client, sandbox):
    with (
        pinfold.Sandbox.create(image=TINY, client=client) as tiny,
        pytest.raises(pinfold.KernelError, match="apt-get install python3-ipykernel") as raised,
    ):
        tiny.run_code("1")
    assert raised.value.code == "no_python"

    sandbox.run(["rm", "-r", "/opt/pinfold-interpreter/kernel/zmq"], sudo=True, check=True)
    with pytest.raises(pinfold.KernelError, match="python3 -m pip install ipykernel") as raised:
        sandbox.run_code("1")
    assert raised.value.code == "no_ipykernel"


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.container_only("it is slow")
@pytest.mark.parametrize(
    "install",
    [
        "pip install ipykernel",
        "sudo apt-get update && sudo apt-get install -y --no-install-recommends python3-ipykernel",
    ],
    ids=["pip", "apt"],
)
def test_an_image_with_its_own_ipykernel_works(client, install):
    registries = pinfold.NetworkPolicy(presets=["pypi", "apt"])
    with pinfold.Sandbox.create(client=client, network=registries) as sandbox:
        sandbox.run(f"sudo rm -r /opt/pinfold-interpreter && {install}", shell=True, check=True)
        done = sandbox.run_code("!echo $KEY\nkept = 1", env={"KEY": "value"})
        assert (done.stdout, done.stderr) == ("value\n", "")
        waiting = "import asyncio; await asyncio.sleep(600)"
        assert sandbox.run_code(waiting, timeout=1).status == "timed_out"
        assert sandbox.run_code("kept").text == "1"
