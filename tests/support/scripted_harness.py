"""A scripted server of the Unified Harness Protocol, on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ScriptedHarness:
    """`replies` gives each path under /v1 its answers in turn: JSON, bytes, a list of events or an HTTP status.

    The last one stays.
    """

    def __init__(self, replies):
        self.replies, self.keys, self.paths = replies, set(), []
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                outer.keys.add(self.headers["Authorization"])
                outer.paths.append(path := self.path.removeprefix("/v1/"))
                left = replies.get(path, [404])
                reply = left.pop(0) if len(left) > 1 else left[0]
                kind = "application/json"
                if isinstance(reply, list):
                    reply = "".join(f"data: {json.dumps(event)}\n\n" for event in reply).encode()
                    kind = "text/event-stream"
                data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
                self.send_response(reply if isinstance(reply, int) else 200)
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                self.wfile.write(data)

            do_GET = do_POST = answer

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
