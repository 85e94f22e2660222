"""A hub on loopback, with as much of its protocol as pushing and fetching need."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@dataclass
class Repository:
    private: bool
    commits: dict = field(default_factory=dict)
    """Each commit's files, the newest last."""

    def commit(self, files):
        sha = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[sha] = files
        return sha

    def at(self, revision):
        sha = next(reversed(self.commits), "0" * 40) if revision in (None, "main") else revision
        return sha, self.commits.get(sha, {})


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, content, status=200, **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(content)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server.repositories
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization'] or 'me'}/{asked['name']}"
            status = 409 if name in hub else 200
            hub.setdefault(
                name, Repository(asked.get("private") or asked.get("visibility") == "private")
            )
            self._send({"url": f"{self.server.url}/{name}"}, status)
        elif self.path == "/api/validate-yaml":
            self._send({})
        elif "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self._send({"files": [{"path": x["path"]} | mode for x in json.loads(body)["files"]]})
        elif found := re.match(r"/api/models/(.+)/commit/", self.path):
            lines = [x["value"] for x in map(json.loads, body.splitlines()) if x["key"] == "file"]
            sha = hub[found[1]].commit({x["path"]: base64.b64decode(x["content"]) for x in lines})
            self._send(
                {"commitOid": sha, "commitUrl": f"{self.server.url}/{found[1]}/commit/{sha}"}
            )
        else:
            self._send([])

    def do_GET(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api").removeprefix("/models")
        found = re.match(r"/((?:datasets/)?[^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", path)
        if found is None or found[1] not in self.server.repositories:
            return self._send({}, 404, X_Error_Code="RepoNotFound")
        name, action, revision, file = found.groups()
        repository = self.server.repositories[name]
        sha, files = repository.at(revision)
        if action in (None, "revision"):
            siblings = [{"rfilename": x} for x in files]
            about = {"id": name.removeprefix("datasets/"), "sha": sha, "siblings": siblings}
            return self._send(about | {"private": repository.private})
        if action == "tree" and not file:
            entries = ({"path": x, "size": len(y), "oid": sha} for x, y in files.items())
            return self._send([x | {"type": "file"} for x in entries])
        if file not in files:
            return self._send({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        return self._send(
            files[file], ETag=hashlib.sha1(files[file]).hexdigest(), X_Repo_Commit=sha
        )

    do_HEAD = do_GET  # noqa: N815 (its base class looks for this name)


@contextmanager
def mock_hub():
    """Yields a server with a `url`, and with `repositories` by name."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
