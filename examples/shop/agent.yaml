name: shop
instructions: >
  You handle customer requests for an online homeware shop. Look an order up before you change it, and
  check for an earlier refund before you pay one. Customers may return goods within 30 days of delivery.
  An order can be cancelled or redirected until it ships, and is charged only then. Answer briefly.

system1:
  examples: examples.jsonl
  max_error: 0.05

# With LLM_MODEL unset there is no planner, and what System 1 cannot decide waits for a person.
system2:
  model: ${LLM_MODEL:-}
  base_url: ${LLM_URL:-}
  api_key: ${LLM_KEY:-}

python: [tools.py]

tools:
  get_order:
    owner: fulfilment
    risk: low
    effect: read
    args: {order_id: &order_id {pattern: 'A-\d+'}}
    trusted: [id, status, total_cents, email, sku]  # Not customer_note or address: customers write those.
    reply: "Order {{result.id}} is {{result.status}}."

  list_orders:
    owner: support
    risk: low
    effect: read
    args: {email: {pattern: '[\w.+-]+@[\w-]+(?:\.[\w-]+)+'}}
    trusted: [orders.id, orders.status, orders.total_cents]
    reply: "Orders of {{args.email}}: {{result.summary}}."

  check_stock:
    owner: warehouse
    risk: low
    effect: read
    args: {sku: {pattern: '(?i)SKU-\d+'}}
    trusted: [sku, price_cents, in_stock]
    reply: "{{result.name}} ({{result.sku}}) costs {{result.price}}. In stock: {{result.in_stock}}."

  gift_card_balance:
    owner: finance
    risk: low
    effect: read
    args: {code: {pattern: '(?i)GC-\d+'}}
    trusted: [code, balance_cents]
    reply: "Gift card {{result.code}} has {{result.balance}} left."

  find_refund:
    owner: finance
    risk: low
    effect: read
    args: {order_id: *order_id}
    trusted: [order_id, found, cents]
    reply: "{{result.amount}} has been refunded for order {{result.order_id}}."

  send_invoice:
    owner: finance
    risk: low
    effect: idempotent
    cost_usd: 0.001
    args: {order_id: *order_id}
    reply: "The invoice for order {{result.order_id}} is on its way to {{result.sent_to}}."

  change_address:
    owner: fulfilment
    risk: medium
    effect: idempotent
    args:
      order_id: *order_id
      address: {pattern: '\bto (\d+ [\w ]+, [A-Z][\w-]*(?: [A-Z0-9][\w-]*)*)\.?$'}
    reply: "Order {{result.id}} will be delivered to {{result.address}}."

  cancel_order:
    owner: fulfilment
    risk: medium
    effect: once
    args: {order_id: *order_id}
    check:
      tool: get_order
      args: {order_id: "{{args.order_id}}"}
      done_if: result.status == 'cancelled'
    reply: "Order {{result.id}} is cancelled."

  refund:
    owner: finance
    risk: high
    effect: once
    approval: {role: finance, expires: 48h}
    args:
      order_id: *order_id
      # Only "500 cents" is a number that the schema takes. Any other mention of an amount is caught too,
      # so that "refund $5" or "refund half" escalates instead of being proposed as a full refund.
      cents: {pattern: '(?i)(\d+) cents\b|([$€£%]|\b(?:dollars?|euros?|usd|half|part|partial|partially|partly)\b)'}
    check:
      tool: find_refund
      args: {order_id: "{{args.order_id}}", reference: "{{idempotency_key}}"}
      done_if: result.found
    reply: "Refunded {{result.amount}} for order {{result.order_id}}."

policy:
  rules:
    # Money goes only to an order that the request, the caller or the shop's own records named.
    - if: tool == 'refund' && origin.order_id in ['untrusted', 'generated']
      then: block
    # An address that a model found in a note, or made up, needs a person's eye.
    - if: tool == 'change_address' && origin.address in ['untrusted', 'generated']
      then: escalate_human

budget: {steps: 12, cost_usd: 0.25, time: 5m}
