"""Eager torch and semantic-router on all-MiniLM-L6-v2. Each line of input asks for the times of some texts."""

import asyncio
import json
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import transformers

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL)
    network = transformers.AutoModel.from_pretrained(_MODEL).eval()
    routes = json.loads(sys.stdin.readline())

    def tokenized(texts: list[str]) -> Any:
        return tokenizer(texts, padding=True, return_tensors="pt")

    def vectors(texts: list[str]) -> Any:
        given = tokenized(texts)
        sums = (network(**given).last_hidden_state * given["attention_mask"][..., None]).sum(dim=1)
        return torch.nn.functional.normalize(sums, dim=-1).tolist()

    router = cache(lambda: _semantic_router(routes, vectors))
    for request in map(json.loads, sys.stdin):
        torch.set_num_threads(request["threads"])
        texts, size = request["texts"], request["batch"]
        with torch.inference_mode():
            if request["peer"] == "semantic_router":
                seconds = _times(router(), texts)
            else:
                batches = [tokenized(texts[first : first + size]) for first in range(0, len(texts), size)]
                seconds = _times(lambda batch: network(**batch), batches)
        print(json.dumps(seconds), file=answers, flush=True)


def _times(call: Callable[[Any], Any], inputs: Sequence[Any]) -> list[float]:
    seconds = []
    for given in inputs:
        began = time.perf_counter()
        call(given)
        seconds.append(time.perf_counter() - began)
    return seconds


def _semantic_router(routes: dict[str, list[str]], vectors: Callable[[list[str]], Any]) -> Any:
    from semantic_router import IndexedRouter, Route
    from semantic_router.encoders import DenseEncoder

    class Eager(DenseEncoder):  # type: ignore[misc]
        def __call__(self, docs: list[str]) -> list[Any]:
            return [each for first in range(0, len(docs), 32) for each in vectors(docs[first : first + 32])]

        async def acall(self, docs: list[str]) -> list[Any]:
            return self(docs)

    listed = [Route(name=name, utterances=texts) for name, texts in routes.items()]
    router, loop = (
        IndexedRouter(Eager(name=_MODEL), listed, confidence_threshold=0.0),
        asyncio.new_event_loop(),
    )
    return lambda text: loop.run_until_complete(router.acall(text))


if __name__ == "__main__":
    main()
