"""A loopback server that speaks enough of the Hub's protocol for the real client."""

import json
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "owner/model"


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.refs = {}
        self.refusal = None  # (part of a path, status, the Hub's error code)
        self.downloads = []

    def publish(self, files, ref="main"):
        commit = sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.refs[ref] = commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        if hub.refusal and hub.refusal[0] in path:
            return self.reply(hub.refusal[1], b"", {"X-Error-Code": hub.refusal[2]})
        if REPO not in path:
            return self.reply(404, b"", {})
        _, action, revision, name = [*path.partition(REPO)[2].split("/", 3), "", "", ""][:4]
        commit = hub.refs.get(revision or "main", revision)
        if commit not in hub.commits:
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if action == "resolve":
            if self.command == "GET":
                hub.downloads.append(name)
            return self.reply(200, files[name], {"X-Repo-Commit": commit, "ETag": sha1(files[name]).hexdigest()})
        if action == "tree":
            answer = [
                {"type": "file", "path": name, "size": len(data), "oid": sha1(data).hexdigest()}
                for name, data in files.items()
            ]
        else:
            answer = {"id": REPO, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.reply(200, json.dumps(answer).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass
