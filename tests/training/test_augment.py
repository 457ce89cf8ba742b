import pytest
import torch
import torch.nn.functional as F

from socrates_fast.training.augment import Augmenter
from socrates_fast.training.config import Config


def augmenter(count, size, **settings):
    augment = Augmenter(Config(**settings), count, size, torch.device("cpu"))
    augment.draw(torch.Generator().manual_seed(0))
    return augment


@pytest.mark.parametrize("size", [(32, 32), (9, 14)])
def test_shift_and_flip_are_exactly_the_crops_of_a_padded_image(size):
    image = torch.rand(3, *size)
    padded = F.pad(image, (4, 4, 4, 4))
    crops = [padded[:, y : y + size[0], x : x + size[1]] for y in range(9) for x in range(9)]
    expected = {view.numpy().tobytes() for crop in crops for view in (crop, crop.flip(-1))}
    augmented = augmenter(2000, size, shift=4, flip=True)(image.expand(2000, -1, -1, -1), torch.arange(2000))
    assert {view.numpy().tobytes() for view in augmented} == expected


@pytest.mark.parametrize(("setting", "spot"), [("rotate", (60, 150)), ("shear", (110, 100))])
def test_angles_fill_their_range_in_degrees(setting, spot):
    images = torch.zeros(200, 1, 121, 201)
    images[..., spot[0] - 1 : spot[0] + 2, spot[1] - 1 : spot[1] + 2] = 1
    moved = augmenter(200, (121, 201), shift=0, **{setting: 15.0})(images, torch.arange(200))[:, 0]
    y, x = torch.stack([image.nonzero().float().mean(0) for image in moved]).T - torch.tensor([[60], [100]])
    angle = (y.atan2(x) if setting == "rotate" else x.atan2(y)).rad2deg()
    assert (angle.min().item(), angle.max().item()) == pytest.approx((-15, 15), abs=1)
    assert ((x.hypot(y) if setting == "rotate" else y) - 50).abs().max() < 1


def test_an_image_gets_the_same_change_in_any_batch():
    augment = augmenter(8, (16, 16), flip=True, rotate=10.0)
    images = torch.rand(8, 3, 16, 16)
    rows = torch.tensor([5, 2])
    assert torch.equal(augment(images, torch.arange(8))[rows], augment(images[rows], rows))


def test_a_shift_larger_than_the_image_is_refused():
    with pytest.raises(ValueError, match="--shift 8"):
        augmenter(1, (8, 8), shift=8)
