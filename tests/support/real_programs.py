"""Servers, a notebook's kernel and an editor in a sandbox, which keep words in their memory."""

from tests.support.server import eventually

WATCHER = """
const seen = new Set();
require("fs").watch("/tmp/watched", (_, name) => seen.add(name));
require("http").createServer((_, answer) => answer.end([...seen].join(" "))).listen(3000);
"""
ASK_THE_KERNEL = """
import sys, jupyter_client
client = jupyter_client.BlockingKernelClient(connection_file="/tmp/kernel.json")
client.load_connection_file()
client.start_channels()
client.wait_for_ready(300)
assert client.execute_interactive(sys.argv[1], timeout=300)["content"]["status"] == "ok"
"""
PYTHON = "/usr/bin/python3"
PSQL = "psql -h 127.0.0.1 -Atq postgres"


def sh(box, script, **options):
    return box.run(script, shell=True, check=True, **options).stdout.decode()


def start_programs(box):
    """Start each, and return the id of a client that holds a temporary table of PostgreSQL."""
    sh(box, "mkdir /tmp/watched; /usr/lib/postgresql/*/bin/initdb -A trust /tmp/db")
    add, patient = box.services.add, {"timeout": "10m"}
    postgres = "exec /usr/lib/postgresql/*/bin/postgres -D /tmp/db -k /tmp"
    add("postgres", postgres, shell=True, port=5432, **patient)
    add("redis", ["redis-server", "--save", ""], port=6379, **patient)
    add("node", ["node", "-e", WATCHER], port=3000, **patient)
    add("jupyter", [PYTHON, "-m", "ipykernel", "-f", "/tmp/kernel.json"], **patient)
    eventually(lambda: box.files.exists("/tmp/kernel.json"), within=600)
    box.run([PYTHON, "-c", ASK_THE_KERNEL, "words = []"], check=True)
    vim = box.terminals.start(["vim", "-n", "/tmp/unsaved"], name="vim", size=(200, 24))
    eventually(lambda: "unsaved" in vim.screen(), within=600)
    eventually(lambda: not box.run(["pg_isready", "-h", "127.0.0.1"]).exit_code, within=600)
    psql = box.start(PSQL.split(), open_stdin=True)
    psql.write_stdin("create temporary table words (place serial, word text);\n")
    return psql.id


def remember(box, psql_id, word, earlier):
    """Give each program a word to keep in its memory alone, and check all that it has."""
    expected = " ".join([*earlier, word])
    sh(box, f"touch /tmp/watched/{word}")
    eventually(lambda: sh(box, "curl -sS --noproxy '*' 127.0.0.1:3000") == expected, within=600)
    assert sh(box, f"redis-cli rpush w {word} > /dev/null; echo $(redis-cli lrange w 0 -1)") == (
        f"{expected}\n"
    )
    code = f"words.append({word!r}); print(*words)"
    assert box.run([PYTHON, "-c", ASK_THE_KERNEL, code]).stdout.decode() == f"{expected}\n"
    psql = box.get_command(psql_id)
    psql.write_stdin(f"insert into words (word) values ('{word}');\n")
    psql.write_stdin("select string_agg(word, ' ' order by place) from words;\n")

    def last_answer():
        return b"".join(each.data for each in psql.output(follow=False)).decode().splitlines()[-1:]

    eventually(lambda: last_answer() == [expected], within=600)
    vim = box.terminals.get("vim")
    vim.write(f"A{word} \x1b")
    eventually(lambda: vim.screen().splitlines()[:1] == [expected], within=600)
    assert [each.restarts for each in box.services.list()] == [0] * 4
