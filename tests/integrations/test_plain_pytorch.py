import runpy

import socrates_fast as sf


def test_the_example_learns_on_the_fused_kernels(pytestconfig):
    example = runpy.run_path(pytestconfig.rootpath / "examples" / "plain_pytorch.py")
    assert example["report"].accuracy > 0.95
    assert example["criterion"].targets.max() < 1
    assert sf.backend_for(example["val_images"]) == "cpu"
