"""The server: the dashboard, the JSON API, and the way in for clients that have a token."""

import farm.web.names  # noqa: F401 (routes need its converter when they are declared)
