"""A database that has gone back in time starts halted, and no open job repeats a write unasked."""

import pytest

from tests.support.world import refund, sql, until
from twogear.store.switches import RESTORE

FORGET_IDENTITY = "UPDATE installation SET identity = NULL"


class Backup:
    def __init__(self, world, services):
        self._world, self._url = world, services.database_url
        world.stop()
        sql(self._url, f"CREATE DATABASE {world.name}_backup TEMPLATE {world.name}")

    def restore(self, *, in_place):
        """A restore of the server's own files keeps the database's identity, so only Temporal can tell."""
        name = self._world.name
        self._world.stop()
        sql(self._url, f"DROP DATABASE {name} WITH (FORCE)")
        sql(self._url, f"ALTER DATABASE {name}_backup RENAME TO {name}")
        if in_place:
            self._world.sql(FORGET_IDENTITY)


def listed_by_temporal(world, job, status):
    async def is_listed(handle):
        query = f"WorkflowId = '{handle.id}' AND ExecutionStatus = '{status}'"
        return (await handle._client.count_workflows(query)).count

    until(lambda: world.workflow(job, is_listed))


@pytest.mark.parametrize("clue", ["another database", "a finished workflow", "a workflow that is ahead"])
def test_a_payment_made_since_the_backup_is_not_made_again_unasked(world, services, clue):
    moves = [refund(1), refund(2)][: 1 if clue == "a finished workflow" else 2]
    job = world.start(*moves).run("Refund")
    backup = Backup(world, services)
    assert world.start().resume() == [], "a restart is no restore"
    if world.approve(job).ended_at:
        listed_by_temporal(world, job, "Completed")
    backup.restore(in_place=clue != "another database")

    client = world.start()
    if clue != "a workflow that is ahead":
        assert [halt.halted_by for halt in client.resume(tool="refund")] == [RESTORE]
    client.approve(job.pending[0].id)  # By someone who does not know of the restore.
    until(lambda: world.sql("SELECT FROM halts"))
    client.wait(job.id)
    assert client.resume() == []

    (item,) = until(client.inbox)
    assert (item.reason, item.args["cents"], world.bank.payments) == ("restored", 1, [("A-1", 1)])
    client.cancel(job.id)
    assert world.start().resume(tool="refund") == [], "one restore halts once"
    assert world.client.audit_verify().ok


def test_a_job_that_only_temporal_knows_gives_a_restore_away(world, services):
    world.start()
    backup = Backup(world, services)
    listed_by_temporal(world, world.start().run("Go"), "Completed")
    backup.restore(in_place=True)

    assert world.start().run("Go").held == "halted"
    assert world.client.resume() == world.start().resume(tool="refund") == []
