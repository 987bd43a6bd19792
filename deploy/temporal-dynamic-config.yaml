# Lets the worker that schedules an activity run it, with no trip through the task queue.
system.enableActivityEagerExecution:
  - value: true
# By default tasks are handed on in 50 ms ticks.
history.transferProcessorMaxPollRPS:
  - value: 1000
# Hands out queued work by turns between tenants, not in the order of its arrival.
matching.enableFairness:
  - value: true
