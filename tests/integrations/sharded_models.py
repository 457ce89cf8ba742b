"""`fuse_head` under DDP, FSDP and tensor parallelism. The two ranks of test_huggingface.py run this."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from socrates_fast.integrations.huggingface import fuse_head
from tests.integrations.tiny_models import TOKENS, tiny


def whole(values):
    return (values.full_tensor() if isinstance(values, DTensor) else values).detach().float()


def ddp(model, mesh):
    return DistributedDataParallel(model, find_unused_parameters=True)


def fsdp(model, mesh, own_unit=False, **options):
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, **options)
    if own_unit:
        tied = model.config.tie_word_embeddings
        fully_shard([model.model.embed_tokens, model.lm_head] if tied else model.lm_head, mesh=mesh)
    return fully_shard(model, mesh=mesh, **options)


def column_parallel(model, mesh, gather=True):
    style = ColwiseParallel(output_layouts=Replicate()) if gather else ColwiseParallel(use_local_output=False)
    return parallelize_module(model, mesh, {"lm_head": style})


def column_parallel_of_transformers(model, mesh):
    from transformers.distributed.tensor_parallel import ColwiseParallel

    style = ColwiseParallel(output_layouts=Replicate())
    for name in ("weight", "bias"):
        style.shard_param(model.lm_head, name, mesh)
    style.install_forward(model.lm_head, mesh)
    return model


BFLOAT16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
UNTIED_CAP = {"family": "gemma2", "final_logit_softcapping": 2.0, "tie_word_embeddings": False}
TIED_CAP = UNTIED_CAP | {"tie_word_embeddings": True}
WITH_BIAS = {"family": "phi"}
CASES = {
    "ddp": (UNTIED_CAP, ddp, {}),
    "fsdp, tied": (TIED_CAP, fsdp, {}),
    "fsdp, untied, resharded": (WITH_BIAS, fsdp, {"reshard_after_forward": True}),
    "fsdp, bfloat16": (TIED_CAP, fsdp, {"mp_policy": BFLOAT16}),
    "fsdp, the head a unit": (WITH_BIAS, fsdp, {"own_unit": True}),
    "fsdp, head and embedding a unit": (TIED_CAP, fsdp, {"own_unit": True}),
    "parallel, capped": (UNTIED_CAP, column_parallel, {}),
    "parallel, not gathered": (WITH_BIAS, column_parallel, {"gather": False}),
    "parallel, by transformers": (WITH_BIAS, column_parallel_of_transformers, {}),
}


def train(name, mesh, fuse):
    """Two steps, the second of which may also use the logits, and then an evaluation that reads them."""
    settings, shard, options = CASES[name]
    model = tiny(**settings)
    handle = fuse_head(model) if fuse else None
    # The model's own cross-entropy needs gathered logits.
    wrapped = shard(model, mesh, **options if fuse or "gather" not in options else {})
    tokens = TOKENS if "parallel" in name else TOKENS[dist.get_rank() :: 2]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    results = []
    for step in range(2):
        optimizer.zero_grad()
        outputs = wrapped(input_ids=tokens, labels=tokens)
        loss = outputs.loss
        if step and "resharded" not in name:
            loss = loss + outputs.logits.square().mean()
        elif step and fuse:
            with pytest.raises(RuntimeError, match="resharded"):
                outputs.logits.sum()
        loss.backward()
        if step == 0:
            reason = handle and handle.reason
        results += [whole(loss), *(whole(each.grad) for each in model.parameters())]
        optimizer.step()
    with torch.no_grad():
        results.append(whole(wrapped(input_ids=tokens, labels=tokens).logits))
    return results, reason


def on_each_rank():
    """For each case: the fused model's losses, gradients and logits, the unfused model's, and the reason."""
    warnings.filterwarnings("ignore", "the head is not fused")
    mesh = init_device_mesh("cpu", (2,))
    results = {}
    for name in CASES:
        fused, reason = train(name, mesh, fuse=True)
        results[name] = (fused, train(name, mesh, fuse=False)[0], reason)
    return {"sharded": results}
