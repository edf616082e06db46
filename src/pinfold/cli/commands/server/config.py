"""The `config` command shows the server's settings."""

import json
import os

from pinfold.cli.operator import service
from pinfold.cli.operator.privilege import require_server_package
from pinfold.cli.options.common import AsJson
from pinfold.cli.options.declare import Group
from pinfold.cli.output.display import notify, print_json, print_table
from pinfold.model.home import current_home


def show(as_json: AsJson = False) -> None:
    """Check and print the settings that a server started now would have, with their sources."""
    require_server_package()
    from pinfold.cli.operator.drift import differences, next_environment
    from pinfold.control.settings import load_settings, settings_path
    from pinfold.control.settings.listing import list_settings, running_settings
    from pinfold.control.settings.variables import near_misses

    home = current_home()
    notes = [f"{a} is ignored. Did you mean {b}?" for a, b in near_misses(os.environ).items()]
    if not settings_path(home).exists():
        notes.append(f"There is no {settings_path(home)} yet. `pinfold setup` writes one.")
    notes += service.ignored_variables(home)
    environment = next_environment(home)
    listing = list_settings(load_settings(home, environment), environment)
    running = running_settings(home)
    notes += differences(listing, running) if running else []
    if as_json:
        settings = {key: entry._asdict() for key, entry in listing.items()}
        in_use = {key: entry._asdict() for key, entry in running.items()} if running else None
        file = str(settings_path(home))
        print_json({"file": file, "settings": settings, "running": in_use, "notes": notes})
        return
    rows = ((key, each.source, _written(each.value)) for key, each in listing.items())
    print_table(("SETTING", "FROM", "VALUE"), rows)
    for note in notes:
        notify(note)


def _written(value: object) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)


config = Group("See the server's settings.", show)
