import pytest
from safetensors.torch import load_file, save_file

from baton import InvalidRequestError
from baton.deploy.staging import Staging


def test_a_weight_that_the_workers_dtype_cannot_hold_is_refused(tiny, tiny_folder, tmp_path):
    tensors = load_file(f"{tiny_folder}/model.safetensors")
    tensors["lm_head.weight"][3, 4] = -1e5
    save_file(tensors, path := tmp_path / "new.safetensors")
    Staging(tmp_path / "wide", tiny.architecture).add_checkpoint(path)
    with pytest.raises(InvalidRequestError, match=r"lm_head\.weight has values past 65504"):
        Staging(tmp_path / "narrow", tiny.architecture, largest=65504).add_checkpoint(path)
