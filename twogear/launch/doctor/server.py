"""Checks of an installation through its API, for whoever holds only TWOGEAR_URL and a key."""

from collections.abc import Iterator
from contextlib import closing

from prometheus_client.parser import text_string_to_metric_families

from twogear.client.endpoint import Endpoint
from twogear.client.transport import Transport
from twogear.engine.errors import Forbidden, NotFound, Unavailable
from twogear.launch.doctor.findings import (
    NO_AGENT,
    Finding,
    Patient,
    fault,
    guarded,
    of_catalog,
    of_halts,
    of_workers,
)
from twogear.settings import Settings


def examine(settings: Settings, patient: Patient) -> Iterator[Finding]:
    root = str(settings.url).rstrip("/")
    with closing(Transport(Endpoint(settings, None))) as api:
        halts = api.send("GET", "/halts")
        yield Finding("api", "ok", "The API answers, reaches Postgres, and takes the key.")
        yield from of_halts(len(halts))
        if api.send("GET", f"{root}/readyz").get("temporal") == "down":
            cause = "The API does not reach Temporal, so jobs would wait."
            yield Finding("temporal", "fault", f"{cause} Check that it is running, and the API's log.")
            return
        workers = None
        try:
            workers = _workers(api, root)
        except (Forbidden, Unavailable) as error:
            yield Finding("worker", "warning", f"Workers were not looked for. {error}")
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


def _workers(api: Transport, root: str) -> dict[str, float]:
    with api.stream("GET", f"{root}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    for family in families:
        if family.name == "twogear_workers":
            return {sample.labels["agent"]: sample.value for sample in family.samples}
    raise Unavailable("The API could not count them in time. Run this again.")
