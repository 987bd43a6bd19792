name: shop
instructions: >
  You handle customer requests for an online homeware shop. Look an order up before you change it, and
  check for an earlier refund before you pay one. Customers may return goods within 30 days of delivery.
  An order can be cancelled or redirected until it ships, and is charged only then. Check the stock
  before you ship anything again. Answer briefly.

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
    summary: "Deliver order {{args.order_id}} to {{args.address}}"
    args:
      order_id: *order_id
      # A street, a town of one word, and perhaps a postcode. A looser pattern would take "Leeds ASAP" for the town.
      address: {pattern: '\bto (\d+[A-Za-z]?(?: [A-Z][a-z]+){1,3}, [A-Z][a-z]+(?: [A-Z]{0,2}\d\w*(?: \d[A-Z]{2})?)?)\b'}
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
      resend_after: 1m  # A second cancellation is refused, so sending it again can do no harm.
    reply: "Order {{result.id}} is cancelled."

  refund:
    owner: finance
    risk: high
    effect: once
    approval: {role: finance, expires: 48h}
    summary: "Refund {{args.cents|or:preview.total_cents|money:USD}} for order {{args.order_id}}"
    preview: {tool: get_order, args: {order_id: "{{args.order_id}}"}}
    args:
      order_id: *order_id
      cents: &cents {pattern: '(?i)(\d+) cents\b'}  # Any other amount, such as "$5" or "half", escalates.
    check:
      tool: find_refund
      args: {order_id: "{{args.order_id}}", reference: "{{idempotency_key}}"}
      done_if: result.found  # No `resend_after`: a bank may commit late, so "not found" goes to a person.
    reply: "Refunded {{result.amount}} for order {{result.order_id}}."

  # These three have no examples, so System 1 reaches them only through a playbook.
  copy_order: {owner: fulfilment, risk: medium, effect: idempotent, trusted: [id]}
  book_free_shipment: {owner: fulfilment, risk: medium, effect: idempotent, trusted: [id]}
  send_label: {owner: fulfilment, risk: low, effect: idempotent, cost_usd: 0.001}

# `context.email` is the signed-in customer: `twogear run ... --context email=customer1@example.com`.
# Where it is set, the tools refuse every other customer's orders.
playbooks:
  return_item:
    description: Refund a product that the customer names without an order number
    steps:
      - &mine {id: mine, tool: list_orders, args: {email: "{{context.email}}"}}
      - id: order
        tool: get_order
        # Among all orders, not only the delivered: else the nearest delivered one would stand in.
        args: &meant {order_id: {pick: "{{mine.orders}}", describe: "{{item.product}}"}}
        expect: result.status == 'delivered'
      - {id: before, tool: find_refund, args: {order_id: "{{order.id}}"}, expect: "!result.found"}
      - {id: paid, tool: refund, args: {order_id: "{{order.id}}", cents: *cents}}
      - {id: after, tool: find_refund, args: {order_id: "{{order.id}}"}}
    verify: after.cents == paid.cents
    reply: "Refunded {{paid.amount}} for your {{order.product}} (order {{order.id}})."

  track_item:
    description: Tell where a product is that the customer names without an order number
    steps:
      - *mine
      - {id: order, tool: get_order, args: *meant}
    reply: "Your {{order.product}} (order {{order.id}}, to {{order.address}}) is {{order.status}}."

  replace_order:
    description: Send a replacement for an order that arrived damaged, faulty or wrong
    inputs: {order_id: *order_id}
    steps:
      - &delivered
        id: order
        tool: get_order
        args: {order_id: "{{inputs.order_id}}"}
        expect: result.status == 'delivered' && result.total_cents <= 20000
      - &in_stock {tool: check_stock, args: {sku: "{{order.sku}}"}, expect: result.in_stock >= order.quantity}
      - {id: sent, tool: book_free_shipment, args: {order_id: "{{order.id}}"}}
      - id: fault
        ask:
          question: What is wrong with the goods?
          options:
            damaged:
              - It is damaged or ruined
              - It is broken
              - It is smashed or shattered
              - It is cracked or chipped
              - It is scratched or dented
              - It is crushed or torn
              - It is faulty or defective
              - It does not work
            wrong_item:
              - It is the wrong thing
              - It is not what I ordered
              - It is something different
              - It is the wrong colour or size
              - It is incorrect
      # The shop wants sound goods back, and has no use for broken ones.
      - {tool: send_label, if: fault == 'wrong_item', args: {order_id: "{{order.id}}"}}
    verify: sent.sku == order.sku && sent.total_cents == 0
    reply: "A replacement for order {{order.id}} is booked, free of charge, as order {{sent.id}}."

  reorder:
    description: Buy the same goods again as in an earlier order
    inputs: {order_id: *order_id}
    steps:
      - *delivered
      - *in_stock
      - {id: placed, tool: copy_order, args: {order_id: "{{order.id}}"}}
    verify: placed.sku == order.sku && placed.quantity == order.quantity
    reply: "Order {{placed.id}} is placed: {{placed.quantity}} x {{placed.product}}, {{placed.total}}."

  cancel_open_orders:
    description: Cancel all of the customer's orders that have not shipped
    steps:
      - *mine
      - tool: cancel_order
        for_each: mine.orders.filter(order, order.status == 'processing')
        max_items: 5
        args: {order_id: "{{item.id}}"}
      - {id: after, tool: list_orders, args: {email: "{{context.email}}"}}
    verify: after.orders.all(order, order.status != 'processing')
    reply: "Nothing is left to ship. Your orders: {{after.summary}}."

policy:
  rules:
    # Money goes only to an order that the request, the caller or the shop's own records named.
    - if: tool == 'refund' && origin.order_id in ['untrusted', 'generated']
      then: block
      message: Refund only an order that the customer named, or that is in their list of orders.
    # An address that a model found in a note, or made up, needs a person's eye.
    - if: tool == 'change_address' && origin.address in ['untrusted', 'generated']
      then: escalate_human
      message: The customer's request does not give this address.

budget: {steps: 12, time: 5m}
