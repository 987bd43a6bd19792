"""Requests made up from the OpenAPI description get no 5xx. FUZZ_EXAMPLES=200 makes a longer run."""

import os

import schemathesis
from hypothesis import HealthCheck, Phase, given, settings, strategies

from tests.support.harness import AGENT, Harness, plan
from tests.support.world import KEY

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 5))


def test_no_made_up_request_is_a_server_error(world):
    client = world.start(**AGENT)
    uhp, faults, tried = Harness(world), [], set()
    asking = uhp.run(plan(["write_file", {"path": "a", "content": ""}], ["ask", "Well?"]))
    # Made-up ids would all end at a 404. The file's is left to chance, since a real one's preview is a 501.
    real = asking["metadata"] | {"response_id": asking["id"], "item_id": client.inbox()[0].id}
    schema = schemathesis.openapi.from_url(f"{world.stack.url}/api/openapi.json")

    def fuzz(operation):
        cases = strategies.one_of(
            *(operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode)
        )

        @settings(max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(cases, strategies.booleans())
        def send(case, with_real_ids):
            if with_real_ids and case.path_parameters:
                case.path_parameters = {
                    name: real.get(name, made) for name, made in case.path_parameters.items()
                }
            if "wait" in (case.query or {}):
                case.query["wait"] = 0
            if isinstance(case.body, dict) and "wait" in case.body:
                case.body["wait"] = 0
            response = case.call(
                headers={"Authorization": f"Bearer {KEY}"}, timeout=120, allow_redirects=False
            )
            tried.add(operation.label)
            if response.status_code >= 500:
                faults.append((case.as_curl_command(), response.text))

        send()

    operations = [result.ok() for result in schema.get_all_operations()]
    # A halt would hold every blocking task for good, so it comes last.
    for operation in sorted(operations, key=lambda operation: operation.path == "/api/halt"):
        fuzz(operation)

    assert faults == []
    assert len(tried) == len(operations) > 50
