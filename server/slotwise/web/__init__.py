"""The HTTP server: routes, access, limits, streams, metrics and the page."""
