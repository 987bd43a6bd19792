name: git
instructions: >
  You help with one Git repository, whose path is `repo` in the job's context, and you tell the time.
  Look at what is staged before you commit.

system1:
  examples: examples.jsonl

# With LLM_MODEL unset there is no planner, and what System 1 cannot decide waits for a person.
system2:
  model: ${LLM_MODEL:-}
  base_url: ${LLM_URL:-}
  api_key: ${LLM_KEY:-}

mcp:
  git: {command: [python, -m, mcp_server_git]}
  # The server writes its local zone into its tools' descriptions. Fixed, they are the same on every worker.
  time: {command: [python, -m, mcp_server_time, --local-timezone, UTC]}

# The servers offer more, such as git_reset and git_checkout. What is not listed here cannot be called.
tools:
  git_log:
    risk: low
    effect: read
    args:
      repo_path: "{{context.repo}}"
      max_count: {pattern: '(?i)\b(\d+) (?:(?:most )?recent |latest |last )?commits\b'}
    reply: "{{result}}"

  git_status:
    risk: low
    effect: read
    args: {repo_path: "{{context.repo}}"}
    reply: "{{result}}"

  git_diff_staged:
    risk: low
    effect: read
    args: {repo_path: "{{context.repo}}"}
    reply: "{{result}}"

  git_commit:
    risk: high
    effect: once
    summary: "Commit the staged changes in {{args.repo_path}} as: {{args.message}}"
    args:
      repo_path: "{{context.repo}}"
      message: {pattern: '"([^"]+)"|“([^”]+)”|(?<!\w)''(.+)''(?!\w)'}
    harmless_errors: ['No changes staged for commit']
    reply: "{{result}}"

  get_current_time:
    risk: low
    effect: read
    args:
      timezone: {pattern: '\b(?:UTC(?![+-])|[A-Z][a-z]+(?:/[A-Z][A-Za-z_-]+)+)\b'}
    trusted: [timezone, datetime]
    reply: "In {{result.timezone}} it is {{result.day_of_week}}, {{result.datetime}}."

policy:
  rules:
    # Only the caller chooses the repository: not the request's text, a commit message or the LLM.
    - if: has(args.repo_path) && origin.repo_path != 'context'
      then: block
