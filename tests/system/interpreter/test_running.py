"""Code runs in a real kernel of a new default sandbox, and gives what a notebook would."""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

import pinfold
from tests.support.server import eventually

pytestmark = pytest.mark.microvm

SPIN = "print('began')\nwhile True: pass"


def test_state_stays_between_calls_and_clients(shared, client):
    first = shared.run_code("import sys; kept = 41; print('out'); print('err', file=sys.stderr)")
    assert (first.status, first.stdout, first.stderr, first.text) == ("ok", "out\n", "err\n", None)
    second = pinfold.Sandbox.get(shared.name, client=client).run_code("kept + 1")
    assert (second.text, second.execution_count) == ("42", first.execution_count + 1)
    assert second.state_lost is None
    assert shared.run_code("type(get_ipython().kernel).__module__").text == "'ipykernel.ipkernel'"


def test_tables_and_plots_come_back(shared):
    done = shared.run_code("""
import pandas as pd
times = pd.to_datetime(["2020-01-02", None])
frame = pd.DataFrame({"n": [1, 2], "x": [0.1 + 0.2, None], "at": times})
frame.plot.bar(y="n", color="#008080")
frame""")
    table, plot = done.results
    assert (table.is_main, plot.is_main, done.stderr) == (True, False, "")
    assert "<table" in table.html
    assert table.table == pinfold.Table(
        columns=("n", "x", "at"),
        index=(0, 1),
        rows=((1, 0.1 + 0.2, "2020-01-02T00:00:00"), (2, None, None)),
        shape=(2, 3),
    )
    colours = Image.open(io.BytesIO(plot.png)).convert("RGB").getcolors(2**24)
    assert (0, 128, 128) in [colour for count, colour in colours if count > 1000]
    long = shared.run_code("pd.Series(range(5000))").results[0].table
    assert (len(long.rows), long.shape) == (1000, (5000, 1))
    assert shared.run_code("!echo $$MPLBACKEND").stdout == "\n"


def test_a_display_is_updated_in_place_and_a_wrong_format_is_left_out(shared):
    shown, odd = shared.run_code("""
display("before", display_id=True).update("after")
display({"image/png": "no", "text/html": 1, "application/json": {"a": [1]}}, raw=True)""").results
    assert shown.text == "'after'"
    assert (odd.png, odd.html, odd.json) == (None, None, {"a": [1]})


def test_an_exception_comes_with_its_traceback(shared):
    done = shared.run_code("def half(n):\n    return n / 0\nprint('so far')\nhalf(3)")
    assert (done.status, done.stdout) == ("error", "so far\n")
    assert (done.error.name, done.error.value) == ("ZeroDivisionError", "division by zero")
    assert "return n / 0" in done.error.traceback
    assert "\x1b" not in done.error.traceback
    assert shared.run_code("def (").error.name == "SyntaxError"
    assert shared.run_code("input()").error.name == "StdinNotImplementedError"
    assert shared.run_code("raise SystemExit(2)").error.name == "SystemExit"
    assert shared.run_code("import asyncio; await asyncio.sleep(0, half.__name__)").text == "'half'"


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("raise ExceptionGroup('both', [KeyError(), OSError()])", "ExceptionGroup"),
        ("await asyncio.sleep(0); raise ExceptionGroup('one', [KeyError()])", "ExceptionGroup"),
        ("%no_such_magic", "UsageError"),
        ("exit()", "SystemExit"),
    ],
)
def test_whatever_ends_a_cell_early_is_an_error(shared, code, name):
    done = shared.run_code(f"import asyncio\n{code}\nprint('on')")
    assert (done.status, done.stdout) == ("error", "")
    assert done.error.name == name
    assert shared.run_code("asyncio").status == "ok"


def test_the_value_outlasts_a_progress_bar_and_a_table_that_is_too_large(shared):
    done = shared.run_code("""
bar = display(0, display_id=True)
for n in range(1002): bar.update(n)
import pandas; pandas.DataFrame({"document": ["x" * 2**25]})""")
    assert (done.results[0].text, done.dropped_results) == ("1001", 1)
    assert "document" in done.text


def test_it_gets_the_variable_of_a_secret_that_is_added_later(shared):
    read = "import os; [name in os.environ for name in ('OPENAI_API_KEY', 'OWN')]"
    shared.run_code("import os; os.environ['OWN'] = 'kept'")
    shared.update(secrets=[pinfold.Secret.provider("openai", key="s3cret")])
    assert shared.run_code(read).text == "[True, True]"
    shared.update(network=pinfold.NetworkPolicy.deny_all())
    assert shared.run_code(read).text == "[False, True]"


def test_what_other_programs_print_comes_in_order(shared):
    code = "import os\nprint(1)\nos.system('echo 2')\n!echo 3; echo 4 >&2\nos.write(1, b'\\xff');"
    done = shared.run_code(code)
    assert (done.stdout, done.stderr) == ("1\n2\n3\n\ufffd", "4\n")


