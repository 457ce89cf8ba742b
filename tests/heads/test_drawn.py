"""`draws` changes only the gradient: its mean is the exact one, and its error keeps the bound."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import socrates_fast as sf
from socrates_fast.heads import linear
from socrates_fast.heads.drawn import drawn_gradients
from socrates_fast.verification import relative_error
from socrates_kernels.interface import Drawn

COLUMNS = 301
DRAWS = 8
LOSSES = {
    "socrates": lambda **options: sf.SocratesLoss(None, momentum=0.5, **options),
    "authors": lambda **options: sf.SocratesLoss(None, momentum=0.5, variant="authors", **options),
    "sat, smoothed": lambda **options: sf.SATLoss(None, momentum=0.5, label_smoothing=0.1, **options),
    "gamblers": sf.GamblersLoss,
    "warm-up, smoothed": lambda **options: sf.GamblersLoss(warmup_epochs=1, label_smoothing=0.1, **options),
    "focal": sf.FocalLoss,
    "cross-entropy": sf.CrossEntropyLoss,
}


def make(name, **options):
    criterion = LOSSES[name](class_dim=-1, **options)
    criterion.set_epoch(0)
    return criterion


def logit_gradients(criterion, row, label, copies, **options):
    """With the identity as the weight, the hidden gradient is that of the logits. `row` is the bias."""
    hidden = row.new_zeros(copies, len(row)).requires_grad_()
    identity = torch.eye(len(row), device=row.device)
    labels = torch.full((copies,), label, device=row.device)
    loss = criterion.linear(hidden, identity, labels, bias=row, **options)
    return torch.autograd.grad(loss.sum(), hidden)[0].double()


def drawn_and_exact(monkeypatch, criterion, row, copies, uniform=None):
    """Offsets that are evenly spread over [0, 1) make the mean of the draws an integral."""
    evenly = (torch.arange(copies, device=row.device) + 0.5) / copies
    with monkeypatch.context() as patch:
        patch.setattr(torch, "rand", lambda *_, **__: evenly if uniform is None else uniform(evenly))
        drawn = logit_gradients(criterion, row, 5, copies, draws=DRAWS)
    return drawn, logit_gradients(criterion, row, 5, 1)[0]


def check_draws(criterion, row, drawn, exact):
    exact_columns = [5, COLUMNS - 1] if criterion.idk else [5]
    exact_columns.append(
        int(row.index_fill(0, torch.tensor(exact_columns, device=row.device), -torch.inf).argmax())
    )
    floor = -criterion.label_smoothing / (COLUMNS - criterion.idk)
    mass = abs(
        exact.index_fill(0, torch.tensor(exact_columns, device=row.device), floor).sub(floor).sum()
    )  # T·M
    error = drawn - exact
    assert error[:, exact_columns].abs().max() < 1e-6
    assert error.sum(1).abs().max() < 1e-5
    assert ((drawn - floor)[:, : COLUMNS - criterion.idk].abs() > 1e-7).sum(
        1
    ).max() <= DRAWS + 3 - criterion.idk
    assert error.square().sum(1).mean() <= mass**2 / DRAWS
    # The count of a column is off by at most one of all the copies.
    assert error.mean(0).abs().max() <= 1.01 * mass / DRAWS / len(drawn), "biased"


@pytest.mark.parametrize("name", LOSSES)
def test_the_mean_is_exact_and_the_error_is_bounded(monkeypatch, backend, device, name):
    if backend == "triton" and device == "cpu" and name not in ("authors", "warm-up, smoothed", "focal"):
        pytest.skip("the interpreter is slow, and the other rules reach the same lines")
    row = 2 * torch.randn(COLUMNS, device=device)
    criterion = make(name, backend=backend, reduction="sum")
    copies = 24 if backend == "triton" and device == "cpu" else 1000
    check_draws(criterion, row, *drawn_and_exact(monkeypatch, criterion, row, copies))


def test_a_biased_draw_fails_that_check(monkeypatch):
    row = 2 * torch.randn(COLUMNS)
    criterion = make("socrates", reduction="sum")
    with pytest.raises(AssertionError, match="biased"):
        check_draws(criterion, row, *drawn_and_exact(monkeypatch, criterion, row, 1000, lambda v: 0.98 * v))


@pytest.mark.parametrize("offset", [0, 1 - 2**-24])
def test_a_masked_column_is_never_drawn(monkeypatch, backend, device, offset):
    row = torch.full((COLUMNS,), -torch.inf, device=device)
    row[[5, 70, 71, 135, 200]] = torch.randn(5, device=device)
    criterion = make("focal", backend=backend)
    drawn, exact = drawn_and_exact(monkeypatch, criterion, row, 1, lambda v: torch.full_like(v, offset))
    assert not drawn[:, row == -torch.inf].any()
    assert_close(drawn.sum(), exact.sum(), atol=1e-6, rtol=0)


@pytest.fixture
def head(monkeypatch):
    """Chunks of five rows. Two rows are ignored, and one of those holds NaN."""
    monkeypatch.setattr(linear, "CHUNK_BYTES", 5 * COLUMNS * 4)
    hidden = torch.randn(3, 4, 4)
    labels = torch.randint(COLUMNS - 1, (3, 4))
    labels[1, 1:3] = -100
    hidden[1, 1] = torch.nan
    return *(x.requires_grad_() for x in (hidden, torch.randn(COLUMNS, 4), torch.randn(COLUMNS))), labels


@pytest.mark.parametrize(
    ("options", "head_options", "dtype"),
    [
        ({"weight": torch.linspace(1, 2, COLUMNS - 1)}, {"scale": 0.5, "softcap": 3.0}, None),
        ({"reduction": "none", "label_smoothing": 0.2}, {"scale": 2.0}, None),
        ({"reduction": "sum"}, {}, torch.float16),
    ],
    ids=["weighted and capped", "smoothed, by row", "autocast"],
)
def test_all_but_the_gradients_stay_exact_and_their_mean_does(
    monkeypatch, results, head, options, head_options, dtype
):
    hidden, weight, bias, labels = head

    def run(draws):
        def compute(criterion, meter):
            index = torch.tensor([4, 0, 2])
            return criterion.linear(
                hidden, weight, labels, index, bias=bias, meter=meter, draws=draws, **head_options
            )

        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            return results(sf.SocratesLoss(5, **options), compute, head[:3], scale=64.0)

    exact = run(None)
    runs = []
    for offset in (torch.arange(64) + 0.5) / 64:
        monkeypatch.setattr(torch, "rand", lambda rows, offset=offset, **_: offset.repeat(rows))
        runs.append(run(16))
    for place, right in enumerate(exact):
        if place in (1, 2, 3):
            assert relative_error(runs[0][place], right) > 2e-2
            assert relative_error(torch.stack([each[place] for each in runs]).mean(0), right) < 1e-2
        else:
            assert torch.equal(runs[0][place], right)


def test_a_seed_repeats_it_and_rows_draw_independently():
    def draw(seed):
        torch.manual_seed(seed)
        return logit_gradients(make("focal"), torch.zeros(COLUMNS), 5, 50, draws=DRAWS)

    assert torch.equal(draw(1), draw(1))
    assert not torch.equal(draw(1), draw(2))
    assert len(draw(1).unique(dim=0)) > 20


@pytest.mark.parametrize(("reduction", "dtype"), [("none", torch.float32), ("mean", torch.float16)], ids=str)
def test_the_logits_are_computed_once_and_two_backwards_agree(reduction, dtype):
    weight = torch.randn(COLUMNS, 4, dtype=dtype, requires_grad=True)
    tokens = torch.arange(10)
    with FlopCounterMode(display=False) as counter:
        loss = (
            make("focal", reduction=reduction).linear(weight[tokens], weight, tokens + 1, draws=DRAWS).sum()
        )
        (once,) = torch.autograd.grad(loss, weight, retain_graph=True)
    assert counter.get_total_flops() == 2 * 10 * 4 * COLUMNS
    assert torch.equal(once, torch.autograd.grad(loss, weight)[0])


def test_float16_entries_survive_until_the_loss_scale_lifts_them():
    """The label has all but 3e-7 of the mass, so every entry is below what float16 holds."""
    hidden = torch.zeros(1, 4, dtype=torch.float16, requires_grad=True)
    weight = torch.ones(COLUMNS, 4, dtype=torch.float16).index_fill(0, torch.tensor(0), 0)
    bias = 21 * F.one_hot(torch.tensor(0), COLUMNS).half()
    losses = [
        make("cross-entropy").linear(hidden, weight, torch.tensor([0]), bias=bias, draws=d)
        for d in (16, None)
    ]
    assert_close(*(torch.autograd.grad(2**24 * loss, hidden)[0] for loss in losses), rtol=2e-3, atol=0)


def test_a_loss_that_is_not_finite_has_such_gradients(backend, device):
    hidden = torch.randn(2, 4, device=device, requires_grad=True)
    weight = torch.randn(COLUMNS, 4, device=device, requires_grad=True)
    bias = torch.zeros(COLUMNS, device=device).index_fill(0, torch.tensor(7, device=device), torch.inf)
    loss = make("focal", backend=backend).linear(
        hidden, weight, torch.arange(2, device=device), bias=bias, draws=DRAWS
    )
    assert not any(each.isfinite().all() for each in (loss, *torch.autograd.grad(loss, (hidden, weight))))


@pytest.mark.parametrize("rows", [3, 0])
def test_every_label_ignored(head, rows):
    hidden, weight, bias, labels = head
    ignored = torch.full_like(labels[:rows], -100)
    loss = make("sat, smoothed").linear(hidden[:rows], weight, ignored, bias=bias, draws=DRAWS)
    assert not any(each.any() for each in (loss, *torch.autograd.grad(loss, head[:3])))


def test_the_products_read_no_value_off_a_cpu():
    """The meta device has no values, so a host sync would be an error."""
    hidden, weight, bias = (torch.empty(shape, device="meta") for shape in ((6, 4), (COLUMNS, 4), (COLUMNS,)))
    values = hidden.new_empty(6, DRAWS + 3)
    head = linear.Linear(hidden, weight, bias, torch.float32, 1.0, 0.0, DRAWS)
    gradients = drawn_gradients(
        head, Drawn(values.int(), values, values[:, 0]), values[:, 0], 300, [True] * 3
    )
    assert [each.shape for each in gradients] == [each.shape for each in head.sources]


def test_a_narrow_head_is_exact():
    row = torch.randn(COLUMNS)
    assert torch.equal(*(logit_gradients(make("focal"), row, 5, 2, draws=draws) for draws in (256, None)))


def test_compiled(head):
    hidden, weight, bias, labels = head

    def run(wrap):
        linear = wrap(make("socrates").linear)
        torch.manual_seed(0)
        loss = linear(hidden, weight, labels, bias=bias, scale=0.5, softcap=3.0, draws=DRAWS)
        return loss, *torch.autograd.grad(loss, head[:3])

    torch.compiler.reset()
    assert_close(
        run(lambda step: torch.compile(step, fullgraph=True, backend="aot_eager")), run(lambda step: step)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"draws": bad}, f"draws is {bad!r}; it must be a positive integer")
            for bad in (0, 2.5, True, "8")
        ),
        ({"scale": -1.0}, "scale is -1.0"),
        ({"scale": torch.nan}, "scale is nan"),
        ({"softcap": 0}, "softcap is 0"),
        ({"softcap": torch.inf}, "softcap is inf"),
        ({"draws": 8, "softcap": 30.0}, "draws=8, softcap=30.0 and label_smoothing=0.1 do not go together"),
    ],
)
def test_the_value_is_named(head, options, message):
    with pytest.raises(ValueError, match=message):
        make("sat, smoothed").linear(head[0], head[1], head[3], **options)


def test_more_entries_than_int32_counts_are_refused():
    hidden = torch.ones(1, 1, requires_grad=True).expand(2**19, 1)
    with pytest.raises(ValueError, match="draws=4096 for 524288 rows is more than the 2147483647 entries"):
        make("focal").linear(hidden, torch.ones(2**16, 1), torch.zeros(2**19, dtype=torch.int64), draws=4096)


def test_mixed_labels_are_refused(head):
    mixed = F.one_hot(head[3].clamp(min=0), COLUMNS).float()
    with pytest.raises(ValueError, match="draws=8 does not go with mixed labels"):
        make("focal").linear(head[0], head[1], mixed, draws=8)
