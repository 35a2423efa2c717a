"""Reads a server's admin port."""

import urllib.request


def page(server, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{server.admin_address}{path}") as reply:
        return reply.read().decode()


def metrics(server):
    """Returns the value of each series."""
    lines = (line for line in page(server, "/metrics").splitlines() if not line.startswith("#"))
    return {series: float(value) for series, value in (line.rsplit(" ", 1) for line in lines)}
