"""Speed and parity of each back end on a device. It needs no service and no network."""

import asyncio
import itertools
import json
import multiprocessing
import statistics
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from threading import Barrier
from typing import Any

import numpy as np

from benchmarks.callers import decide, decisions_a_second, one_at_a_time
from benchmarks.stages import stages_ms
from twogear.engine.errors import TwogearError
from twogear.schemas.system1 import DecisionOutput
from twogear.serving.batcher import Batcher
from twogear.settings import read_settings
from twogear.system1.data.examples import Example, read_examples
from twogear.system1.data.toolsfile import entry_of, read_tools, tools_from
from twogear.system1.encoder import weights
from twogear.system1.encoder.interface import GPU_BATCH, Unusable
from twogear.system1.encoder.model import Encoder, load_encoder
from twogear.system1.encoder.network import Network
from twogear.system1.encoder.placement import backend_for, in_full_precision, place
from twogear.system1.router import Router
from twogear.system1.trained import fit_router

_SHOP = Path(__file__).parents[1] / "examples" / "shop" / "examples.jsonl"
TINY = "--device cpu --backend onnx --seconds 0.01 --rows 16"
_TOKENS = 128
_CALLERS = 4 * GPU_BATCH
_START_SECONDS = 600


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--backend", choices=["onnx", "torch"], nargs="+", default=["onnx", "torch"])
    parser.add_argument("--encoder", help="a folder with MiniLM, if the cache does not hold it")
    parser.add_argument(
        "--set", type=Path, help="a folder of tools.json, train, test and any val.jsonl; else the shop's"
    )
    parser.add_argument("--processes", type=int, default=1, help="decision processes that share the device")
    parser.add_argument("--rows", type=int, default=1000, help="the most rows to take of each file")
    parser.add_argument("--seconds", type=float, default=3, help="the length of each timing")


def measure(arguments: Namespace) -> dict[str, Any]:
    encoder = load_encoder(arguments.encoder, read_settings().cache)
    references = {}
    for reference in (encoder, in_full_precision(encoder)):
        references[f"cpu_{reference.precision}"] = _outputs(*_router(reference, arguments))
    figures: dict[str, Any] = {"device": arguments.device}
    for backend in arguments.backend:
        try:
            figures[backend] = {"minilm": _minilm(encoder, backend, references, arguments)}
            figures[backend]["modernbert_base"] = _modernbert(backend, arguments)
        except (TwogearError, Unusable) as error:
            figures[backend] = figures.get(backend, {}) | {"error": str(error)}
        print(backend, figures[backend], file=sys.stderr)
    return figures | {"passed": not any("error" in figures[backend] for backend in arguments.backend)}


def _minilm(
    plain: Encoder, backend: str, references: dict[str, list[DecisionOutput]], arguments: Namespace
) -> dict[str, Any]:
    encoder = place(plain, arguments.device, backend)[0]
    router, texts = _router(encoder, arguments)
    outputs, batch = _outputs(router, texts), texts[:GPU_BATCH]
    alone = np.concatenate([encoder.layers([text]) for text in batch])
    lone_seconds = asyncio.run(one_at_a_time(Batcher(), router, texts[:200]))
    rate = _rate(router, texts, arguments) if arguments.processes == 1 else _shared_rate(backend, arguments)
    return {
        "precision": encoder.precision,
        "decision_p50_ms": round(1000 * statistics.median(lone_seconds), 2),
        "decisions_a_second": round(rate),
        "stages_ms_a_decision": {
            f"batches_of_{size}": stages_ms(router, texts[: 4 * GPU_BATCH], size, time.perf_counter)
            for size in (1, GPU_BATCH)
        },
        "texts_encoded_a_second": round(len(batch) / _p50(lambda: encoder.layers(batch), arguments.seconds)),
        "largest_change_from_batch_mates": float(np.abs(encoder.layers(batch) - alone).max()),
        "rows": len(texts),
        "taken": round(statistics.mean(output.decision == "route" for output in outputs), 4),
        "same_first_choice": {name: _agreement(outputs, own, _choice) for name, own in references.items()},
        "same_outcome": {name: _agreement(outputs, own, _outcome) for name, own in references.items()},
    }


def _shared_rate(backend: str, arguments: Namespace) -> float:
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    with context.Manager() as manager, ProcessPoolExecutor(arguments.processes, context) as pool:
        together = manager.Barrier(arguments.processes)
        runs = [pool.submit(_own_rate, backend, arguments, together) for _ in range(arguments.processes)]
        return sum(run.result() for run in runs)


def _own_rate(backend: str, arguments: Namespace, together: Barrier) -> float:
    encoder = place(load_encoder(arguments.encoder, read_settings().cache), arguments.device, backend)[0]
    return _rate(*_router(encoder, arguments), arguments, together)


