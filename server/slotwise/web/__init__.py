"""The HTTP server: routes, access, limits, streams, metrics and the web UI."""
