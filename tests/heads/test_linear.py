"""`criterion.linear` gives what the loss gives on the whole logits, in chunks of five rows here."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import socrates_fast as sf
from socrates_fast.heads import linear
from socrates_fast.verification import relative_error

WIDTH = 4
OUTPUTS = 7
each_backend = pytest.mark.parametrize("backend", ["reference", "cpu", "triton"], indirect=True)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(linear, "CHUNK_BYTES", 5 * OUTPUTS * 4)


@pytest.fixture
def head(device):
    """Hidden states of 3 × 4 positions, a weight, a bias, and labels of which two are ignored."""
    shapes = (3, 4, WIDTH), (OUTPUTS, WIDTH), (OUTPUTS,)
    labels = torch.randint(OUTPUTS - 1, (3, 4), device=device)
    labels[1, 1:3] = -100
    return *(torch.randn(shape, device=device, requires_grad=True) for shape in shapes), labels


def whole_logits(hidden, weight, bias, scale=1.0, softcap=None):
    logits = scale * F.linear(hidden, weight, bias)
    return logits if softcap is None else softcap * (logits / softcap).tanh()


@pytest.fixture
def both_ways(results):
    """The `results` fused, and then on the whole logits."""

    def run(make, hidden, weight, bias, labels, index=None, loss_scale=1.0, **options):
        ways = (
            lambda loss, meter: loss.linear(hidden, weight, labels, index, bias=bias, meter=meter, **options),
            lambda loss, meter: loss(
                whole_logits(hidden, weight, bias, **options), labels, index, meter=meter
            ),
        )
        return [results(make(), way, (hidden, weight, bias), loss_scale) for way in ways]

    return run


@each_backend
@pytest.mark.parametrize(
    ("make", "index"),
    [
        (lambda **options: sf.SocratesLoss(5, variant="authors", **options), "same in two chunks"),
        (lambda **options: sf.SATLoss(5, reduction="none", label_smoothing=0.1, **options), "samples"),
        (lambda **options: sf.SocratesLoss(None, reduction="sum", **options), None),
        (lambda **options: sf.FocalLoss(weight=torch.linspace(1, 2, OUTPUTS), **options), None),
    ],
    ids=["positions", "samples", "no targets", "weighted"],
)
def test_it_equals_the_unchunked_loss(both_ways, backend, device, head, make, index):
    if index == "same in two chunks" and device != "cpu":
        index = "samples"  # Of equal indices a GPU keeps any one.
    index = {"same in two chunks": torch.arange(12).view(3, 4) % 5, "samples": torch.tensor([4, 0, 2])}.get(
        index
    )
    index = None if index is None else index.to(device)
    assert_close(*both_ways(lambda: make(class_dim=-1, backend=backend).to(device), *head, index))


@pytest.mark.parametrize("backend", ["cpu"])
def test_mixed_labels_and_a_tied_weight(backend, head):
    _, weight, _, labels = head
    labels = labels.clamp(min=0)
    mixed = 0.7 * F.one_hot(labels, OUTPUTS - 1) + 0.3 * F.one_hot(labels.flip(0), OUTPUTS - 1)
    criterion = sf.SocratesLoss(None, class_dim=-1)
    losses = (
        criterion.linear(weight[labels], weight, mixed),
        criterion(F.linear(weight[labels], weight), mixed),
    )
    assert_close(*((loss, *torch.autograd.grad(loss, weight)) for loss in losses))


@each_backend
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.bfloat16, 1.6e-2)], ids=str)
def test_under_autocast_and_a_loss_scale(both_ways, backend, device, head, dtype, tolerance):
    """Each side rounds its products in its own order, so they may differ by twice the tolerance."""
    with torch.autocast(device, dtype):
        fused, whole = both_ways(
            lambda: sf.GamblersLoss(class_dim=-1, backend=backend), *head, loss_scale=1024.0
        )
    assert [each.dtype for each in fused] == [each.dtype for each in whole]
    assert max(map(relative_error, fused, whole)) < tolerance


@pytest.mark.parametrize("outputs", [7, 203])
@pytest.mark.parametrize("options", [{"variant": "authors"}, {"reduction": "none", "label_smoothing": 0.1}])
def test_a_scale_and_a_cap(both_ways, backend, device, head, outputs, options):
    hidden, _, _, labels = head
    weight = torch.randn(outputs, WIDTH, device=device, requires_grad=True)
    bias = torch.randn(outputs, device=device).index_fill(0, torch.tensor(6, device=device), -torch.inf)

    def make():
        return sf.SocratesLoss(None, class_dim=-1, backend=backend, **options)

    assert_close(*both_ways(make, hidden[:2], weight, bias, labels[:2], scale=1.5, softcap=2.0))


def test_a_cap_far_above_the_logits_changes_nothing(backend, device, head):
    criterion = sf.FocalLoss(backend=backend)
    assert_close(*(criterion.linear(head[0], head[1], head[3], softcap=cap) for cap in (1e5, None)))


@pytest.mark.parametrize("options", [{}, {"scale": 0.5, "softcap": 4.0}])
def test_half_precision_in_aligned_blocks(monkeypatch, both_ways, options):
    """Three aligned blocks and the rest, of which none is as large as the weight."""
    monkeypatch.setattr(linear, "CHUNK_BYTES", 5 * 203 * 2)
    monkeypatch.setattr(linear, "BLOCK_BYTES", 64 * WIDTH * 4)
    head = [torch.randn(shape).bfloat16().requires_grad_() for shape in ((12, WIDTH), (203, WIDTH), (203,))]
    products = []
    counted = {torch.ops.aten.mm: lambda a, b, **_: products.append((a[0], b[1])) or 0}
    with FlopCounterMode(display=False, custom_mapping=counted):
        fused, whole = both_ways(sf.GamblersLoss, *head, torch.arange(190, 202), **options)
    assert max(map(relative_error, fused, whole)) < 1.6e-2
    assert products.count((64, WIDTH)) == 9
    assert products.count((203, WIDTH)) == 1  # That of the unfused head.


def test_a_loss_for_each_row_of_a_frozen_head_takes_two_products(both_ways, head):
    hidden, weight, bias, labels = head
    frozen = hidden, weight.detach(), bias.detach(), labels
    assert_close(*both_ways(lambda: sf.GamblersLoss(class_dim=-1, reduction="none"), *frozen, scale=2.0))
    with FlopCounterMode(display=False) as counter:
        sf.GamblersLoss(reduction="none").linear(hidden, weight.detach(), labels).sum().backward()
    assert counter.get_total_flops() == 2 * 2 * 10 * WIDTH * OUTPUTS


def test_a_float16_gradient_is_rounded_after_the_loss_scale():
    hidden = torch.randn(4, 8, dtype=torch.float16, requires_grad=True)
    weight = 1e-8 * torch.randn(5, 8)
    labels = torch.arange(4)
    criterion = sf.FocalLoss()
    with torch.autocast("cpu", torch.bfloat16):
        losses = criterion.linear(hidden, weight, labels), criterion(F.linear(hidden, weight), labels)
    fused, plain = (torch.autograd.grad(2**16 * loss, hidden)[0] for loss in losses)
    assert relative_error(fused, plain.double()) < 8e-3


def test_the_weights_gradient_is_summed_in_float32():
    hidden = torch.ones(4000, WIDTH, dtype=torch.bfloat16)
    weight = torch.zeros(OUTPUTS, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    sf.FocalLoss(gamma=0).linear(hidden, weight, torch.zeros(4000, dtype=torch.int64)).backward()
    assert weight.grad[:, 0].tolist() == pytest.approx([-6 / 7] + [1 / 7] * 6, rel=8e-3)


@pytest.mark.parametrize("backend", ["cpu"])
@pytest.mark.parametrize(("frozen", "products"), [((), 3), ((1, 2), 2), ((0,), 2), ((0, 1), 1)])
def test_no_product_for_an_ignored_row_or_a_frozen_tensor(backend, head, frozen, products):
    for place in frozen:
        head[place].requires_grad_(False)
    hidden, weight, bias, labels = head
    in_place = {torch.ops.aten.addmm_: lambda total, a, b, **_: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        sf.GamblersLoss().linear(hidden, weight, labels, bias=bias).backward()
    assert counter.get_total_flops() == products * 2 * 10 * WIDTH * OUTPUTS
    assert [each.grad is None for each in head[:3]] == [place in frozen for place in range(3)]


@each_backend
@pytest.mark.parametrize("rows", [3, 0])
def test_every_label_ignored(backend, head, rows):
    hidden, weight, bias, labels = head
    criterion = sf.SocratesLoss(3, backend=backend)
    ignored = torch.full_like(labels[:rows], -100)
    loss = criterion.linear(hidden[:rows], weight, ignored, ignored[:, 0], bias=bias)
    assert loss.item() == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, head[:3]))


@each_backend
@pytest.mark.parametrize("fault", ["label 6", "index 12"])
def test_a_fault_in_the_last_chunk_changes_nothing(backend, device, head, fault):
    hidden, weight, _, labels = head
    index = torch.arange(12, device=device).view(3, 4)
    (labels if fault == "label 6" else index)[-1, -1] = int(fault.split()[1])
    criterion = sf.SocratesLoss(12, backend=backend)
    meter = sf.Meter(idk=True)
    if device == "cpu":
        with pytest.raises(ValueError, match=rf"{fault} in position \(2, 3\)"):
            criterion.linear(hidden, weight, labels, index, meter=meter)
    else:
        assert criterion.linear(hidden, weight, labels, index, meter=meter).isnan()
    assert (criterion.targets == 1).all()
    with pytest.raises(ValueError, match="no rows"):
        meter.compute()


@pytest.mark.parametrize("backend", ["cpu"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_accumulation_two_backwards_and_no_second_derivative(backend, head, reduction):
    hidden, weight, _, labels = head
    loss = sf.SocratesLoss(None, reduction=reduction).linear(hidden, weight, labels).sum() / 4
    (once,) = torch.autograd.grad(loss, weight, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        once.sum().backward()
    loss.backward(retain_graph=True)
    loss.backward()
    assert_close(weight.grad, 2 * once)


@each_backend
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiled(backend, device, head, reduction):
    hidden, weight, bias, labels = head

    def run(wrap):
        criterion = sf.SATLoss(3, reduction=reduction, backend=backend).to(device)
        meter = sf.Meter(idk=True, device=device)
        index = torch.arange(3, device=device)
        loss = wrap(lambda: criterion.linear(2 * hidden, weight, labels, index, bias=bias, meter=meter))()
        return loss, *torch.autograd.grad(loss.sum(), head[:3]), criterion.targets, meter.compute().nll

    torch.compiler.reset()
    assert_close(
        run(lambda step: torch.compile(step, fullgraph=True, backend="aot_eager")), run(lambda step: step)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.zeros(4, 7)}, r"\(3, 4\) and weight \(4, 7\)"),
        ({"bias": torch.zeros(6)}, r"bias has shape \(6,\)"),
        ({"weight": torch.zeros(7, 4).bfloat16()}, "weight is torch.bfloat16.*autocast"),
        ({"weight": torch.nn.Linear(4, 7)}, "weight must be a floating-point tensor, not Linear"),
        ({"labels": torch.zeros(2).long()}, r"labels must have shape \(3,\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_is_named(change, message):
    sound = {"hidden": torch.zeros(3, 4), "weight": torch.zeros(7, 4), "labels": torch.zeros(3).long()}
    with pytest.raises((ValueError, TypeError), match=message):
        sf.GamblersLoss().linear(**sound | change)


@each_backend
def test_a_meter_takes_a_head_too(backend, device, head):
    hidden, weight, bias, labels = head
    fused, whole = (sf.Meter(idk=True, class_dim=-1, ignore_index=-100, backend=backend) for _ in range(2))
    fused.update_linear(hidden, weight, labels, bias=bias, scale=2.0, softcap=3.0)
    whole.update(whole_logits(hidden, weight, bias, 2.0, 3.0), labels)
    if device == "cpu":
        labels[-1, -1] = 9
        with pytest.raises(ValueError, match=r"label 9 in position \(2, 3\)"):
            fused.update_linear(hidden, weight, labels)
    assert_close(
        *([each.n, each.ece, each.nll] for each in (fused.compute(), whole.compute())), atol=1e-6, rtol=0
    )
