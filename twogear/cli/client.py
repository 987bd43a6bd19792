"""What commands need of a client beyond its public methods."""

from twogear.client.api import Client
from twogear.client.io import finish
from twogear.schemas.api import Job


class CommandClient(Client):
    def can_leave(self, job: Job) -> bool:
        """Whether the job goes on by itself once this command has ended."""
        return self._client._endpoint.is_served(job.agent)

    def start(
        self,
        goal: str | None,
        playbook: str | None,
        inputs: dict[str, str],
        id: str | None,
        context: dict[str, str],
    ) -> Job:
        """Inputs were typed as text, so the server reads each as the type that the playbook declares."""
        order = {"goal": goal, "playbook": playbook, "inputs": inputs or None}
        return finish(self._client._start(order, id, context, inputs_as_text=bool(inputs) or None))

    def follow_on(self, job: Job) -> Job:
        """Like `wait`, without showing again the records that `job` already has."""
        return finish(self._client._follow(job, job.records))
