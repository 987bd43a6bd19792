"""An OpenAI-compatible server on loopback that answers from a script, and is as strict as a real one.

with ScriptedLLM(lambda seen: answer("Done") if seen.results else calls(("ping", {}))) as llm:
    spec = System2Spec(model="scripted", base_url=llm.url)
"""

import contextlib
import json
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import urlsplit

from tests.support.provider_profiles import Profile, Refused

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_TAGS = "\n\n<twogear:"
_TOLD_CALL = re.compile(r"<twogear:call>(\S+) (.*)\n<twogear:result>((?s:.*?))</twogear:result>")
_REMARK = re.compile(r"<twogear:(caller|note|user)>(.*?)</twogear:", re.DOTALL)


@dataclass(frozen=True)
class Seen:
    """One request."""

    body: dict[str, Any]
    headers: dict[str, str]
    """With lower-case names."""
    api: str
    path: str = ""

    @property
    def items(self) -> list[dict[str, Any]]:
        return list(self.body["messages" if self.api == "chat" else "input"])

    @property
    def system(self) -> str:
        """The system message, and whatever Twogear says in tags about the job and the step."""
        remarks = (text for item in self.items[1:] for _, text in _REMARK.findall(_text(item)))
        return "\n\n".join([self.items[0]["content"], *remarks])

    @property
    def goal(self) -> str:
        """The last user message: any before it are a conversation's earlier turns."""
        last = next(item for item in reversed(self.items) if item.get("role") == "user")
        return _text(last).partition(_TAGS)[0]

    @property
    def results(self) -> list[str]:
        """The tool results so far, oldest first, whoever made the calls."""
        found = []
        for item in self.items[1:]:
            if item.get("role") == "tool" or item.get("type") == "function_call_output":
                found.append(_text(item).partition(_TAGS)[0])
            found += [result for _, _, result in _TOLD_CALL.findall(_text(item))]
        return found

    @property
    def made(self) -> list[tuple[str, Any]]:
        """The calls so far, oldest first, whoever made them."""
        found = []
        for item in self.items[1:]:
            own = [call["function"] for call in item.get("tool_calls", ())]
            found += [(each["name"], each["arguments"]) for each in (item, *own) if "arguments" in each]
            found += [(name, args) for name, args, _ in _TOLD_CALL.findall(_text(item))]
        return [(name, json.loads(args)) for name, args in found]

    @property
    def functions(self) -> list[dict[str, Any]]:
        return [tool.get("function", tool) for tool in self.body.get("tools", ())]

    @property
    def tools(self) -> list[str]:
        return [function["name"] for function in self.functions]


def _text(item: dict[str, Any]) -> str:
    text = item.get("content") or item.get("output")
    return text if isinstance(text, str) and item.get("role") != "assistant" else ""


@dataclass(frozen=True)
class Move:
    """What the script answers."""

    text: str | None = None
    calls: tuple[tuple[str, Any], ...] = ()
    status: int = 200
    """0 closes the connection without an answer."""
    headers: dict[str, str] = field(default_factory=dict)
    content: bytes | None = None


def calls(*made: tuple[str, Any]) -> Move:
    """Each call is a tool's name and its arguments. Arguments given as a string are sent as they are."""
    return Move(calls=made)


def answer(text: str) -> Move:
    return Move(text=text)


def ask(question: str) -> Move:
    return calls(("ask_user", {"question": question}))


def failure(status: int, headers: dict[str, str] | None = None, message: str = "Scripted failure") -> Move:
    return Move(text=message, status=status, headers=headers or {})


def raw(body: Any) -> Move:
    """A 200 with these bytes or this text, or with any other value as JSON."""
    if isinstance(body, str):
        return Move(content=body.encode(), headers={"Content-Type": "text/html"})
    return Move(content=body if isinstance(body, bytes) else json.dumps(body).encode())


def hang_up() -> Move:
    return Move(status=0)


