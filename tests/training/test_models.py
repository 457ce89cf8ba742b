import pytest
import torch
import torchvision
from torch import nn

from socrates_fast.training.config import Config
from socrates_fast.training.data.splits import TensorSplit
from socrates_fast.training.models import build_model, with_own_size
from socrates_fast.training.recipes import configure


def test_vgg16_is_the_papers():
    model = build_model(Config(model="vgg16"), (3, 32, 32), 10)
    kinds = [type(layer) for layer in model.body]
    convs = [place for place, kind in enumerate(kinds) if kind is nn.Conv2d]
    assert [model.body[place].out_channels for place in convs] == [64] * 2 + [128] * 2 + [256] * 3 + [512] * 6
    assert all(kinds[place + 1 : place + 3] == [nn.ReLU, nn.BatchNorm2d] for place in convs)
    assert [layer.p for layer in model.body if isinstance(layer, nn.Dropout2d)] == [0.3] + [0.4] * 7
    assert kinds[-5:] == [nn.Dropout, nn.Linear, nn.ReLU, nn.BatchNorm1d, nn.Dropout]
    assert model(torch.rand(2, 3, 32, 32)).shape == (2, 11)


@pytest.mark.parametrize(("side", "kernel"), [(32, 3), (96, 7)])
def test_resnet34_has_a_small_stem_for_small_images(side, kernel):
    with torch.device("meta"):
        body = build_model(Config(model="resnet34"), (3, side, side), 10).body
    assert body.conv1.kernel_size == (kernel, kernel)
    assert isinstance(body.maxpool, nn.Identity) == (side == 32)


@pytest.mark.parametrize("name", ["small-cnn", "EfficientNet-B0", "squeezenet1_1", "googlenet"])
def test_every_weight_trains_on_grey_images(name):
    model = build_model(Config(model=name, loss="ce"), (1, 28, 28), 4)
    logits = model(torch.rand(2, 1, 28, 28))
    logits.sum().backward()
    assert logits.shape == (2, 4)
    assert all(weight.grad is not None for weight in model.parameters())


def test_a_pretrained_head_is_widened_for_idk_or_replaced(monkeypatch):
    source = torchvision.models.shufflenet_v2_x0_5().eval()
    monkeypatch.setattr(
        "torchvision.models._api.load_state_dict_from_url", lambda *_, **__: source.state_dict()
    )
    config = Config(model="shufflenet_v2_x0_5", pretrained=True)
    images = torch.rand(2, 3, 32, 32)
    widened = build_model(config, (3, 32, 32), 1000).eval()(images)
    assert widened.shape == (2, 1001)
    torch.testing.assert_close(widened[:, :-1], source(images))
    replaced = build_model(config, (3, 32, 32), 5)
    assert replaced.head.out_features == 6
    assert torch.equal(replaced.body.conv1[0].weight, source.conv1[0].weight)


def test_a_failed_download_of_weights_is_named(monkeypatch):
    def fail(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", fail)
    config = Config(model="squeezenet1_1", pretrained=True)
    with pytest.raises(OSError, match="weights of squeezenet1_1: no route"):
        build_model(config, (3, 32, 32), 5)
    assert build_model(config, (3, 32, 32), 5, fetch=False).head.out_features == 6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "resnet43"}, "did you mean .*resnet34"),
        ({"model": "vgg16", "pretrained": True}, "torchvision:vgg16"),
        ({"model": "squeezenet1_0"}, "cannot take 8×8 images; try --image-size"),
    ],
)
def test_a_model_that_cannot_be_built_says_why(settings, message):
    with pytest.raises(ValueError, match=message):
        build_model(Config(**settings), (3, 8, 8), 10)


def test_normalisation():
    images = torch.rand(50, 8, 8, 3) * torch.tensor([1.0, 0.5, 0.0])
    split = TensorSplit.of(images.numpy(), [0] * 50, None)
    model = build_model(Config(), (3, 8, 8), 2)
    model.fit_normalization("data", split)
    torch.testing.assert_close(model.mean.flatten(), images.mean((0, 1, 2)))
    torch.testing.assert_close(model.std.flatten()[:2], images.std((0, 1, 2))[:2])
    assert model(images.permute(0, 3, 1, 2)).isfinite().all()
    model.fit_normalization("symmetric", split)
    assert model.mean.flatten().tolist() == model.std.flatten().tolist() == [0.5] * 3


def test_no_download_takes_weights_only_from_the_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda *_, **__: pytest.fail("it downloads"))
    config = Config(model="squeezenet1_1", pretrained=True, download=False)
    with pytest.raises(OSError, match="not on this machine; drop --no-download"):
        build_model(config, (3, 32, 32), 5)
    source = torchvision.models.squeezenet1_1()
    (tmp_path / "checkpoints").mkdir()
    name = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2]
    torch.save(source.state_dict(), tmp_path / "checkpoints" / name)
    assert torch.equal(build_model(config, (3, 32, 32), 5).body.features[0].weight, source.features[0].weight)


def test_size_and_normalisation_are_those_of_the_weights(monkeypatch):
    # Small networks behind the real names and metadata.
    def tiny(name, weights, image_size=224):
        if name == "vit_h_14":
            return torchvision.models.VisionTransformer(image_size, 14, 1, 1, 4, 4)
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1000))

    monkeypatch.setattr(torchvision.models, "get_model", tiny)
    config = with_own_size(configure(model="vit_h_14", pretrained=True))
    assert config.image_size == 518
    assert build_model(config, (3, 518, 518), 5, fetch=False).body.image_size == 518
    for name, mean in (("efficientnet_v2_l", 0.5), ("resnet34", 0.485)):
        config = with_own_size(configure(model=name, pretrained=True))
        model = build_model(config, (3, 8, 8), 5)
        model.fit_normalization(config.normalize, None)
        assert (config.image_size, model.mean[0].item()) == (None, pytest.approx(mean))
