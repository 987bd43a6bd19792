"""An agent file's router, with the other models that its `system1` section names."""

from collections.abc import Mapping

from twogear.system1.asking.entailment import EntailmentFiles
from twogear.system1.asking.folder import QuestionFolder
from twogear.system1.remote.tier import RemoteTier
from twogear.system1.router import Router


class EquippedRouter(Router):
    def __init__(
        self,
        router: Router,
        remote: RemoteTier | None,
        questions: Mapping[str, QuestionFolder],
        entailment: EntailmentFiles | None,
    ) -> None:
        vars(self).update(vars(router))
        self.remote, self.questions, self.entailment = remote, questions, entailment
