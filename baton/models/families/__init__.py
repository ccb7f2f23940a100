"""One module for each family of models. A module here is found by its being here, and has:

- `ARCHITECTURES`: for each `model_type` that it serves, the class that config.json must name;
- `describe(config)`: the `Architecture`, from transformers' config. It refuses whatever it would ignore;
- `describe_mtp(config)`, if its checkpoints have a layer of multi-token prediction: that layer as a drafting head;
- `IMAGE_PROCESSORS`, if it takes images: for each `model_type` that does, the image processor in transformers;
- `with_tower(config, model)`, for those types: the model with its vision tower, from the config of the whole;
- `processor_settings(config)`, for those types too: the settings without which the tiles would not suit the tower;
- `as_quantized(model)`, if its quantized checkpoints depart from their format: the model with the true encodings;
- `MIN_TRANSFORMERS`, if the oldest transformers that Baton allows misreads its configs: a release that reads them well;
- `KNOWN_AS`, if need be: for a `model_type` that transformers lacks, the one whose config reads it;
- `completed(settings)`, if such a config.json leaves out keys for which that config's defaults would be wrong.
"""

import importlib
import pkgutil
from functools import cache
from types import ModuleType


@cache
def by_model_type() -> dict[str, ModuleType]:
    modules = [importlib.import_module(each.name) for each in pkgutil.iter_modules(__path__, f"{__name__}.")]
    return {model_type: module for module in modules for model_type in getattr(module, "ARCHITECTURES", ())}
