name: payables
system1: {mode: "off"}
python: [tools.py]

schedules:
  nightly: {cron: "${PAYABLES_CRON:-0 2 * * *}", timezone: Europe/Oslo, playbook: pay_all}

tools:
  due_invoices: {risk: low, effect: read, trusted: [invoices]}
  reserve:
    effect: idempotent
    approval: none   # Whatever the amount, since it moves no money.
    undo: {tool: release, args: {invoice: "{{args.invoice}}"}}
  release: {effect: idempotent}
  pay:
    effect: once
    summary: "Pay {{args.cents|money:USD}} for {{args.invoice}}"
    check: {tool: find_payment, args: {invoice: "{{args.invoice}}"}, done_if: result.found}
  find_payment: {risk: low, effect: read}

playbooks:
  pay_invoice:
    description: Pay one invoice once its goods have been delivered
    inputs: {invoice: {type: string}, cents: {type: integer, minimum: 1}}
    on_failure: undo
    steps:
      - {tool: reserve, args: {invoice: "{{inputs.invoice}}", cents: "{{inputs.cents}}"}}
      - id: delivery
        wait: {event: delivery, timeout: 30d}
        expect: result != null && result.complete
      - {id: payment, tool: pay, args: {invoice: "{{inputs.invoice}}", cents: "{{inputs.cents}}"}}
    result: {paid: "{{payment.cents}}"}

  pay_all:
    description: Pay every invoice that is due
    steps:
      - {id: due, tool: due_invoices}
      - id: runs
        playbook: pay_invoice
        for_each: "{{due.invoices}}"
        inputs: {invoice: "{{item.id}}", cents: "{{item.cents}}"}
        parallel: 50
        on_error: continue
    result: {paid: "{{runs.*.result.paid|sum|or:0}}"}
    output: {type: object, properties: {paid: {type: integer}}, required: [paid]}

policy:
  rules:
    - if: tool == 'pay' && args.cents > 1000000
      then: {approval: {role: finance, count: 2}}
      message: A payment above $10,000 needs two people in finance.

# The parent and its children draw on this together.
budget: {steps: 500}
