"""Runs in semantic-router's own environment, on the vectors that Twogear's encoder gave."""

import asyncio
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from semantic_router import IndexedRouter, Route
from semantic_router.encoders import DenseEncoder
from semantic_router.index.local import LocalIndex


async def answer(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text(encoding="utf-8"))
    vectors = dict(zip(job["texts"], np.load(folder / "vectors.npy"), strict=True))

    class Given(DenseEncoder):  # type: ignore[misc]
        def __call__(self, docs: list[str]) -> list[Any]:
            return [vectors[doc].tolist() for doc in docs]

        async def acall(self, docs: list[str]) -> list[Any]:
            return self(docs)

    found: dict[bytes, Any] = {}

    class Remembering(LocalIndex):  # type: ignore[misc]
        """The search is the slow part, and is the same for every aggregation."""

        def query(self, vector: Any, *args: Any, **options: Any) -> Any:
            if (key := np.asarray(vector).tobytes()) not in found:
                found[key] = super().query(vector, *args, **options)
            return found[key]

    routes = [Route(name=name, utterances=texts) for name, texts in job["routes"].items()]
    answers = {}
    for aggregation in job["aggregations"]:
        router = IndexedRouter(
            Given(name="given"), routes, Remembering(), aggregation=aggregation, confidence_threshold=0.0
        )
        await router.afit(job["val"], job["val_labels"])
        choices = {text: await router.acall(text) for text in dict.fromkeys(job["val"] + job["measured"])}
        answers[aggregation] = {
            text: (choice.name, choice.confidence or 0.0) for text, choice in choices.items()
        }
    (folder / "answers.json").write_text(json.dumps(answers), encoding="utf-8")


if __name__ == "__main__":
    asyncio.run(answer(Path(sys.argv[1])))
