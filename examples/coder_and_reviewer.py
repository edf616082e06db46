"""A coder and a reviewer share one sandbox. Only the coder can change the code.

    python examples/coder_and_reviewer.py

Each role is a few fixed commands here. In real use it would be an agent, with a token for its user.
"""

from pinfold import Sandbox

CHECK = "from price import with_tax; assert with_tax(100) == 120, f'got {with_tax(100)}, not 120'"

with Sandbox.create() as sandbox:
    sandbox.users.create("coder", memory="1G", processes=256)
    sandbox.users.create("reviewer", memory="512M", vcpus=0.5)

    code = sandbox.groups.create("code").path
    sandbox.groups.add_member("code", "coder")
    sandbox.groups.add_member("code", "reviewer", read_only=True)
    notes = sandbox.groups.create("notes").path
    for role in ("coder", "reviewer"):
        sandbox.groups.add_member("notes", role)

    coder, reviewer = sandbox.as_user("coder"), sandbox.as_user("reviewer")

    def review() -> str:
        result = reviewer.run(["python", "-c", CHECK], cwd=code)
        verdict = result.stderr_text.splitlines()[-1] if result.exit_code else "approved"
        reviewer.files.write(f"{notes}/review.txt", verdict)
        return verdict

    coder.files.write(f"{code}/price.py", "def with_tax(net):\n    return net + net // 50\n")
    print("reviewer:", review())

    refused = reviewer.run(f"echo >> {code}/price.py", shell=True)
    print("reviewer edits the code:", refused.stderr_text.strip().rpartition(": ")[2])
    refused = reviewer.run(["ls", "/home/coder"])
    print("reviewer lists the coder's home:", refused.stderr_text.strip().rpartition(": ")[2])

    print("coder reads:", coder.files.read_text(f"{notes}/review.txt"))
    coder.run(["sed", "-i", "s/50/5/", "price.py"], cwd=code, check=True)
    print("reviewer:", review())
