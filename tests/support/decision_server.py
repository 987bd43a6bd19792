"""A scripted server of the System One API, on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def choice(criteria, best, share):
    rest = (1 - share) / (len(criteria) - 1)
    probabilities = {name: share if name == best else rest for name in criteria}
    return {"type": "choice", "choice": best, "probabilities": probabilities, "confidence": 1.0}


class DecisionServer:
    """`script` takes the state and the criteria, and gives an answer or an HTTP status."""

    def __init__(self, script):
        self.script, self.model, self.requests = script, "scripted-1", []
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                outer.requests.append(body | {"key": self.headers["Authorization"], "path": self.path})
                answer = outer.script(body["state"], body["questions"]["tool"]["criteria"])
                usage = {"input_tokens": 100, "output_tokens": 0}
                data = json.dumps(
                    {"model": outer.model, "answers": {"tool": answer}, "usage": usage}
                ).encode()
                self.send_response(answer if isinstance(answer, int) else 200)
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                self.wfile.write(data)

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 64

        self._server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
