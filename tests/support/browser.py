"""A real Chromium, which can look up no name that a test has not given it."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright


@contextlib.contextmanager
def chromium(*reachable, mapped=()):
    """`reachable` are loopback addresses; `mapped` are names that lead to 127.0.0.1."""
    program = shutil.which("chromium")
    assert program, "Install Chromium."
    rules = [f"MAP {name} 127.0.0.1" for name in mapped]
    rules += ["MAP * ~NOTFOUND", *(f"EXCLUDE {address}" for address in reachable)]
    arguments = [f"--host-resolver-rules={', '.join(rules)}", "--no-proxy-server"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=arguments)
        with contextlib.closing(browser):
            yield browser
