"""Imitations of LLM providers, for `ScriptedLLM`: what each refuses, and how it words replies and errors.

They are written from the sources that each one cites. None has been compared with the hosted service.
"""

import json
import re
import uuid
from itertools import pairwise
from urllib.parse import urlsplit


class Refused(Exception):
    """A status and the provider's message."""


def require(condition, message, status=400):
    if not condition:
        raise Refused(status, message)


def schemas_in(schema):
    yield schema
    items = schema.get("items")
    inner = [*schema.get("properties", {}).values(), *schema.get("anyOf", ())]
    for part in inner + ([items] if isinstance(items, dict) else []):
        yield from schemas_in(part)


def calling_messages(seen):
    return [message for message in seen.items if message.get("tool_calls")]


def require_plain_objects(seen):
    for function in seen.functions:
        schema = function["parameters"]
        require(
            schema.get("type") == "object" and not schema.keys() & {"oneOf", "anyOf", "allOf", "enum", "not"},
            "schema must have type 'object' and not have 'oneOf'/'anyOf'/'allOf'/'enum'/'not' at the top level",
        )


def require_alternating_roles(seen):
    roles = [message["role"] for message in seen.items]
    require("system" not in roles[1:], "System message must be at the beginning")
    for before, after in pairwise(roles):
        require(
            after != "user" or before in ("system", "assistant"),
            f"Unexpected role 'user' after role '{before}'",
        )
    require(roles[-1] in ("user", "tool"), "Expected last role User or Tool")


class Profile:
    """A server that takes any well-formed request."""

    model = "scripted"
    base = "/v1"

    def check(self, seen):
        pass

    def call_id(self):
        return f"call_{uuid.uuid4().hex[:24]}"

    def reword(self, reply):
        """Changes a reply in place."""

    def error(self, status, message):
        """The status and the body that go out."""
        return status, {"error": {"message": message}}


class OpenAI(Profile):
    """A reasoning model on Chat Completions.

    The openai package's `types/chat/completion_create_params.py`, and
    https://github.com/langchain-ai/langchainjs/issues/9804, https://github.com/sigoden/aichat/pull/1049
    """

    model = "gpt-5"

    def check(self, seen):
        require(
            "max_tokens" not in seen.body,
            "Unsupported parameter: 'max_tokens' is not supported with this model. "
            "Use 'max_completion_tokens' instead.",
        )
        require(len(seen.functions) <= 128, "Invalid 'tools': array too long")
        require_plain_objects(seen)
        for function in seen.functions:
            for schema in schemas_in(function["parameters"]):
                has_items = isinstance(schema.get("items"), dict)
                require(schema.get("type") != "array" or has_items, "array schema missing items")


