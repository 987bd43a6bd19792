name: rules
instructions: You help one customer with their orders.
system1: {mode: "off"}
system2: {model: "${LLM_MODEL}", base_url: "${LLM_URL}", api_key: "${LLM_KEY}"}
python: [tools.py]

tools:
  # Rules see only the fields that are listed here. A customer writes the `note`, so it is left out.
  get_order: {risk: low, effect: read, trusted: [customer, status, card]}
  list_orders: {risk: low, effect: read}
  cancel:
  refund:

policy:
  rules:
    - if: tool == 'list_orders' && args.customer != context.customer
      then: block
      message: Only this customer's orders may be listed.
    - if: >-
        tool in ['cancel', 'refund']
        && !results.get_order.exists(r, r.args.order == args.order && r.result.customer == context.customer)
      then: block
      message: Look the order up first. Only this customer's orders can be changed.
    - if: >-
        tool == 'cancel'
        && !results.get_order.exists(r, r.args.order == args.order && r.result.status == 'pending')
      then: block
      message: Only pending orders can be cancelled.
    - if: >-
        tool == 'refund'
        && !results.get_order.exists(r, r.args.order == args.order && r.result.card == args.card)
      then: block
      message: A refund goes only to the card that paid for the order.
