"""A small catalog with examples, all model-labelled, as files for `twogear train`."""

import json

READ = {"risk": "low", "effect": "read"}
TOOLS = [
    {"name": "opening_hours", "description": "When the shop is open."} | READ,
    {"name": "check_stock", "description": "Whether a product is in stock."} | READ,
    {"name": "close_account", "description": "Close the customer's account.", "risk": "medium"},
]
PARKING = {"name": "find_parking", "description": "Where to park a car near the shop."} | READ
_DAYS = ["Monday", "Tuesday", "Friday", "Saturday", "Sunday", "holidays"]
_THINGS = ["mugs", "kettles", "lamps", "chairs", "towels", "rugs"]
_ACCOUNTS = ["account", "profile", "membership", "customer account", "login", "shop account"]
_FORMS = {
    "opening_hours": (
        _DAYS,
        ["Are you open on {}?", "Opening hours on {}", "When do you close on {}?", "Store hours for {}"],
    ),
    "check_stock": (
        _THINGS,
        ["Are {} in stock?", "Do you have any {} left?", "Are the {} sold out?", "Stock of {}"],
    ),
    "close_account": (
        _ACCOUNTS,
        ["Close my {}", "Please delete my {}", "Shut down my {}", "Remove my {} for good"],
    ),
}
ROWS = [
    {"text": form.format(word), "tool": tool}
    for tool, (words, forms) in _FORMS.items()
    for form in forms
    for word in words
]


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def write_desk(folder, tools=TOOLS, rows=ROWS):
    (folder / "tools.json").write_text(json.dumps(tools))
    return folder / "tools.json", write_rows(folder / "examples.jsonl", rows)