class ScriptedLLM:
    def __init__(self, script: Callable[[Seen], Move], usage: tuple[int, int] | None = (100, 20)) -> None:
        self.script = script
        self.usage = usage
        """The input and output tokens that each reply reports. None reports no usage."""
        self.profile = Profile()
        """The provider to imitate."""
        self.requests: list[Seen] = []
        self.rejections: list[str] = []
        """Why requests were answered with an error instead of reaching the script."""
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.llm = self

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._server.server_port}{self.profile.base}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def respond(self, seen: Seen) -> Move:
        self.requests.append(seen)
        try:
            _check(seen)
            self.profile.check(seen)
        except (Refused, ValueError, KeyError, TypeError) as error:
            self.rejections.append(repr(error))
            return self.error(*error.args if isinstance(error, Refused) else (400, repr(error)))
        move = self.script(seen)
        if move.content is not None or not move.status:
            return move
        if move.status != 200:
            return self.error(move.status, move.text, move.headers)
        made = [
            (self.profile.call_id(), name, args if isinstance(args, str) else json.dumps(args))
            for name, args in move.calls
        ]
        write = _chat_reply if seen.api == "chat" else _responses_reply
        reply = write(move.text, made, self.usage) | {"model": seen.body["model"]}
        self.profile.reword(reply)
        return raw(reply)

    def error(self, status: int, message: Any, headers: dict[str, str] | None = None) -> Move:
        status, body = self.profile.error(status, message)
        return Move(status=status, headers=headers or {}, content=json.dumps(body).encode())


class _Server(ThreadingHTTPServer):
    llm: ScriptedLLM
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # Tests kill clients in mid-request.
            super().handle()

    def do_POST(self) -> None:
        content = self.rfile.read(int(self.headers["Content-Length"]))
        llm = self.server.llm
        base = urlsplit(llm.url).path.rstrip("/")
        paths = {f"{base}/chat/completions": "chat", f"{base}/responses": "responses"}
        api = paths.get(urlsplit(self.path).path)
        headers = {name.lower(): value for name, value in self.headers.items()}
        move = (
            llm.respond(Seen(json.loads(content), headers, api, self.path))
            if api
            else llm.error(404, f"Cannot POST {self.path}")
        )
        if not move.status:
            self.close_connection = True
            return
        self.send_response(move.status)
        for name, value in ({"Content-Type": "application/json"} | move.headers).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(move.content or b"")))
        self.end_headers()
        self.wfile.write(move.content or b"")

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _check(seen: Seen) -> None:
    _require(seen.body["model"], "no model")
    _require(None not in seen.body.values(), "a parameter is null")
    _require(all(map(_NAME.fullmatch, seen.tools)), "a tool's name is not allowed")
    _require(len(set(seen.tools)) == len(seen.tools), "two tools share a name")
    used: set[str] = set()
    waiting: set[str] = set()
    for item in seen.items:
        if item.get("role") == "tool" or item.get("type") == "function_call_output":
            call_id = item["tool_call_id" if seen.api == "chat" else "call_id"]
            _require(call_id in waiting, f"the result for {call_id} follows no call")
            _require(isinstance(item.get("content", item.get("output")), str), "a result is not text")
            waiting.remove(call_id)
            continue
        if seen.api == "chat":
            _require(not waiting, f"no result for {waiting}")
            _require(item.get("content") or item.get("tool_calls"), "a message is empty")
            _require(item.get("tool_calls") != [], "`tool_calls` is empty")
            made = [(call["id"], call["function"]) for call in item.get("tool_calls", ())]
        else:
            made = [(item["call_id"], item)] if item.get("type") == "function_call" else []
        for call_id, function in made:
            _require(isinstance(call_id, str) and call_id not in used, f"the id {call_id} is not unique")
            _require(_NAME.fullmatch(function["name"]), "a call's name is not allowed")
            _require(isinstance(json.loads(function["arguments"]), dict), "arguments are not an object")
            used.add(call_id)
            waiting.add(call_id)
    _require(not waiting, f"no result for {waiting}")


def _chat_reply(
    text: str | None, made: list[tuple[str, str, str]], usage: tuple[int, int] | None
) -> dict[str, Any]:
    tool_calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, name, arguments in made
    ]
    message = {"role": "assistant", "content": text, "refusal": None, "tool_calls": tool_calls or None}
    return {
        "object": "chat.completion",
        "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if made else "stop"}],
        "usage": usage and {"prompt_tokens": usage[0], "completion_tokens": usage[1]},
    }


def _responses_reply(
    text: str | None, made: list[tuple[str, str, str]], usage: tuple[int, int] | None
) -> dict[str, Any]:
    output: list[dict[str, Any]] = [
        {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}
        for call_id, name, arguments in made
    ]
    if text is not None:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        output.append({"type": "message", "role": "assistant", "content": content})
    return {
        "object": "response",
        "status": "completed",
        "output": output,
        "usage": usage and {"input_tokens": usage[0], "output_tokens": usage[1]},
    }