def _rate(router: Router, texts: list[str], arguments: Namespace, together: Barrier | None = None) -> float:
    batcher, least = Batcher(), min(_CALLERS, len(texts))

    def rate_over(count: int) -> float:
        requests = list(itertools.islice(itertools.cycle(texts), count))
        return asyncio.run(decisions_a_second(batcher, router, requests, _CALLERS))

    count = max(least, round(arguments.seconds * rate_over(least)))
    if together:
        together.wait(_START_SECONDS)
    return rate_over(count)


def _router(encoder: Encoder, arguments: Namespace) -> tuple[Router, list[str]]:
    """Fitted on this encoder as a worker would fit it, and the requests that it has not seen.

    Every tool is a read, so that a decision goes through every stage.
    """
    if folder := arguments.set:
        entries = [entry_of(tool) for tool in read_tools(folder / "tools.json")]
        names = {entry["name"] for entry in entries}
        train, test = (read_examples(folder / f"{split}.jsonl", names) for split in ("train", "test"))
        calibration = folder / "val.jsonl"
        splits = [train, read_examples(calibration, names) if calibration.exists() else [], test]
    else:
        lines = map(json.loads, _SHOP.read_bytes().splitlines())
        rows = [Example(row["text"], row["tool"]) for row in lines if row.keys() >= {"text", "tool"}]
        entries = [{"name": name} for name in sorted({row.tool for row in rows if row.tool})]
        splits = [rows[::2], [], rows[1::2]]
    tools = tools_from([entry | {"risk": "low", "effect": "read"} for entry in entries], "tools")
    train, val, test = (rows[:: 1 + (len(rows) - 1) // arguments.rows or 1] for rows in splits)
    router = fit_router(encoder, tools, train, calibration=val, cache=read_settings().cache)
    return router, [row.text for row in test]


def _outputs(router: Router, texts: list[str]) -> list[DecisionOutput]:
    async def all_at_once() -> list[DecisionOutput]:
        batcher = Batcher(len(texts))
        return [each.output for each in await asyncio.gather(*(decide(batcher, router, t) for t in texts))]

    return asyncio.run(all_at_once())


def _choice(output: DecisionOutput) -> object:
    return [candidate.tool for candidate in (output.candidates or [])[:1]]


def _outcome(output: DecisionOutput) -> object:
    return output.decision, output.tool


def _agreement(
    ours: list[DecisionOutput], theirs: list[DecisionOutput], part: Callable[[DecisionOutput], object]
) -> float:
    return round(statistics.mean(part(a) == part(b) for a, b in zip(ours, theirs, strict=True)), 4)


def _modernbert(backend: str, arguments: Namespace) -> dict[str, Any] | str:
    """The published shape with random weights, which take as long as trained ones and need no download."""
    if not (find_spec("torch") and find_spec("transformers")):
        return "not measured: this needs the extra `train`"
    import torch
    import transformers

    on_gpu = arguments.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        return "not measured: this build of torch has no CUDA"
    torch.manual_seed(0)
    model = transformers.ModernBertModel(transformers.ModernBertConfig()).eval()
    ours = backend_for(network_of(model), backend, arguments.device, "fp16" if on_gpu else "fp32")
    ids = torch.randint(1000, 30_000, (1, _TOKENS))
    text = ids.tolist()

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def eager() -> Any:
        return model(input_ids=ids).last_hidden_state[0].float().sum(dim=0).cpu().numpy()

    exact, found = eager(), ours.read(text).pooled[0, 0]
    if on_gpu:
        model, ids = model.half().cuda(), ids.cuda()
    seconds = [_p50(call, arguments.seconds) for call in (lambda: ours.read(text), eager)]
    return {
        "precision": ours.precision,
        "p50_ms": round(1000 * seconds[0], 2),
        "eager_torch_p50_ms": round(1000 * seconds[1], 2),
        "ratio": round(seconds[0] / seconds[1], 3),
        "cosine_to_fp32": round(float(exact @ found / np.linalg.norm(exact) / np.linalg.norm(found)), 5),
    }


def network_of(model: Any) -> Network:
    """Of a model from transformers."""
    named = {name: each.detach().numpy().copy() for name, each in model.named_parameters()}
    named = {name: each if "embeddings" in name else each.T for name, each in named.items()}
    return weights.network_of(named, model.config.hidden_size // model.config.num_attention_heads, 2)


def _p50(call: Callable[[], object], seconds: float) -> float:
    """`call` must wait for the device. Its first run is a warm-up."""
    call()
    times: list[float] = []
    while sum(times) < seconds or len(times) < 3:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)
