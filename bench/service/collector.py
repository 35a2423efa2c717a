#!/usr/bin/env python3
"""A collector of traces for steps.py. It takes OTLP over HTTP on loopback, and keeps nothing."""

import http.server


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


def main() -> None:
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        print(f"collector ready listen=127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
