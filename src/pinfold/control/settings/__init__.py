"""This package reads the server's settings from config.toml and the variables that override it."""

from pinfold.control.settings.loading import load_settings, settings_path, write_first_settings
from pinfold.control.settings.schema import Settings

__all__ = ["Settings", "load_settings", "settings_path", "write_first_settings"]
