"""The queue for room, apart from any machine."""

import asyncio

import pytest

from pinfold.control.capacity.admission import MAX_WAITING, MAX_WAITING_OF_PROJECT, WaitingLine

pytestmark = pytest.mark.anyio


class Room:
    def __init__(self):
        self.line, self.free, self.served = WaitingLine(), 0, []

    async def ask(self, project, name, size=1):
        def take():
            if fits := self.free >= size:
                self.free -= size
                self.served.append(name)
            return fits

        task = asyncio.create_task(self.line.wait(project, take, 60))
        await asyncio.sleep(0)
        return task

    def give(self, size):
        self.free += size
        self.line.advance()


async def test_projects_take_turns_and_each_keeps_its_order():
    room = Room()
    tasks = [await room.ask(name[0], name) for name in ("a1", "a2", "a3", "b1", "b2", "c1")]
    room.give(6)
    await asyncio.gather(*tasks)
    assert (room.served, len(room.line)) == (["a1", "b1", "c1", "a2", "b2", "a3"], 0)


async def test_a_large_request_is_not_passed_until_it_leaves():
    room = Room()
    large, little = await room.ask("a", "large", 10), await room.ask("b", "little")
    room.give(5)
    assert room.served == []
    large.cancel()
    await little
    assert (room.served, len(room.line)) == (["little"], 0)


async def test_one_project_cannot_fill_the_line_and_nor_can_all():
    room = Room()
    tasks = [await room.ask("a", "a") for _ in range(MAX_WAITING_OF_PROJECT + 1)]
    assert [task.done() for task in tasks[-2:]] == [False, True]
    tasks += [await room.ask(f"p{number}", "p") for number in range(MAX_WAITING)]
    assert len(room.line) == MAX_WAITING
    room.give(2 * MAX_WAITING)
    await asyncio.gather(*tasks)
    assert len(room.served) == MAX_WAITING
