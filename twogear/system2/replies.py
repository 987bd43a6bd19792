"""Reads a provider's reply. Nothing in it is taken on trust, not even its types."""

import re
import uuid
from dataclasses import replace
from typing import Any

from twogear.engine.canonical import dumps, loads
from twogear.engine.job.transcript import ASK_USER, Exchange
from twogear.engine.limits import MAX_ARGUMENT_BYTES, MAX_DEPTH, too_deep
from twogear.system2.answers import answer_in, value_in
from twogear.system2.brief import Reply, Request
from twogear.system2.dialects import CUT_SHORT, CallFields, Dialect, Malformed
from twogear.system2.toolset import CALL_LISTED, Toolset, on_wire

_USABLE_ID = re.compile(r"[!-~]+")
_MOST_CALLS = 500
_MAX_BELIEVABLE_TOKENS = 10**9
# No tokenizer makes one token of two of these, and few of one that is longer.
_AT_LEAST_A_TOKEN = re.compile(r"[^\W\d_]{1,12}|\d{1,3}|[^\w\s]{2,}")
_SMALLEST_CONTEXT = 2048


def read_reply(body: dict[str, Any], request: Request, dialect: Dialect, output_cap: int | None) -> Reply:
    try:
        reply = _read_body(body, request, dialect)
    except Malformed as problem:
        reply = Reply(malformed=str(problem))
    usage = body.get("usage")
    read = _count(usage, "prompt_tokens") or _count(usage, "input_tokens")
    written = _count(usage, "completion_tokens") or _count(usage, "output_tokens")
    cached = (
        _count(usage, "prompt_tokens_details", "cached_tokens")
        or _count(usage, "input_tokens_details", "cached_tokens")
        or _count(usage, "prompt_cache_hit_tokens")
    )
    # Some servers call a reply complete that they stopped at the cap; half an answer must not end a job.
    if not reply.exchanges and written == output_cap:
        reply = Reply(malformed=CUT_SHORT)
    # Gemini counts reasoning only in the total, and bills it as output.
    written = max(written, _count(usage, "total_tokens") - read) if read else written
    return replace(
        reply, input_tokens=read or None, output_tokens=written or None, cached_tokens=min(cached, read)
    )


def _count(value: Any, *keys: str) -> int:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if type(value) is int and 0 <= value <= _MAX_BELIEVABLE_TOKENS else 0


def read_only_part(body: dict[str, Any], request: Request, read: int | None) -> bool:
    """Whether the server counted fewer tokens than the request can have had. Ollama drops the rest unsaid."""
    is_believable = read and (read > _SMALLEST_CONTEXT // 2 or body.get("system_fingerprint") == "fp_ollama")
    if not (read and is_believable) or request.input_tokens < max(read, _SMALLEST_CONTEXT):
        return False
    items = request.body.get("messages") or request.body["input"]
    texts = [item.get("content") or item.get("output") for item in items if item.get("role") != "assistant"]
    texts += [function["description"] for function in request.toolset.functions]
    text = "\n".join(each for each in texts if isinstance(each, str))
    filled_the_window = read in (_SMALLEST_CONTEXT, 2 * _SMALLEST_CONTEXT) and len(text) > 6 * read
    return filled_the_window or len(_AT_LEAST_A_TOKEN.findall(text)) > max(read * 1.1, _SMALLEST_CONTEXT)


def _read_body(body: dict[str, Any], request: Request, dialect: Dialect) -> Reply:
    items, text = dialect.read(body)
    if too_deep(items, 2 * MAX_DEPTH):
        raise Malformed("It was nested too deeply.")
    if len(calls := dialect.calls_in(items)) > _MOST_CALLS:
        raise Malformed(f"It held more than {_MOST_CALLS} calls.")
    exchanges: list[Exchange] = []
    problems: list[str] = []
    used_ids = set(request.used_ids)
    # Each call is repaired in place as it is read, so that `items` can be sent back to a strict provider.
    for call in calls:
        name = call.function.get("name")
        if not isinstance(name, str) or not name.strip():
            raise Malformed("A tool call had no name.")
        call.function["name"] = on_wire(name)
        if not isinstance(call.id, str) or not _USABLE_ID.fullmatch(call.id) or call.id in used_ids:
            call.holder[call.id_key] = uuid.uuid4().hex[:9]  # The one form that Mistral takes.
        used_ids.add(call.id)
        try:
            exchanges.append(_exchange(call, name, request.toolset))
        except Malformed as problem:
            problems.append(f"The arguments of {call.function['name']} {problem}.")
            call.function["arguments"] = "{}"
    if too_deep(items) or not _is_finite(items):
        raise Malformed("It was nested too deeply, or held a number that JSON does not allow.")
    native = {"api": dialect.name, "model": dialect.model, "items": items}
    if problems:
        return Reply(malformed=" ".join(problems), native=native)
    if exchanges:
        return Reply(exchanges=exchanges, native=native)
    try:
        answer = answer_in(text, request.toolset)
        return Reply(answer=answer, value=value_in(answer, request.brief.output), native=native)
    except Malformed as problem:
        return Reply(malformed=str(problem), native=native)


def _exchange(call: CallFields, name: str, toolset: Toolset) -> Exchange:
    args = _arguments(given := call.function.get("arguments"))
    if not isinstance(given, str) or not given.lstrip().startswith("{"):
        call.function["arguments"] = dumps(args, ensure_ascii=False)
    if name == CALL_LISTED and toolset.listed:
        if not isinstance(listed := args.get("tool"), str):
            raise Malformed("had no name in `tool`")
        name, args = listed, _arguments(args.get("arguments"))
    if name == ASK_USER:
        question = args.get("question")
        if not isinstance(question, str) or not question.strip():
            raise Malformed("had no text in `question`")
        args = {"question": question}
    return Exchange(call.id, toolset.real(name), args)


def _arguments(given: Any) -> dict[str, Any]:
    """Servers write them as JSON text, as an object, as text twice over, or as nothing if there are none."""
    nested_too_deeply = Malformed(f"were nested more than {MAX_DEPTH} levels deep")
    if len(given if isinstance(given, str) else dumps(given)) > MAX_ARGUMENT_BYTES:
        raise Malformed(f"were larger than {MAX_ARGUMENT_BYTES // 2**20} MiB")
    args = given
    try:
        for _ in range(2):
            args = loads(args.strip() or "{}") if isinstance(args, str) else args
    except RecursionError:
        raise nested_too_deeply from None
    except ValueError as error:
        raise Malformed(f"were not valid JSON ({error})") from None
    if args is None:
        return {}
    if not isinstance(args, dict):
        raise Malformed("were not a JSON object")
    if too_deep(args):
        raise nested_too_deeply
    if not _is_finite(args):
        raise Malformed("held NaN or an infinite number")
    return args


def _is_finite(value: Any) -> bool:
    try:
        dumps(value, allow_nan=False)
    except ValueError:
        return False
    return True
