"""The server answers HTTP: the API, previews and the dashboard. `control` does the work."""
