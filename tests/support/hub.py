"""A model hub on a loopback port, which serves folders as the commits of repositories."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, try_to_load_from_cache


def real(model):
    """Returns a hub model's name, or skips the test where its weights can't be had."""
    if constants.HF_HUB_OFFLINE and not try_to_load_from_cache(model, "config.json"):
        pytest.skip(f"HF_HUB_OFFLINE is set, and {model} isn't cached")
    return model


class Hub:
    def __init__(self):
        self.downloaded, self.requests = [], 0
        self.status_if_absent = 404
        self._commits = {}

    def publish(self, repository, folder, branch="main", card=None):
        """Returns the commit."""
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        paths = (path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        for revision in (branch, commit):
            self._commits[repository, revision] = commit, files, card
        return commit

    def answer(self, method, path):
        """Returns the headers and the body. Raises KeyError for what it doesn't have."""
        self.requests += 1
        if found := re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            commit, files, _ = self._commits[found[1], found[2]]
            data = files[found[3]]
            self.downloaded += [found[3]] * (method == "GET")
            return {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}, data
        found = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?", path)
        commit, files, card = self._commits[found and (found[1], found[3] or "main")]
        if found[2] == "tree":
            body = [
                {"type": "file", "path": name, "size": len(data), "oid": commit}
                for name, data in files.items()
            ]
        else:
            siblings = [{"rfilename": name} for name in files]
            body = {"id": found[1], "sha": commit, "siblings": siblings, "cardData": card}
        return {}, json.dumps(body).encode()


@contextmanager
def local_hub(cache):
    """Meanwhile, the hub's client talks to this hub alone, and keeps its files in `cache`."""
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            try:
                status, (headers, body) = (
                    200,
                    hub.answer(self.command, unquote(urlsplit(self.path).path)),
                )
            except KeyError:
                status, headers, body = hub.status_if_absent, {}, b""
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        url = f"http://127.0.0.1:{server.server_port}"
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(
            constants,
            "HUGGINGFACE_CO_URL_TEMPLATE",
            url + "/{repo_id}/resolve/{revision}/{filename}",
        )
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
