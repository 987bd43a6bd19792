"""The rules of a job, as pure code: no I/O, and time is passed in."""