class OpenAIResponses(OpenAI):
    """A model that takes tools only on Responses: https://github.com/itzcrazykns/vane/issues/1173"""

    def check(self, seen):
        require(
            seen.api == "responses",
            "Function tools with reasoning_effort are not supported in /v1/chat/completions. "
            "Please use /v1/responses instead.",
        )
        super().check(seen)
        for before, item in pairwise(seen.items):
            if item.get("type") == "function_call":
                has_reasoning = before.get("type") == "function_call" or before.get("encrypted_content")
                require(has_reasoning, "A 'function_call' was provided without its required 'reasoning' item")

    def reword(self, reply):
        reply["output"].insert(
            0, {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x"}
        )


class Azure(OpenAI):
    """A deployment's URL. https://learn.microsoft.com/en-us/azure/ai-foundry/openai/latest, and the openai
    package's `lib/azure.py`
    """

    base = "/openai/deployments/planner?api-version=2024-10-21"

    def check(self, seen):
        require(urlsplit(seen.path).query == "api-version=2024-10-21", "Resource not found", 404)
        require(seen.headers.get("api-key"), "Access denied due to missing subscription key", 401)
        super().check(seen)


class Anthropic(Profile):
    """https://platform.claude.com/docs/en/api/openai-sdk"""

    model = "claude-sonnet-4-5"

    def check(self, seen):
        require(seen.body.keys() & {"max_tokens", "max_completion_tokens"}, "max_tokens: Field required")
        require(seen.items[1]["role"] == "user", 'first message must use the "user" role')
        require_plain_objects(seen)

    def call_id(self):
        return f"toolu_{uuid.uuid4().hex[:24]}"

    def error(self, status, message):
        return 529 if status == 503 else status, {"error": {"code": "api_error", "message": message}}


class Gemini(Profile):
    """https://discuss.ai.google.dev/t/openai-api-compatibility-broken-due-to-thought-signature-on-gemini-3-pro-preview/109823
    and, for the keywords of a schema, https://github.com/zed-industries/zed/issues/44875
    """

    model = "gemini-3-pro-preview"
    base = "/v1beta/openai/"
    keywords = "type description properties required items anyOf enum minimum maximum title nullable".split()  # noqa: SIM905

    def check(self, seen):
        for message in calling_messages(seen):
            signed = message["tool_calls"][0].get("extra_content") == {"google": {"thought_signature": "sig"}}
            require(signed, "Function call is missing a thought_signature in functionCall parts")
        for function in seen.functions:
            require(re.match("[A-Za-z_]", function["name"]), "Invalid function name")
            for schema in schemas_in(function["parameters"]):
                for key in schema.keys() - self.keywords:
                    raise Refused(400, f'Invalid JSON payload received. Unknown name "{key}"')
                require(all(isinstance(choice, str) for choice in schema.get("enum", ())), "Invalid enum")
                require(isinstance(schema.get("type", ""), str), "Proto field is not repeating")

    def call_id(self):
        return ""

    def reword(self, reply):
        choice, usage = reply["choices"][0], reply["usage"]
        choice["finish_reason"] = "stop"
        for call in (choice["message"]["tool_calls"] or [])[:1]:
            call["extra_content"] = {"google": {"thought_signature": "sig"}}
        # Reasoning shows only in the total.
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
        usage["completion_tokens"] //= 4

    def error(self, status, message):
        return status, [{"error": {"code": status, "message": message, "status": "INVALID_ARGUMENT"}}]


class OpenRouter(Profile):
    """https://openrouter.ai/docs/api/reference/errors-and-debugging"""

    model = "anthropic/claude-sonnet-4.5"
    base = "/api/v1"

    def check(self, seen):
        require_plain_objects(seen)
        for message in calling_messages(seen):
            require(message.get("reasoning_details"), "Reasoning details must be preserved")

    def reword(self, reply):
        reply["choices"][0]["message"]["reasoning_details"] = [{"type": "reasoning.encrypted", "data": "x"}]

    def error(self, status, message):
        error = {"code": status, "message": "Provider returned error", "metadata": {"raw": message}}
        return 200 if status >= 429 else status, {"error": error}


class Mistral(Profile):
    """https://github.com/editor-code-assistant/eca/issues/231, https://github.com/avante-corp/avante.nvim/pull/2951
    and https://github.com/mistralai/mistral-common/issues/169
    """

    model = "mistral-large-latest"

    def check(self, seen):
        for key in seen.body.keys() - {"model", "messages", "tools", "max_tokens", "temperature"}:
            fault = {"type": "extra_forbidden", "loc": ["body", key], "msg": "Extra inputs are not permitted"}
            raise Refused(422, {"detail": [fault]})
        require_alternating_roles(seen)
        for call in (call for message in calling_messages(seen) for call in message["tool_calls"]):
            require(re.fullmatch("[A-Za-z0-9]{9}", call["id"]), "Tool call id must have a length of 9")

    def call_id(self):
        return uuid.uuid4().hex[:9]

    def reword(self, reply):
        message = reply["choices"][0]["message"]
        thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Private."}]}
        message["content"] = message["content"] and [thinking, {"type": "text", "text": message["content"]}]

    def error(self, status, message):
        return status, {"object": "error", "message": message, "type": "invalid_request_error", "code": None}


class DeepSeek(Profile):
    """https://api-docs.deepseek.com/guides/thinking_mode"""

    model = "deepseek-reasoner"
    base = ""

    def check(self, seen):
        for message in calling_messages(seen):
            require("reasoning_content" in message, "The reasoning_content must be passed back to the API")
        require(len(seen.functions) <= 128, "Invalid 'tools': array too long")

    def reword(self, reply):
        reply["choices"][0]["message"]["reasoning_content"] = "Private."


class VLLM(Profile):
    """With no reasoning parser, and a chat template that wants roles in turn.

    https://docs.vllm.ai/en/latest/features/tool_calling/
    """

    model = "Qwen/Qwen3-32B"

    def check(self, seen):
        require_alternating_roles(seen)
        require(seen.body.get("tools") != [], "`tools` must not be an empty array")

    def reword(self, reply):
        message = reply["choices"][0]["message"]
        message["content"] = f"Private.\n</think>\n\n{message['content'] or ''}"
        message["tool_calls"] = message["tool_calls"] or []

    def error(self, status, message):
        return status, {"object": "error", "message": message, "type": "BadRequestError", "code": status}


class Ollama(Profile):
    """`server/prompt.go` in https://github.com/ollama/ollama, which drops old messages that do not fit."""

    model = "qwen3:8b"

    def check(self, seen):
        require("max_tokens" in seen.body, "The real server would ignore a cap under another name")

    def reword(self, reply):
        message = reply["choices"][0]["message"]
        message["content"] = f"<think>\nPrivate.\n</think>\n\n{message['content'] or ''}"
        reply["usage"]["prompt_tokens"] = min(reply["usage"]["prompt_tokens"], 4096)
        reply["system_fingerprint"] = "fp_ollama"


class LlamaCpp(Profile):
    """It turns each schema into a grammar. https://github.com/flagdizero/jenny-android-ai-agent/issues/2 and
    https://github.com/ggml-org/llama.cpp/pull/15780
    """

    model = "local.gguf"

    def check(self, seen):
        require_alternating_roles(seen)
        for schema in (each for function in seen.functions for each in schemas_in(function["parameters"])):
            require(schema.get("maxLength", 0) < 2000, "failed to parse grammar")

    def reword(self, reply):
        for call in reply["choices"][0]["message"]["tool_calls"] or ():
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])

    def error(self, status, message):
        return status, {"error": {"code": status, "message": message, "type": "server_error"}}


PROFILES = [
    kind()
    for kind in (
        OpenAI,
        OpenAIResponses,
        Azure,
        Anthropic,
        Gemini,
        OpenRouter,
        Mistral,
        DeepSeek,
        VLLM,
        Ollama,
        LlamaCpp,
    )
]
