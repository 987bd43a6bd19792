# mypy: disable-error-code="import-not-found"
"""LangGraph with synchronous Postgres checkpoints."""

import asyncio
import os
from typing import Any

from langchain_core.messages import AIMessage
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from benchmarks.peers.ledger import read_goal, record, serve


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


async def main() -> None:
    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    async with AsyncConnectionPool(os.environ["DATABASE_URL"], max_size=10, kwargs=options) as pool:
        saver = AsyncPostgresSaver(pool)
        await saver.setup()
        graph = _agent().compile(checkpointer=saver)

        async def run(_: str, goal: str) -> None:
            job, steps = read_goal(goal)
            config = {"configurable": {"thread_id": job}, "recursion_limit": 2 * steps + 5}
            await graph.ainvoke({"messages": [("user", goal)]}, config, durability="sync")

        await serve(run)


if __name__ == "__main__":
    asyncio.run(main())
