"""LoRA adapters, made by peft."""

from dataclasses import replace

import peft
import torch

from baton.deploy.staging import files_in, read_tensors, store_adapter
from baton.models.peft import find_adapter, read_changes
from tests.support.clusters import run
from tests.support.models import load_reference

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def adapted_model(model_folder, seed=0, **settings):
    torch.manual_seed(seed)
    defaults = {"r": 5, "lora_alpha": 9, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(load_reference(model_folder), peft.LoraConfig(**defaults | settings)).eval()


def stored(model, adapter_folder, store):
    """Its digest and files, as a controller gives them to a worker."""
    config, file = find_adapter(str(adapter_folder))
    changes = read_changes(config, read_tensors((file,)), model.architecture, 16, model.weight_files)
    adapter = store_adapter(changes.factors, store)
    return adapter.digest, files_in(store / adapter.key)


def load_in_process(cluster, model, adapter_folder):
    """Load an adapter under its folder's name. A cluster in this process has no controller to do that."""
    digest, files = stored(model, adapter_folder, adapter_folder.parent / "store")
    for backend in cluster.backends:
        backend.set_adapters({digest: files})

    async def announce():
        cluster.router.follow(replace(cluster.router.view, adapters={adapter_folder.name: digest}))

    run(announce())
