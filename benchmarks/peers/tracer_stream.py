"""TRACER on a stream of requests. It runs in its own environment: python tracer_stream.py FOLDER

The folder holds stream.json and vectors.npy. It prints the label that TRACER gave each request, or null.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import tracer  # type: ignore[import-not-found]
from tracer.config import FitConfig  # type: ignore[import-not-found]


def main(folder: Path) -> list[str | None]:
    stream = json.loads((folder / "stream.json").read_text(encoding="utf-8"))
    vectors, teacher = np.load(folder / "vectors.npy"), stream["teacher"]
    config = FitConfig(
        target_teacher_agreement=stream["target"],
        frontier_targets=(stream["target"],),
        skip_candidates=tuple(stream["skip"]),
        verbose=False,
    )
    answers: list[str | None] = []
    router: Any = None
    for end in stream["refits"]:
        block = vectors[len(answers) : end]
        answers += router.predict_batch(block)["labels"] if router else [None] * len(block)
        if end == len(teacher):
            break
        # This is what `tracer.update` does: a new fit on all the teacher's traces so far.
        deferred = [index for index, answer in enumerate(answers) if answer is None]
        traces = (
            json.dumps({"input": stream["texts"][index], "teacher": teacher[index]}) for index in deferred
        )
        (folder / "traces.jsonl").write_text("\n".join(traces), encoding="utf-8")
        fitted = tracer.fit(folder / "traces.jsonl", folder / str(end), vectors[deferred], config)
        if fitted.manifest.selected_method:  # Otherwise the router in use stays, which is kinder to it.
            router = tracer.load_router(folder / str(end))
    return answers


if __name__ == "__main__":
    print(json.dumps(main(Path(sys.argv[1]))))
