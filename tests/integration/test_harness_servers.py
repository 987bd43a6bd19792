"""Delegating to a scripted server that answers as HarnessRouter 0.3 does."""

import pytest

from tests.support.scripted_harness import ScriptedHarness
from tests.support.scripted_llm import calls
from tests.support.shortcuts import set_constants
from tests.support.world import until
from twogear.activities import delegate
from twogear.launch.doctor.tools import examine_harnesses
from twogear.tools import harness

DELEGATE = calls(("coder", {"task": "Write the files"}))
TASK = {"id": "r", "metadata": {"session_id": "s"}}
RUNNING = TASK | {"status": "running", "output": []}
USAGE = {"input_tokens": 400, "output_tokens": 100, "total_tokens": 500, "cache_read_tokens": 600}


def said(text):
    return {"type": "message", "status": "completed", "content": [{"type": "output_text", "text": text}]}


@pytest.fixture(scope="module")
def server(module_world):
    with ScriptedHarness({}) as remote, pytest.MonkeyPatch.context() as patch:
        set_constants(patch, harness, _POLL_SECONDS=0.02)
        set_constants(patch, delegate, _RETRY_SECONDS=0.02, _WATCH_SECONDS=0.05)
        price = {"input": 10, "cached_input": 1, "output": 20}
        remote.options = {
            "functions": {"coder": {"approval": "none"}},
            "harnesses": {"coder": {"url": remote.url, "api_key": "key\n", "harness": "h", "price": price}},
            "workspace": True,
        }
        steps = [{"tool": "coder", "args": {"task": "Write the files"}}, {"tool": "list_files"}]
        module_world.start(
            playbooks={"fix": {"description": "Have it fixed", "steps": steps}}, **remote.options
        )
        yield remote


@pytest.fixture
def replies(server):
    server.paths.clear()
    server.replies.clear()
    server.replies.update(
        {
            "uhp": [{"capabilities": {"idempotency": True, "files_output": True}}],
            "harnesses": [{"harnesses": []}],
            "harnesses/h": [{"id": "h"}],
            "responses": [RUNNING],
            "sessions/s/files": [{"files": []}],
        }
    )
    return server.replies


def result_of(world, job):
    return world.records(job, "result")[-1].content["result"]


def test_files_keep_their_folders_cached_tokens_count_and_another_model_is_named(
    module_world, server, replies
):
    files = [{"filename": "x.txt", "path": f"{name}/x.txt", "container_id": "c", "id": name} for name in "ab"]
    fallback = {"session_id": "s", "model_fallback": True, "requested_model": "large"}
    replies["responses/r"] = [
        RUNNING | {"status": "completed", "usage": USAGE, "model": "small", "metadata": fallback}
    ]
    replies["sessions/s/files"] = [{"files": [*files, files[0]]}]
    replies |= {"containers/c/files/a/content": [b"A"], "containers/c/files/b/content": [503, b"B"]}
    job = module_world.new_tenant(DELEGATE).run("Delegate")
    result, ended = result_of(module_world, job), module_world.records(job, "delegated")[-1].data
    assert (result["workspace_files"], len(result["files_left_behind"])) == (["a/x.txt", "b/x.txt"], 1)
    assert result["model_fallback"] == {"requested": "large", "used": "small"}
    assert (ended["tokens"], ended["cost_usd"]) == (1100, pytest.approx(0.0066))
    assert (server.keys, server.paths.count("responses")) == ({"Bearer key"}, 1)


def test_an_unknown_harness_gets_no_task_and_the_doctor_names_it(module_world, server, replies):
    agent = module_world.agent(**server.options)
    assert "takes the key" in str(list(examine_harnesses(agent)))
    del replies["harnesses/h"]
    assert "no harness 'h'" in module_world.new_tenant(DELEGATE).run("Delegate").output
    assert "no harness 'h'" in str(list(examine_harnesses(agent)))
    assert "responses" not in server.paths


def test_progress_comes_from_the_feed_when_polls_show_none(module_world, replies):
    def done(response, index, text):
        event = {"type": "response.output_item.done", "output_index": index, "item": said(text)}
        return {"response_id": response, "event": event}

    replies["responses/r"] = [RUNNING]
    replies["harnesses/h/events"] = [[done("r", 0, "One"), done("other", 1, "Not ours"), done("r", 1, "Two")]]
    client = module_world.new_tenant(DELEGATE)
    job = client.run("Delegate", detach=True)

    def progress():
        return [
            r.content["text"] for r in module_world.records(job, "delegated") if r.data["event"] == "progress"
        ]

    until(lambda: len(progress()) == 2)
    replies["responses/r"] = [
        RUNNING | {"status": "completed", "output": [said(t) for t in ("One", "Two", "End")]}
    ]
    assert (client.wait(job.id).status, progress()) == ("completed", ["One", "Two", "End"])


def test_a_cancellation_between_two_tries_reaches_the_server_and_no_usage_is_not_free(
    module_world, server, replies
):
    question = {"type": "input_request", "id": "q", "prompt": "Go on?"}
    asking = {
        "status": "incomplete",
        "incomplete_details": {"reason": "input_required"},
        "output": [question],
    }
    replies |= {"responses": [RUNNING | asking, 503], "sessions/s/cancel": [{}]}
    client = module_world.new_tenant(DELEGATE)
    job = client.run("Delegate")
    client.answer(job.pending[0].id, "Yes")
    until(lambda: server.paths.count("responses") > 5)
    client.cancel(job.id)
    job = client.wait(job.id)
    assert (job.status, job.unresolved_step, server.paths[-1]) == ("cancelled", None, "sessions/s/cancel")
    assert module_world.records(job, "delegated")[-2].data["usage_estimated"] and job.usage.cost_usd is None


def test_only_a_task_that_has_completed_counts_as_done(module_world, replies):
    replies["responses/r"] = [RUNNING, TASK | {"status": "incomplete"}]
    job = module_world.new_tenant(calls(("fix", {})), DELEGATE).run("Delegate")
    assert result_of(module_world, job) == {
        "status": "incomplete",
        "output": "",
        "usage": "unknown",
        "workspace_files": [],
    }
    assert module_world.records(job, "playbook_ended")[0].data["outcome"] == "handed_over"
    assert job.pending[0].reason == "repeated_write"
