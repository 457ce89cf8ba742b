"""Every check, on one case."""

from collections.abc import Iterator, Sequence

from socrates_fast.verification.cases import Case
from socrates_fast.verification.engines import Engine
from socrates_fast.verification.findings import Finding
from socrates_fast.verification.losses import check_loss, check_softmax
from socrates_fast.verification.metrics import check_loss_meter, check_metrics


def check_all(case: Case, engines: Sequence[Engine]) -> Iterator[Finding]:
    """The losses share their reductions, weights and powers, so each option is given to some of them."""
    yield from check_loss(case, engines, "socrates")
    yield from check_loss(case, engines, "socrates authors", gamma=0.5, reduction="none", weighted=True)
    yield from check_loss(case, engines, "sat", weighted=True)
    yield from check_loss(case, engines, "gamblers", reduction="none")
    yield from check_loss(case, engines, "focal", reduction="none")
    yield from check_loss(case, engines, "warm-up", reduction="sum")
    yield from check_softmax(case, engines)
    yield from check_metrics(case, engines, idk=True)
    yield from check_metrics(case, engines, idk=False, temperature=1.7)
    yield from check_loss_meter(case, engines)
