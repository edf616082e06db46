"""Programs find a sandbox's own addresses as they would on any machine."""

_FETCHES_FROM_ITSELF = """
const server = require("http").createServer((_, response) => response.end("reached"));
server.listen(0, "localhost", async () => {
  console.log(await (await fetch(`http://localhost:${server.address().port}`)).text());
  process.exit();
});
"""


def test_node_reaches_a_server_that_listens_on_localhost(create):
    assert create(image="default").run("node", "-e", _FETCHES_FROM_ITSELF).stdout == "reached\n"


def test_localhost_has_one_address_whatever_the_files_said(create):
    box = create(persistent=True)
    others = "::10 localhost\n::1 localhost6 mine\n"
    box.sh(f"printf '{others}::1\tlocalhost ip6-loopback' > /etc/hosts", sudo=True)
    for _ in range(2):
        box.stop()
        lines = box.resume().sh("grep -v pinfold /etc/hosts")
        assert lines == f"127.0.0.1 localhost\n{others}::1\tip6-localhost ip6-loopback\n"


def test_the_interface_has_a_broadcast_address(box):
    assert " brd 198.18.0.3 " in box.sh("ip -4 address show eth0")
