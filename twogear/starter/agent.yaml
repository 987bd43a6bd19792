# Try it from this folder:
#   twogear run "Where is order A-1042?"
#   twogear run "Refund order A-1042"
name: shop
instructions: You handle customer requests for a small online shop. Answer briefly.

# System 1 is a small local model. At first it takes only requests that are worded like its examples.
# It earns the rest on real traffic.
system1:
  examples: examples.jsonl  # Model-labelled. Replace them with your own; "tool": null means none applies.
  max_error: 0.05           # To earn them, it must show that at most this share of its calls is wrong.

# System 2 is an LLM on any OpenAI-compatible server, for what System 1 is unsure of.
# While LLM_MODEL is unset, those requests wait for a person: see `twogear inbox`.
# The three variables can go in a file named .env, beside this one.
system2:
  model: ${LLM_MODEL:-}
  base_url: ${LLM_URL:-}
  api_key: ${LLM_KEY:-}

python: [tools.py]

# The allowlist. Nothing else can be called, whoever asks.
tools:
  get_order:
    risk: low
    effect: read                          # It changes nothing, so it may be retried.
    args: {order_id: {pattern: 'A-\d+'}}  # How System 1 finds the argument in the request.
    trusted: [id, status, total_cents]    # Result fields that no customer can write to.
    reply: "Order {{result.id}} is {{result.status}}."  # Ends the job, with no LLM.

  check_stock:
    risk: low
    effect: read
    args: {sku: {pattern: 'SKU-\d+'}}
    reply: "{{result.name}}: {{result.in_stock}} in stock."

  find_refund:
    risk: low
    effect: read
    args: {order_id: {pattern: 'A-\d+'}}
    reply: "Refunded so far for order {{result.order_id}}: {{result.amount}}."

  refund:
    risk: high    # It waits for a person's approval.
    effect: once  # It is never retried blindly. After a crash, the check looks for the payment.
    # What the approver reads. The preview is a read that is made before they are asked.
    summary: "Refund {{args.cents|or:preview.total_cents|money:USD}} for order {{args.order_id}}"
    preview: {tool: get_order, args: {order_id: "{{args.order_id}}"}}
    args:
      order_id: {pattern: 'A-\d+'}
      cents: {pattern: '(?i)(\d+) cents\b'}  # Any other amount, such as "$5" or "half", escalates.
    check:
      tool: find_refund
      args: {order_id: "{{args.order_id}}"}
      done_if: result.found  # If it finds none, a person decides.
    reply: "Refunded {{result.amount}} for order {{result.order_id}}."

# Rules in CEL, applied to every call.
policy:
  rules:
    # Refund only an order that the request, the caller or a trusted field named.
    - if: tool == 'refund' && origin.order_id in ['untrusted', 'generated']
      then: block
      message: Refund only an order that the customer named.

budget: {steps: 20, time: 10m}
