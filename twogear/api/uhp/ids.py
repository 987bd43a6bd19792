"""The protocol's ids, and what each stands for. Clients store them, so their forms never change."""

import re
from uuid import UUID

from twogear.engine.canonical import digest


def harness(agent: str) -> str:
    return f"chrn_{agent}"


def session(conversation: str) -> str:
    return f"hsess{UUID(conversation).hex}"


def container(conversation: str) -> str:
    return f"cntr_{UUID(conversation).hex}"


def file(conversation: str, path: str) -> str:
    return f"file_{digest([conversation, path])[:32]}"


def response(job: str, seq: int) -> str:
    return f"resp_{UUID(job).hex}_{seq}"


def input_request(item: str) -> str:
    return f"inreq_{item.removeprefix('item_')}"


def conversation_in(text: str, prefix: str) -> str | None:
    found = re.fullmatch(f"{prefix}([0-9a-f]{{32}})", text)
    return str(UUID(found[1])) if found else None


def stretch_in(text: str) -> tuple[str, int] | None:
    found = re.fullmatch(r"resp_([0-9a-f]{32})_(0|[1-9][0-9]{0,8})", text)
    return (str(UUID(found[1])), int(found[2])) if found else None


def item_in(text: str) -> str | None:
    found = re.fullmatch(r"inreq_([0-9a-f]{16})", text)
    return f"item_{found[1]}" if found else None


def could_be_file(text: str) -> bool:
    return bool(re.fullmatch(r"file_[0-9a-f]{32}", text))
