"""A Hub on the loopback address that serves one folder, and fails on request."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL, COMMIT = "tests/tiny", "0123456789abcdef0123456789abcdef01234567"


class MockHub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.token = None
        # By file name: one of "busy", "cut", "flipped" and "stalled".
        self.faults = {}
        self.stalled, self.resume = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.resume.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, headers, length=0):
        self.send_response(status)
        for name, value in {"X-Repo-Commit": COMMIT, "Content-Length": length, **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        hub = self.server
        if self.path in (f"/api/models/{MODEL}/revision/{revision}" for revision in ("main", COMMIT)):
            hub.requests.append((self.command, "the list", None))
            files = [{"rfilename": str(path.relative_to(hub.folder))} for path in hub.folder.rglob("*.*")]
            listing = json.dumps({"sha": COMMIT, "siblings": files}).encode()
            self.answer(200, {}, len(listing))
            return self.wfile.write(listing)
        model, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        hub.requests.append((self.command, name, self.headers["Range"]))
        if model == "tests/renamed":
            return self.answer(307, {"Location": self.path.replace(model, MODEL)})
        for failed, status, code in [
            (model != MODEL, 401, "RepoNotFound"),
            (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}", 401, "GatedRepo"),
            (revision not in ("main", COMMIT), 404, "RevisionNotFound"),
            (not (hub.folder / name).is_file(), 404, "EntryNotFound"),
        ]:
            if failed:
                return self.answer(status, {"X-Error-Code": code})

        data = (hub.folder / name).read_bytes()
        etag = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if self.command == "HEAD":
            return self.answer(200, etag, len(data))
        fault = hub.faults.get(name)
        if fault == "busy":
            return self.answer(503, {})
        start = int((self.headers["Range"] or "bytes=0-")[6:-1])
        self.answer(206 if start else 200, etag, len(data) - start)
        if fault == "flipped":
            data = data[:-1] + bytes([data[-1] ^ 1])
        self.wfile.write(data[start : len(data) // 2 if fault in ("cut", "stalled") else None])
        if fault == "cut":
            hub.faults[name] = "busy"
        if fault == "stalled":
            hub.stalled.set()
            hub.resume.wait(60)

    do_HEAD = do_GET
