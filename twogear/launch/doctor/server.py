"""Checks of an installation through its API, for whoever holds only TWOGEAR_URL and a key."""

from collections.abc import Iterator
from contextlib import closing

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from twogear.client.endpoint import Endpoint
from twogear.client.transport import Transport
from twogear.engine.errors import Forbidden, NotFound, Unavailable
from twogear.launch.doctor.findings import (
    NO_AGENT,
    Finding,
    Patient,
    fault,
    guarded,
    of_alert,
    of_catalog,
    of_halts,
    of_held,
    of_workers,
)
from twogear.settings import Settings
from twogear.store.switches import RESTORE


def examine(settings: Settings, patient: Patient) -> Iterator[Finding]:
    root = str(settings.url).rstrip("/")
    with closing(Transport(Endpoint(settings, None))) as api:
        halts = api.send("GET", "/halts")
        yield Finding("api", "ok", "The API answers, reaches Postgres, and takes the key.")
        yield from of_halts(len(halts), is_restored=any(halt["halted_by"] == RESTORE for halt in halts))
        if api.send("GET", f"{root}/readyz").get("temporal") == "down":
            cause = "The API does not reach Temporal, so jobs would wait."
            yield Finding("temporal", "fault", f"{cause} Check that it is running, and the API's log.")
            return
        workers = None
        try:
            gauges = _gauges(api, root)
            workers = {sample.labels["agent"]: sample.value for sample in gauges["twogear_workers"]}
            yield from _examine_backlog(gauges, patient)
        except (Forbidden, Unavailable) as error:
            yield Finding("worker", "warning", f"Workers and held jobs were not looked for. {error}")
        for name in [patient.name] if patient.name else workers or ():
            yield from guarded("catalog", _examine_catalog(api, name, patient))
            if workers and name in workers:
                yield of_workers(name, workers[name])
        if workers == {} and not patient.name:
            yield NO_AGENT


def _examine_catalog(api: Transport, agent: str, patient: Patient) -> Iterator[Finding]:
    try:
        yield from of_catalog(api.send("GET", "/catalog", agent=agent), patient)
    except NotFound as error:  # No worker has ever registered it.
        yield fault("worker", error)


def _examine_backlog(gauges: dict[str, list[Sample]], patient: Patient) -> Iterator[Finding]:
    for _, labels, count, *_ in (*gauges["twogear_jobs_held"], *gauges["twogear_alerts"]):
        if count and patient.name in (None, agent := labels["agent"]):
            if "reason" in labels:
                yield from of_held(agent, labels["reason"], count)
            else:
                yield of_alert(agent, labels["kind"], count)


def _gauges(api: Transport, root: str) -> dict[str, list[Sample]]:
    with api.stream("GET", f"{root}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    gauges = {family.name: family.samples for family in families}
    if "twogear_workers" not in gauges:
        raise Unavailable("The API could not count them in time. Run this again.")
    return gauges
