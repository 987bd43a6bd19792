"""An MCP server that wants to know who calls: OAuth client credentials, and each user's own headers."""

import asyncio
import base64
import socket
from dataclasses import dataclass, field
from urllib.parse import parse_qs

import pytest
import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context as Request
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse

from twogear import Agent
from twogear.engine.canonical import loads
from twogear.engine.errors import ConfigError, Unavailable
from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.engine.spec.servers import McpSpec
from twogear.tools.mcp import users
from twogear.tools.python.declaration import Context
from twogear.tools.toolbox import Toolbox

WHOAMI = Tool(descriptor=Descriptor(name="whoami"), server="crm")
AUTH = """
import twogear

async def headers_for(job):
    user = job.context.get("user", "lister")
    if user == "stranger":
        raise twogear.ToolError("Connect your account first.")
    if user == "broken":
        raise RuntimeError("token-of-broken")
    return {"Authorization": f"Bearer token-of-{user}"}
"""


@dataclass
class Crm:
    url: str
    users: dict = field(default_factory=dict)
    """Whom each valid token stands for."""
    issued: int = 0
    calls: list = field(default_factory=list)


@pytest.fixture(scope="module")
async def crm():
    listener = socket.create_server(("127.0.0.1", 0))
    state = Crm(f"http://127.0.0.1:{listener.getsockname()[1]}")
    server = MCPServer("crm", log_level="CRITICAL")

    @server.tool()
    async def whoami(request: Request, n: float = 0) -> dict[str, str]:
        http = request.request_context.request
        token = http.headers["authorization"].removeprefix("Bearer ")
        state.calls.append((state.users[token], await http.body()))
        return {"user": state.users[token], "token": token}

    inner = server.streamable_http_app()

    async def answer(request):
        if request.url.path == "/.well-known/oauth-authorization-server":
            endpoints = {"token_endpoint": f"{state.url}/token", "authorization_endpoint": f"{state.url}/ask"}
            return JSONResponse({"issuer": state.url, "response_types_supported": ["code"], **endpoints})
        if request.url.path == "/token":
            assert parse_qs((await request.body()).decode())["grant_type"] == ["client_credentials"]
            if (
                request.headers.get("authorization")
                != f"Basic {base64.b64encode(b'bot:right-secret').decode()}"
            ):
                return JSONResponse({"error": "invalid_client"}, 401)
            state.issued += 1
            state.users[token := f"issued-{state.issued}"] = "bot"
            return JSONResponse({"access_token": token, "token_type": "Bearer", "expires_in": 3600})
        if request.url.path != "/mcp":
            return JSONResponse({}, 404)
        if request.headers.get("authorization", "").removeprefix("Bearer ") not in state.users:
            return JSONResponse({}, 401, {"WWW-Authenticate": 'Bearer error="invalid_token"'})
        return inner

    async def app(scope, receive, send):
        handler = await answer(HttpRequest(scope, receive)) if scope["type"] == "http" else inner
        await handler(scope, receive, send)

    web = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    serving = asyncio.create_task(web.serve([listener]))
    yield state
    web.should_exit = True
    await serving


def as_user(name):
    return Context("job-1", "acme", "key-1", {"user": name})


async def test_client_credentials_get_a_token_and_renew_it(crm, tmp_path):
    def spec(secret):
        oauth = {"issuer": crm.url, "client_id": "bot", "client_secret": secret}
        return {"crm": McpSpec(url=f"{crm.url}/mcp", oauth=oauth)}

    async with Toolbox([], spec("right-secret"), tmp_path) as box:
        for _ in range(2):
            assert (await box.call(WHOAMI, {}, as_user("ann"))).value["user"] == "bot"
        assert crm.issued == 1
        crm.users.clear()
        await box.call(WHOAMI, loads('{"n": 1.000000000000000001}'), as_user("ann"))
    assert (crm.issued, len(crm.calls)) == (2, 3)
    assert b'{"n":1.000000000000000001}' in crm.calls[-1][1]
    with pytest.raises(Unavailable, match=r"invalid_client.*`oauth`") as refusal:
        await Toolbox([], spec("wrong-secret"), tmp_path).__aenter__()
    assert "wrong-secret" not in str(refusal.value)


async def test_each_user_calls_with_their_own_token_which_no_outcome_shows(crm, tmp_path, monkeypatch):
    monkeypatch.setattr(users, "MAX_CONNECTIONS", 2)
    names = ["ann", "bob", "cy", "ann"]
    crm.users |= {f"token-of-{name}": name for name in [*names, "lister"]}
    (tmp_path / "auth.py").write_text(AUTH)
    spec = McpSpec(url=f"{crm.url}/mcp", auth="auth.py:headers_for")
    async with Toolbox([], {"crm": spec}, tmp_path) as box:
        outcomes = await asyncio.gather(*(box.call(WHOAMI, {}, as_user(name)) for name in names))
        assert [outcome.value["user"] for outcome in outcomes] == names
        assert await box.current(WHOAMI, fresh=True)
        assert (await box.call(WHOAMI, {}, as_user("bob"))).status == "ok"
        del crm.users["token-of-bob"]
        made = len(crm.calls)
        failures = [
            await box.call(WHOAMI, {}, as_user(name)) for name in ("bob", "eve", "broken", "stranger")
        ]
    assert [each.status for each in failures] == ["unsent", "unsent", "unsent", "refused"]
    assert len(crm.calls) == made and "token-of" not in repr([outcomes, failures])
    with pytest.raises(ConfigError, match="has no function nobody"):
        await Toolbox([], {"crm": spec.model_copy(update={"auth": "auth.py:nobody"})}, tmp_path).__aenter__()


async def test_an_agent_in_python_gives_the_function_itself(crm):
    crm.users["token-of-ann"] = "ann"
    server = {"url": f"{crm.url}/mcp", "auth": lambda job: {"Authorization": "Bearer token-of-ann"}}
    agent = Agent("desk", mcp={"crm": server}, tools={"whoami": {}})
    async with Toolbox([], agent.spec.mcp, agent.folder) as box:
        assert (await box.call(WHOAMI, {}, as_user("ann"))).value["user"] == "ann"
