"""A stand-in for the Hugging Face hub on a local port, with the API that an upload uses."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ACCOUNT, WRITE_TOKEN, READ_TOKEN = "tester", "hf_stand_in_write", "hf_stand_in_read"
_COMMIT = "c" * 40
_NAME = r"([^/]+/[^/]+)"


@dataclass
class Repository:
    private: bool = False
    files: dict = field(default_factory=dict)


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.blobs, self.is_full = {}, {}, False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def whoami(self, body):
        return 200, {"name": ACCOUNT, "type": "user"}

    def create(self, body):
        asked = json.loads(body)
        name = f"{asked['organization']}/{asked['name']}"
        if asked["organization"] != ACCOUNT:
            return 403, {"error": "no rights in this namespace"}
        status = 409 if name in self.repositories else 200
        is_private = asked.get("private") or asked.get("visibility") == "private"
        self.repositories.setdefault(name, Repository(is_private))
        return status, {"url": f"{self.url}/{name}"}

    def accept(self, body, *_):
        return 200, {}

    def info(self, body, name):
        return 200, {"id": name, "sha": _COMMIT, "private": self.repositories[name].private}

    def tree(self, body, name):
        files = self.repositories[name].files
        return 200, [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in files]

    def download(self, body, name, path):
        return 200, self.repositories[name].files[path]

    def modes(self, body, name):
        paths = [file["path"] for file in json.loads(body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        files = [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]
        return 200, {"files": files}

    def places(self, body, name):
        objects = [
            blob | {"actions": {"upload": {"href": f"{self.url}/blobs/{blob['oid']}"}}}
            for blob in json.loads(body)["objects"]
        ]
        return 200, {"objects": objects}

    def store(self, body, oid):
        self.blobs[oid] = body
        return 200, {}

    def commit(self, body, name):
        if self.is_full:
            return 413, {"error": "the account is over its quota"}
        files = self.repositories[name].files
        for line in map(json.loads, body.splitlines()):
            kind, change = line["key"], line["value"]
            if kind == "file":
                files[change["path"]] = base64.b64decode(change["content"])
            elif kind == "lfsFile":
                files[change["path"]] = self.blobs[change["oid"]]
            elif kind == "deletedFile":
                del files[change["path"]]
        return 200, {"commitUrl": f"{self.url}/{name}/commit/{_COMMIT}", "commitOid": _COMMIT}


_WRITERS, _READERS = {WRITE_TOKEN}, {WRITE_TOKEN, READ_TOKEN}
_ROUTES = [
    ("/api/whoami-v2", Hub.whoami, _READERS),
    ("/api/repos/create", Hub.create, _WRITERS),
    ("/api/validate-yaml", Hub.accept, _READERS),
    (f"/api/models/{_NAME}", Hub.info, _READERS),
    (f"/api/models/{_NAME}/auth-check/write", Hub.accept, _WRITERS),
    (f"/api/models/{_NAME}/tree/main", Hub.tree, _READERS),
    (f"/api/models/{_NAME}/preupload/main", Hub.modes, _WRITERS),
    (f"/api/models/{_NAME}/commit/main", Hub.commit, _WRITERS),
    (f"/{_NAME}.git/info/lfs/objects/batch", Hub.places, _WRITERS),
    (f"/{_NAME}/resolve/[^/]+/(.+)", Hub.download, _READERS),
    ("/blobs/(.+)", Hub.store, None),
]


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        status, reply = self._route(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", _COMMIT)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def _route(self, body):
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        for pattern, act, allowed in _ROUTES:
            if match := re.fullmatch(pattern, self.path.partition("?")[0]):
                if allowed and token not in allowed:
                    return (403 if token in _READERS else 401), {"error": "not allowed"}
                try:
                    return act(self.server, body, *match.groups())
                except KeyError:
                    break
        return 404, {"error": "not found"}

    def log_message(self, *_):
        pass
