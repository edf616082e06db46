"""Lets one coroutine drive the async client or the sync one, in which it never suspends."""

import contextlib
import inspect

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


async def do(result):
    return await result if inspect.isawaitable(result) else result


async def every(items):
    return [each async for each in items] if hasattr(items, "__aiter__") else list(items)


@contextlib.asynccontextmanager
async def using(manager):
    async with contextlib.AsyncExitStack() as stack:
        if hasattr(manager, "__aenter__"):
            yield await stack.enter_async_context(manager)
        else:
            yield stack.enter_context(manager)


async def close(stream):
    await do(stream.aclose() if hasattr(stream, "aclose") else stream.close())


async def send(stream, data):
    await do(stream.send(data) if hasattr(stream, "send") else stream.write(data))


@contextlib.contextmanager
def raising(kind, code=None):
    try:
        yield
    except kind as error:
        if code and error.code != code:
            raise
    else:
        raise AssertionError(f"no {kind.__name__}")


async def sh(runner, script, **options):
    done = await do(runner.run_process("sh", ["-c", script], capture_output=True, **options))
    done.check_returncode()
    return done.stdout.strip()


def shown(record, names):
    return [getattr(record, name) for name in names.split()]
