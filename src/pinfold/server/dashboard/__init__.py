"""The dashboard: static files, which use the public API as any other client does."""

from pinfold.server.dashboard.origin import require_own_origin
from pinfold.server.dashboard.pages import dashboard_routes, is_dashboard

__all__ = ["dashboard_routes", "is_dashboard", "require_own_origin"]
