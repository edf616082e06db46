"""Which processors containers get, and what they are shown, on hosts larger than this one."""

from hypothesis import given
from hypothesis import strategies as st

from pinfold.host.engines.container.affinity import plan_moves
from pinfold.host.engines.container.size import PROCESSORS, stage_processors

CPUS = frozenset(range(8))


def after_moves(tied, uses):
    moved = dict(tied)
    for who, old, new in plan_moves(tied, uses, CPUS):
        assert (old in moved[who], new in moved[who]) == (True, False)
        moved[who] = moved[who] - {old} | {new}
    return moved


def test_busy_containers_leave_each_other_for_processors_with_idle_ones():
    tied = {"a": {0, 1}, "b": {0, 1}, "c": {0, 1}, "idle": {2, 3, 4, 5, 6, 7}}
    moved = after_moves(tied, {"a": 0.66, "b": 0.66, "c": 0.66, "idle": 0.01})
    assert len(moved["a"] | moved["b"] | moved["c"]) == 6
    assert moved["idle"] == tied["idle"]


def test_nobody_moves_when_every_processor_has_work():
    tied = {number: {number % 8} for number in range(9)}
    uses = {number: 1.0 if number % 8 else 0.5 for number in tied}
    assert after_moves(tied, uses) == tied


@given(st.lists(st.tuples(st.sets(st.integers(0, 7), min_size=1), st.floats(0, 1)), max_size=12))
def test_moves_come_to_an_end_and_keep_each_containers_size(containers):
    tied = {who: cpus for who, (cpus, _) in enumerate(containers)}
    uses = {who: share * len(cpus) for who, (cpus, share) in enumerate(containers)}
    for _ in range(20):
        tied = after_moves(tied, uses)
    assert after_moves(tied, uses) == tied
    assert [len(cpus) for cpus in tied.values()] == [len(cpus) for cpus, _ in containers]


def test_each_processor_of_a_large_host_is_a_core_of_one_socket(tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text("processor\t: 0\nBogoMIPS\t: 50\n\nprocessor\t: 1\n\n")
    (tmp_path / "proc/meminfo").write_text("MemTotal: 9 kB\nMemFree: 5 kB\n")
    for number in range(40):
        (tmp_path / PROCESSORS / f"cpu{number}/cache").mkdir(parents=True)
    stage_processors(staged := tmp_path / "staged", tmp_path)

    machine = staged / ".machine"
    assert (machine / "cpuinfo").read_text() == "processor\t: 0\nBogoMIPS\t: 50\n"
    assert (machine / "meminfo").read_text() == "MemTotal: 9 kB\n"
    topology = {each.name: each.read_text() for each in (machine / "cpu33").iterdir()}
    assert topology["thread_siblings"] == "00000002,00000000\n"
    assert topology["package_cpus"] == "000000ff,ffffffff\n"
    assert (topology["core_cpus_list"], topology["package_cpus_list"]) == ("33\n", "0-39\n")
