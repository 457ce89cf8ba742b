"""The paths of Triton's sharded steps that a few narrow shards do not reach."""

import pytest
import torch

from socrates_fast.backends import kernels, oracle_shards
from socrates_kernels.interface import Shard

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def assert_same_scans(found, expected):
    torch.testing.assert_close(found[:-1].cpu(), expected[:-1], rtol=1e-5, atol=1e-6)
    assert torch.equal(found[-1].cpu().view(torch.int32), expected[-1].view(torch.int32))


def test_triton_merges_more_shards_than_a_split_row_has_parts():
    logits = torch.randn(5, 130).round()
    labels = logits[:, :-1].argmax(1)
    shards = [Shard(2 * rank, 2, 130, True) for rank in range(67)]
    parts = [
        oracle_shards.scan_shard(logits[:, each.first : each.first + 2], labels, each, 1.7, True)
        for each in shards
    ]
    whole = oracle_shards.scan_shard(logits, labels, Shard(0, 130, 130, True), 1.7, True)
    assert_same_scans(kernels("triton").merge_scans(torch.stack(parts).to(DEVICE), shards[0], 1.7), whole)


@pytest.mark.parametrize("label", [3, 36_000])
def test_triton_scans_a_shard_so_wide_that_it_is_split(label):
    shard = Shard(20_000, 20_000, 36_400, True)
    logits = torch.randn(1, shard.size).bfloat16()
    logits[0, [9000, 16_000]] = 9
    logits[0, 16_000] += 1
    labels = torch.tensor([label])
    found = kernels("triton").scan_shard(logits.to(DEVICE), labels.to(DEVICE), shard, 1.0, True)
    assert_same_scans(found, oracle_shards.scan_shard(logits, labels, shard, 1.0, True))
