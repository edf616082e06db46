site_name: Pinfold
site_description: Self-hosted sandboxes for coding agents
strict: true

theme:
  name: readthedocs
  # It would load its script from another site.
  highlightjs: false

extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - guides/install.md
  - concepts.md
  - Using sandboxes:
      - guides/commands.md
      - guides/python.md
      - guides/interpreter.md
      - guides/terminals.md
      - guides/ssh.md
      - guides/drives.md
      - guides/snapshots.md
      - guides/pausing.md
      - guides/images.md
      - guides/builds.md
      - guides/devcontainers.md
      - guides/network.md
      - guides/previews.md
      - guides/services.md
      - guides/users.md
      - guides/microvm.md
      - guides/vercel.md
  - Running agents:
      - guides/panes.md
      - guides/agent.md
      - guides/projects.md
      - guides/changes.md
      - guides/herdr.md
      - guides/mcp.md
      - guides/openai-agents.md
      - guides/workspaces.md
  - Operating a server:
      - guides/server.md
      - guides/remote.md
      - guides/tokens.md
      - guides/capacity.md
      - guides/dashboard.md
      - guides/monitoring.md
      - guides/backup.md
  - Reference:
      - reference/cli.md
      - reference/sdk.md
      - reference/sdk-agents.md
      - reference/protocol.md
      - reference/http.md
      - reference/http-objects.md
      - reference/events.md
      - reference/settings.md
      - reference/dockerfile.md
      - reference/limits.md
      - reference/storage.md
      - reference/security.md
      - reference/performance.md
  - Internals:
      - architecture.md
      - internals/contributing.md
