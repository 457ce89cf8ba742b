import runpy

import pytest
import torch

pytest.importorskip("timm")


@pytest.fixture(scope="module")
def example(pytestconfig):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the pretrained model cannot be downloaded: {error}")
    return runpy.run_path(pytestconfig.rootpath / "examples" / "with_timm.py")


def test_the_idk_output_keeps_the_predictions_and_fine_tuning_and_views_work(example):
    before, after, labels, vote = map(
        example.get, ("pretrained_logits", "widened_logits", "val_labels", "vote")
    )
    assert after.shape == (len(labels), 1001)
    torch.testing.assert_close(after[:, :-1], before)
    assert torch.equal(after.argmax(1), before.argmax(1))

    assert example["criterion"].targets.mean() < 0.99
    assert (before.argmax(1) == labels).float().mean() < 0.3 < 0.7 < (vote.label == labels).float().mean()

    with torch.no_grad():
        confidence = example["model"](example["val_images"])[:, :-1].softmax(1).amax(1)
    torch.testing.assert_close(example["originals"].confidence, confidence)
    assert vote.min_confidence.mean() < confidence.mean()
