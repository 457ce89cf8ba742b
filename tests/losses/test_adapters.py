import pytest
import torch
from torch import nn
from torch.utils.data import ChainDataset, DataLoader, Subset, TensorDataset

import socrates_fast as sf


def test_the_index_is_the_position_in_the_wrapped_set():
    dataset = sf.WithIndex(Subset(TensorDataset(torch.arange(10), -torch.arange(10)), [7, 3, 5]))
    ((inputs, labels, index),) = DataLoader(dataset, batch_size=3, shuffle=True)
    assert inputs.tolist() == (-labels).tolist() == [[7, 3, 5][position] for position in index]
    assert dataset[-1][-1] == 2
    assert len(list(dataset)) == len(dataset) == 3


def test_a_mapping_gets_a_key_and_a_bare_sample_a_tuple():
    samples = [{"x": 1}, {"x": 2}]
    assert sf.WithIndex(samples)[1] == {"x": 2, "index": 1}
    assert samples[1] == {"x": 2}
    assert sf.WithIndex(["text"])[0] == ("text", 0)
    with pytest.raises(ValueError, match="already have an 'index'"):
        sf.WithIndex([{"index": 9}])[0]


def test_a_stream_has_no_positions():
    with pytest.raises(TypeError, match="fixed positions"):
        sf.WithIndex(ChainDataset([]))


@pytest.mark.parametrize("bias", [True, False])
def test_an_idk_output_keeps_the_classes_and_never_leads(bias):
    linear = nn.Linear(4, 3, bias, dtype=torch.float64)
    inputs = torch.randn(100, 4, dtype=torch.float64)
    wider = sf.add_idk_output(linear)
    torch.testing.assert_close(wider(inputs)[:, :3], linear(inputs))
    assert torch.equal(wider(inputs).argmax(1), linear(inputs).argmax(1))
    assert wider.out_features == 4
    sf.gamblers_loss(wider(inputs), torch.zeros(100, dtype=torch.int64)).backward()
    assert wider.weight.grad[-1].any()
    assert linear.weight.grad is None


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(4, 3, 3, stride=2, padding=1, dilation=2, padding_mode="reflect"),
        nn.ConvTranspose2d(4, 3, 2, stride=2, output_padding=1, bias=False),
    ],
    ids=["convolution", "transposed"],
)
def test_a_convolution_gains_a_plane(layer):
    images = torch.randn(2, 4, 8, 8)
    logits = layer(images)
    expected = torch.cat([logits, logits.mean(1, keepdim=True)], 1)
    torch.testing.assert_close(sf.add_idk_output(layer)(images), expected)


def test_a_grouped_convolution_is_refused():
    with pytest.raises(ValueError, match="2 groups"):
        sf.add_idk_output(nn.Conv2d(4, 4, 1, groups=2))
