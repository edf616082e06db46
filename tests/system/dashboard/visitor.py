"""Someone at the dashboard, who finds things as a screen reader would: by role and name."""

from playwright.sync_api import expect

from tests.support.api import EXTRAS

OTHER_SITE = "other.test"
MARKUP = '<img src=x onerror=alert(1)><b id="planted">\'&amp;${1}'
"""Has no slash, so that it can be a file's name."""


class Visitor:
    def __init__(self, server, context):
        self.server, self.context = server, context
        self.faults = []
        self.page = page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("dialog", lambda dialog: (self.faults.append(dialog.message), dialog.dismiss()))
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        page.on("console", self._note)

    def _note(self, message):
        if "Content Security Policy" in message.text or "Trusted" in message.text:
            self.faults.append(message.text)

    def sign_in(self, api):
        self.page.goto(f"{self.server.url}/ui/#code={api.post(f'{EXTRAS}/logins/codes')['code']}")
        expect(self.button("Sign out")).to_be_visible()
        return self

    def open(self, route):
        self.page.goto(f"{self.server.url}/ui/#/{route}")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def link(self, name):
        return self.page.get_by_role("link", name=name, exact=True)

    def row(self, text):
        return self.page.get_by_role("row").filter(has_text=text)

    def submit(self, verb, **fields):
        """Fills the open dialog, by its fields' names, and presses its button."""
        dialog = self.page.get_by_role("dialog")
        for name, value in fields.items():
            dialog.locator(f"[name={name}]").fill(value)
        dialog.get_by_role("button", name=verb, exact=True).click()
        return dialog

    def confirm(self, verb, **fields):
        expect(self.submit(verb, **fields)).to_be_hidden()

    def sees(self, text):
        """As text: nothing that `MARKUP` would plant is on the page."""
        expect(self.page.locator("main")).to_contain_text(text)
        assert not self.page.locator("main img, #planted").count()

    def secret(self):
        return self.page.evaluate("JSON.parse(localStorage['pinfold.login.v1']).secret")