def test_parallel_workers_print_whole_lines(shared):
    done = shared.run_code("""
from multiprocessing import Pool
def count(name):
    for _ in range(2000): print(name, name)
with Pool(3) as pool: pool.map(count, "abc")
print("end", end="")""")
    assert set(done.stdout.splitlines()) == {"a a", "b b", "c c", "end"}


def test_variables_hold_for_one_call_and_stay_out_of_the_commands(shared):
    read = "import os; os.environ.get('KEY')"
    assert shared.run_code(read, env={"KEY": "s3cret"}).text == "'s3cret'"
    assert shared.run_code(read).text is None
    assert shared.run_code("[n for n in os.environ if 'PINFOLD_KERNEL' in n]").text == "[]"
    assert not [each for each in shared.commands() if "KERNEL_REQUEST" in str(each.info.raw)]


def test_a_flood_keeps_its_start_its_end_and_the_result(shared):
    done = shared.run_code("print('a' + 'é' * 12_000_000 + 'z')\nfor n in range(1005): display(n)")
    head, gap, tail = done.stdout.split("\n", 2)
    assert (head, tail) == ("a" + "é" * 7_999_999, "é" * 999_998 + "z\n")
    assert gap == "[... 3000003 characters omitted ...]"
    assert [each.text for each in done.results] == [*map(str, range(1000))]
    assert done.dropped_results == 5


def test_large_code_runs_and_bad_input_is_refused(shared):
    assert shared.run_code(f"len('{'é' * 500_000}')").text == "500000"
    for words, code, options in [
        ("Put the data in a file", "#" * 2**20, {}),
        ("surrogate", "'\ud800'", {}),
        ("letters, digits", "1", {"kernel": "../x"}),
        ("more than 0", "1", {"timeout": 0}),
        ("plain name", "1", {"env": {"A=B": ""}}),
    ]:
        with pytest.raises(pinfold.InvalidRequestError, match=words):
            shared.run_code(code, **options)


def test_output_streams_while_the_code_runs(shared):
    """The code cannot end until both callbacks have run."""
    code = """
import os, time
print("first"); display("second")
while not (os.path.exists("a") and os.path.exists("b")): time.sleep(0.01)"""
    done = shared.run_code(
        code,
        on_stdout=lambda text: shared.files.write("a", text),
        on_result=lambda result: shared.files.write("b", result.text),
    )
    assert (done.status, shared.files.read_text("b")) == ("ok", "'second'")


def test_a_timeout_keeps_the_state(shared):
    shared.run_code("before = 7")
    done = shared.run_code("while True: pass", timeout=0.5)
    assert (done.status, done.state_lost) == ("timed_out", None)
    assert shared.run_code("before").text == "7"


@pytest.mark.parametrize(
    "code",
    [
        "import asyncio; display(1); await asyncio.sleep(600)",
        "import asyncio; await asyncio.sleep(0); display(1)\nwhile True: pass",
        "def wait(seconds):\n  display(1)\n  !sleep {seconds}\nwait(600)",
    ],
)
def test_an_interrupt_ends_a_cell_that_awaits_or_runs_a_program(shared, code):
    done = shared.run_code(f"{code}\nprint('on')", on_result=lambda _: shared.kernels.interrupt())
    assert (done.status, done.stdout, done.state_lost) == ("interrupted", "", None)


def test_calls_take_turns_and_another_client_interrupts(shared, client):
    other = pinfold.Sandbox.get(shared.name, client=client)
    with ThreadPoolExecutor() as pool:
        began = []
        spinning = pool.submit(shared.run_code, SPIN, on_stdout=began.append)
        eventually(lambda: began)
        late = other.run_code("never = 1", timeout=0.1)
        assert (late.status, late.execution_count) == ("timed_out", None)
        assert [(each.name, each.busy) for each in other.kernels.list()] == [("default", True)]
        waiting = pool.submit(other.run_code, "'never' in dir()")
        other.kernels.interrupt()
        done = spinning.result()
        assert (done.status, done.error.name) == ("interrupted", "KeyboardInterrupt")
        assert waiting.result().text == "False"
    other.kernels.interrupt()


@pytest.mark.anyio
async def test_cancelling_the_first_call_interrupts_it_and_keeps_its_state(shared, client):
    sandbox, began = await pinfold.AsyncSandbox.get(shared.name, client=client), asyncio.Event()

    async def note(_):
        began.set()

    code = f"early = 3\n{SPIN}"
    spinning = asyncio.create_task(sandbox.run_code(code, kernel="own", on_stdout=note))
    await began.wait()
    spinning.cancel()
    with pytest.raises(asyncio.CancelledError):
        await spinning
    assert (await sandbox.run_code("early", kernel="own")).text == "3"
    assert (await sandbox.run_code("early")).error.name == "NameError"
    await sandbox.kernels.stop("own")
    assert [each.name for each in await sandbox.kernels.list()] == ["default"]
