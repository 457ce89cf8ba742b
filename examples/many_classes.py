"""100,000 classes on a small encoder. The head and the loss run together, and the logits never exist whole.

python examples/many_classes.py [--draws 256]
"""

from argparse import ArgumentParser

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import socrates_fast as sf

FEATURES = 64
WIDTH = 128


def parse(arguments=None):
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=100_000)
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--samples", type=int, default=100_000)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--draws", type=int, help="sample each row's gradient; by default it is exact")
    return parser.parse_args(arguments)


def points(count, options):
    """A stand-in for your data: noisy copies of one point for each class. A few classes are common."""
    centres = torch.randn(options.classes, FEATURES, generator=torch.Generator().manual_seed(0))
    labels = torch.multinomial(1 / torch.arange(1, options.classes + 1), count, replacement=True)
    return TensorDataset(centres[labels] + 0.5 * torch.randn(count, FEATURES), labels)


def build(outputs):
    encoder = nn.Sequential(nn.Linear(FEATURES, 512), nn.GELU(), nn.Linear(512, WIDTH), nn.LayerNorm(WIDTH))
    model = nn.ModuleDict({"encoder": encoder, "head": nn.Linear(WIDTH, outputs)})
    return model, torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)


def main(arguments=None):
    options = parse(arguments)
    torch.manual_seed(0)
    model, optimizer = build(options.classes + 1)
    head = model.head
    criterion = sf.SocratesLoss(options.samples)
    loader = DataLoader(sf.WithIndex(points(options.samples, options)), options.batch_size, shuffle=True)
    for epoch in range(options.epochs):
        for inputs, labels, index in loader:
            hidden = model.encoder(inputs)
            loss = criterion.linear(hidden, head.weight, labels, index, bias=head.bias, draws=options.draws)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    inputs, labels = points(4096, options)[:]
    meter = sf.Meter(idk=True)
    with torch.no_grad():
        meter.update_linear(model.encoder(inputs), head.weight, labels, bias=head.bias)
    report = meter.compute()
    print(report)
    return report


if __name__ == "__main__":
    main()
