"""A stand-in for Hugging Face's Hub on loopback, with the three routes that its client needs."""

import hashlib
import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

MODEL, COMMIT = "acme/model", "c0ffee" * 6 + "c0de"


@contextmanager
def hub(files, large):
    """`large` gives the sizes of files that are only listed. Yields the URL and what was read."""
    sizes, fetched = {name: len(data) for name, data in files.items()} | large, set()
    about = {"id": MODEL, "sha": COMMIT, "siblings": [{"rfilename": name} for name in sizes]}
    tree = [{"type": "file", "path": name, "size": n, "oid": "0" * 40} for name, n in sizes.items()]

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = self.path.partition("?")[0]
            if re.fullmatch(f"/api/models/{MODEL}(/revision/(main|{COMMIT}))?", path):
                return self.begin(200, json.dumps(about).encode())
            if path == f"/api/models/{MODEL}/tree/{COMMIT}":
                return self.begin(200, json.dumps(tree).encode())
            if not (file := re.fullmatch(f"/{MODEL}/resolve/(?:main|{COMMIT})/(.+)", path)):
                return self.begin(404, b"", "RepoNotFound")
            fetched.add(file[1])
            if file[1] in files:
                return self.begin(200, files[file[1]])
            return self.begin(404, b"", "EntryNotFound")

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def begin(self, status, body, error=""):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("X-Error-Code", error)
            self.end_headers()
            return body

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", fetched
        finally:
            server.shutdown()
