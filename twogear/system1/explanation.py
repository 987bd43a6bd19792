"""What a fitted System 1 will do, in a few sentences."""

from twogear.system1.heads.classifier import ToolClassifier
from twogear.system1.heads.threshold import ASSURANCE, Bound
from twogear.system1.heads.training import Heads


def explain(model: ToolClassifier, skills: Heads, max_error: float) -> str:
    if not model.tools:
        return "System 1 has no tools, so it escalates every request."
    limit = f"{max_error * 100:g}%"
    sentences = [sentence_on("System 1", model.bound, limit)]
    if model.bound.certified and (unmeasured := len(model.tools) - len(model.measured)):
        sentences.append(f"Tools without first-step examples ({unmeasured}) start a job only if low-risk.")
    if skills.steps:
        sentences.append(sentence_on("After a result it", skills.steps.bound, limit))
    if skills.spans.chains:
        sentences.append(sentence_on("With arguments learned from `args` it", skills.spans.bound, limit))
    return " ".join(sentences)


def sentence_on(subject: str, bound: Bound, limit: str) -> str:
    if bound.certified:
        return (
            f"{subject} acts from a confidence of {bound.threshold:.2f}, where {bound.wrong} of {bound.routed} "
            f"held-out examples went wrong (an error of at most {limit}, with {ASSURANCE:.0%} confidence)."
        )
    labels = "example is" if bound.labels_needed == 1 else "examples are"
    nulls = f", {bound.none_needed} of them with no tool" if bound.none_needed else ""
    return (
        f"{subject} is uncertified and takes low-risk tools only: at least {bound.labels_needed} more "
        f"labelled {labels} needed to show an error of at most {limit}{nulls}."
    )
