"""A UHP server with the bank's agent, whose planner does what each goal spells out."""

import json
import threading
from collections import defaultdict

import httpx2
import openai

from tests.support.scripted_llm import answer, ask, calls, failure
from tests.support.world import KEY

AGENT = {"workspace": True, "refund": {"approval": {"role": "finance"}}}


def plan(*moves):
    """A goal. A move is `[tool, arguments]`, or one of the words in `Harness.script` with its text."""
    return json.dumps(moves)


def text_of(response):
    return "".join(item["content"][0]["text"] for item in response["output"] if item["type"] == "message")


def code_of(response):
    assert set(response.json()["error"]) == {"type", "code", "message", "param", "detail"}
    return response.status_code, response.json()["error"]["code"]


def events_in(lines):
    return (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: "))


class Harness:
    def __init__(self, world):
        self.world, self.doors = world, defaultdict(threading.Event)
        self.client = httpx2.Client(timeout=120, limits=httpx2.Limits(max_keepalive_connections=0))
        world.llm.script = self.script

    def script(self, seen):
        """One move for each result so far, and then the last result as the answer."""
        moves = json.JSONDecoder().raw_decode(seen.goal)[0] if seen.goal.startswith("[[") else [["say", "ok"]]
        if len(seen.results) >= len(moves):
            return answer(seen.results[-1])
        word, given = moves[len(seen.results)]
        if word == "wait":
            self.doors[given].wait(120)
        special = {"say": answer, "wait": answer, "ask": ask, "fail": failure}
        return special[word](given) if word in special else calls((word, given))

    def http(self, method, path, key=KEY, headers=None, **options):
        headers = {"Authorization": f"Bearer {key}"} | (headers or {})
        return self.client.request(method, f"{self.world.stack.url}/v1{path}", headers=headers, **options)

    def get(self, path, **options):
        response = self.http("GET", path, **options)
        assert response.status_code == 200, response.text
        return response.json()

    def post(self, given, after=None, key=KEY, headers=None, **fields):
        body = {"input": given, **fields} | ({"previous_response_id": after["id"]} if after else {})
        return self.http("POST", "/responses", key, headers, json=body)

    def run(self, *given, **fields):
        response = self.post(*given, **fields)
        assert response.status_code == 200, response.text
        return response.json()

    def reply(self, asking, text, **options):
        item = {"type": "input_response", "input_request_id": asking["output"][-1]["id"], "answer": text}
        return self.post([item], asking, **options)

    def ended(self, response_id):
        return list(events_in(self.http("GET", f"/responses/{response_id}?stream=true").text.split("\n")))[
            -1
        ]["response"]

    def openai(self):
        return openai.OpenAI(base_url=f"{self.world.stack.url}/v1", api_key=KEY, max_retries=0)
