"""A light segmentation network, torchvision's LR-ASPP, with an idk output at every pixel.

python examples/segmentation.py
"""

from argparse import ArgumentParser

import torch
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

import socrates_fast as sf

UNLABELLED = 255


def parse(arguments=None):
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=150)
    parser.add_argument("--side", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--epochs", type=int, default=4)
    return parser.parse_args(arguments)


def mosaics(count, options):
    """A stand-in for your data: noisy tiles whose colour is their class, under an unlabelled top row."""
    colours = torch.randn(options.classes, 3, generator=torch.Generator().manual_seed(0))
    tile_of = torch.arange(options.side) * 4 // options.side
    labels = torch.randint(options.classes, (count, 4, 4))[:, tile_of][:, :, tile_of]
    images = colours[labels].movedim(-1, 1).contiguous()
    labels[:, 0] = UNLABELLED
    return TensorDataset(images + 0.3 * torch.randn_like(images), labels)


def build(outputs):
    model = lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=outputs)
    return model, torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)


def coarse_logits(model, images):
    """The model's forward pass without its last step, which enlarges these eightfold."""
    return model.classifier(model.backbone(images))


def main(arguments=None):
    options = parse(arguments)
    torch.manual_seed(0)
    model, optimizer = build(options.classes + 1)
    criterion = sf.SocratesLoss(options.images, ignore_index=UNLABELLED)  # A running target for each image.
    loader = DataLoader(sf.WithIndex(mosaics(options.images, options)), options.batch_size, shuffle=True)
    for epoch in range(options.epochs):
        for images, labels, index in loader:
            loss = criterion.upsampled(coarse_logits(model, images), labels, index)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    torch.optim.swa_utils.update_bn(loader, model)  # BatchNorm's statistics lag behind so short a run.
    model.eval()
    meter = sf.Meter(idk=True, ignore_index=UNLABELLED)
    with torch.no_grad():
        for images, labels in DataLoader(mosaics(16, options), options.batch_size):
            meter.update_upsampled(coarse_logits(model, images), labels)
    report = meter.compute()
    print(report)
    return report


if __name__ == "__main__":
    main()
