"""One sandbox writes a plan to a drive, and several read-only ones carry it out at once.

    python examples/shared_plan.py

The job is to count the primes below 100,000. A real planner and its workers would be agents.
"""

import asyncio
import json
import secrets

from pinfold import AsyncDrive, AsyncSandbox, Mount

WORKERS = 4

PLANNER = """
import json, sys
workers = int(sys.argv[1])
for worker in range(workers):
    with open(f"/plan/task-{worker}.json", "w") as task:
        json.dump([100_000 * worker // workers, 100_000 * (worker + 1) // workers], task)
"""

WORKER = """
import json, math, sys
start, end = json.load(open(sys.argv[1]))
primes = [n for n in range(max(start, 2), end) if all(n % d for d in range(2, math.isqrt(n) + 1))]
print(json.dumps({"start": start, "end": end, "primes": len(primes)}))
"""


async def write_plan(drive: AsyncDrive) -> None:
    # Leaving the block deletes the sandbox, and that commits what it wrote to the drive.
    async with await AsyncSandbox.create(mounts={"/plan": drive}) as planner:
        await planner.run(["python", "-c", PLANNER, str(WORKERS)], check=True)


async def carry_out(drive: AsyncDrive, number: int) -> int:
    # Readers do not wait for each other, and none can change the plan.
    async with await AsyncSandbox.create(mounts={"/plan": Mount(drive, read_only=True)}) as worker:
        result = await worker.run(["python", "-c", WORKER, f"/plan/task-{number}.json"], check=True)
    report = json.loads(result.stdout)
    print(f"{worker.name}: {report['primes']} primes from {report['start']} to {report['end']}")
    return int(report["primes"])


async def main() -> None:
    drive = await AsyncDrive.get_or_create(f"plan-{secrets.token_hex(4)}")
    try:
        await write_plan(drive)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(carry_out(drive, number)) for number in range(WORKERS)]
        print(f"Total: {sum(task.result() for task in tasks)}")
    finally:
        await drive.delete()


if __name__ == "__main__":
    asyncio.run(main())
