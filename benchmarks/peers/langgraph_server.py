# mypy: disable-error-code="import-not-found"
"""LangGraph with synchronous Postgres checkpoints. A connection names a graph and a goal, and gets the answer."""

import asyncio
import json
import operator
import os
from typing import Annotated, Any, TypedDict

from langchain_core.messages import AIMessage
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from benchmarks.peers.ledger import read_goal, record


def _agent() -> Any:
    """The agent loop of LangGraph's quickstart, with a model that answers at once."""

    async def model(state: Any) -> Any:
        job, steps = read_goal(state["messages"][0].content)
        done = len(state["messages"]) // 2
        call = {"name": "record", "args": {"job": job, "number": done}, "id": f"call_{done}"}
        return {"messages": [AIMessage("", tool_calls=[call]) if done < steps else AIMessage("Done.")]}

    async def route(state: Any) -> Any:
        return tools_condition(state)  # Left synchronous, it would cost a thread's hand-off at every step.

    graph = StateGraph(MessagesState).add_node("model", model).add_node("tools", ToolNode([record]))
    return graph.add_edge(START, "model").add_conditional_edges("model", route).add_edge("tools", "model")


class _Progress(TypedDict):
    goal: str
    results: Annotated[list[int], operator.add]


def _one_node() -> Any:
    """The least that LangGraph can do for a step: one node, one checkpoint and no messages."""

    async def call(state: _Progress) -> Any:
        return {"results": [await record(read_goal(state["goal"])[0], len(state["results"]))]}

    async def route(state: _Progress) -> Any:
        return "call" if len(state["results"]) < read_goal(state["goal"])[1] else END

    graph = StateGraph(_Progress).add_node("call", call)
    return graph.add_edge(START, "call").add_conditional_edges("call", route)


async def main() -> None:
    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    async with AsyncConnectionPool(os.environ["DATABASE_URL"], max_size=10, kwargs=options) as pool:
        saver = AsyncPostgresSaver(pool)
        await saver.setup()
        graphs = {
            "agent": _agent().compile(checkpointer=saver),
            "one_node": _one_node().compile(checkpointer=saver),
        }

        async def run(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            try:
                graph, goal = json.loads(await reader.readline())
                job, steps = read_goal(goal)
                given = {"messages": [("user", goal)]} if graph == "agent" else {"goal": goal}
                config = {"configurable": {"thread_id": job}, "recursion_limit": 2 * steps + 5}
                await graphs[graph].ainvoke(given, config, durability="sync")
                writer.write(b"Done.")
            finally:
                writer.close()

        async with await asyncio.start_server(run, "127.0.0.1", 0, backlog=1024) as server:
            print(server.sockets[0].getsockname()[1], flush=True)
            await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
