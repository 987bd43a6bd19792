"""The work of a job: decide, plan, gate, execute, record."""
