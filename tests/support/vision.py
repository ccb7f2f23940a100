"""Tiny checkpoints with vision towers, pictures to show them, and what transformers makes of both."""

import copy
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageDraw
import torch
import transformers

from baton.models import families
from baton.models.images.processing import read_settings
from tests.support.models import (
    FAMILIES,
    OTHER_END_ID,
    TINY_SETTINGS,
    byte_level_tokenizer,
    skip_with_old_transformers,
)

REAL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

_TEXT = TINY_SETTINGS | {"pad_token_id": 0}
_TOWER = {"hidden_size": 60, "intermediate_size": 86, "patch_size": 4, "initializer_range": 0.15}
_SIGLIP = {**_TOWER, "num_hidden_layers": 2, "num_attention_heads": 3}
_QWEN_TOWER = {**_TOWER, "depth": 3, "num_heads": 3, "out_hidden_size": 72, "num_position_embeddings": 49}
_SCALES = {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28]}
_QWEN_PROCESSOR = {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 256, "longest_edge": 4096}, **_SCALES}
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_QWEN_PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<eot>\n{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


class VisionFamily(NamedTuple):
    model_type: str
    config: dict
    image_processor: dict
    tokens: dict  # its tokenizer's special tokens, by the names that its processor asks for
    placeholder: str  # what its chat template writes for an image


def _text_of(family, **changes):
    return _TEXT | {key: value for key, value in FAMILIES[family].items() if key != "family"} | changes


VISION_FAMILIES = {
    "smolvlm": VisionFamily(
        "idefics3",
        {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _SIGLIP | {"image_size": 32},
            "scale_factor": 2,
        },
        {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}, **_SCALES},
        {
            "image_token": "<image>",
            "fake_image_token": "<fake_token_around_image>",
            "global_image_token": "<global-img>",
            "end_of_utterance_token": "<end_of_utterance>",
            **{f"place_{row}_{column}_token": f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)},
        },
        "<image>",
    ),
    "qwen3-vl": VisionFamily(
        "qwen3_vl",
        {
            "text_config": _TEXT
            | {
                "num_hidden_layers": 3,
                "head_dim": 20,
                "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 3, 3]},
            },
            "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]},
        },
        _QWEN_PROCESSOR,
        _QWEN_TOKENS,
        _QWEN_PLACEHOLDER,
    ),
    "qwen3.5": VisionFamily(
        "qwen3_5",
        {"text_config": _text_of("qwen3.5"), "vision_config": _QWEN_TOWER, "tie_word_embeddings": True},
        _QWEN_PROCESSOR,
        _QWEN_TOKENS,
        _QWEN_PLACEHOLDER,
    ),
    "gemma3": VisionFamily(
        "gemma3",
        {
            "text_config": _text_of("gemma3"),
            "vision_config": _SIGLIP | {"image_size": 48, "vision_use_head": False},
            "mm_tokens_per_image": 36,
            "tie_word_embeddings": False,
        },
        {"size": {"height": 48, "width": 48}, **_SCALES},
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "<start_of_image>",
    ),
    "gemma4": VisionFamily(
        "gemma4",
        {
            "text_config": _text_of("gemma4-moe", use_bidirectional_attention="vision"),
            "vision_config": _SIGLIP
            | {"num_key_value_heads": 3, "head_dim": 24, "position_embedding_size": 256, "standardize": True},
            "tie_word_embeddings": False,
        },
        {"patch_size": 4, "max_soft_tokens": 70},
        {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "audio_token": "<|audio|>"}
        | {"boa_token": "<|audio>", "eoa_token": "<audio|>"},
        "<|image|>",
    ),
}


def save_vision_model(folder, family, seed=0, dtype=torch.bfloat16, **text_overrides):
    """Save one of `VISION_FAMILIES`, with its tokenizer, its chat template and its image processor."""
    chosen = VISION_FAMILIES[family]
    skip_with_old_transformers(chosen.model_type)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_level_tokenizer(),
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        extra_special_tokens=chosen.tokens,
    )
    tokenizer.chat_template = _TEMPLATE.replace("PLACEHOLDER", chosen.placeholder)
    settings = copy.deepcopy(chosen.config)
    settings["text_config"] |= text_overrides
    config = transformers.AutoConfig.for_model(chosen.model_type, **settings)
    for name, token in chosen.tokens.items():
        if hasattr(config, f"{name}_id"):
            setattr(config, f"{name}_id", tokenizer.convert_tokens_to_ids(token))
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, parameter in [*model.named_parameters(), *model.named_buffers()]:
        _vary(name, parameter.data)
    model.generation_config.eos_token_id = [OTHER_END_ID]
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (Path(folder) / "preprocessor_config.json").write_text(json.dumps(chosen.image_processor))
    return str(folder)


def _vary(name, tensor):
    """Transformers starts many tensors as zeros or ones, with which a wrong use of them would not show."""
    if "inv_freq" in name or not tensor.is_floating_point() or name.endswith("embed_scale"):
        return
    if "bias" in name:
        tensor.normal_(std=0.3)
    elif "norm" in name or name.endswith(("layer_scalar", "router.scale", "per_expert_scale", "std_scale")):
        tensor.uniform_(0.7, 1.3)
    elif "A_log" in name:
        tensor.uniform_(-6, -1)
    elif "position_embedding" in name or "pos_embed" in name:
        tensor.normal_(std=0.5)
    else:
        tensor.normal_(std=0.15 if "vis" in name or "connector" in name else 0.25)


def draw_picture(seed, width=96, height=64):
    """Draw shapes of random colours, so that no two parts of the picture are alike."""
    random = np.random.default_rng(seed)
    picture = PIL.Image.fromarray(random.integers(256, size=(3, 3, 3), dtype=np.uint8)).resize((width, height))
    pen = PIL.ImageDraw.Draw(picture)
    for shape in (pen.ellipse, pen.rectangle) * 3:
        left, right = sorted(random.integers(width, size=2).tolist())
        top, bottom = sorted(random.integers(height, size=2).tolist())
        shape((left, top, right, bottom), fill=tuple(random.integers(256, size=3).tolist()))
    return picture


def draw_circle(colour):
    """Draw a picture of which even a small model can say what it shows."""
    picture = PIL.Image.new("RGB", (256, 256), "white")
    PIL.ImageDraw.Draw(picture).ellipse((32, 32, 224, 224), fill=colour)
    return picture


class _NoOtherMedia:
    """Mixed into a processor, this lets it do without its parts for video and audio, which need torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        pass


class VisionReference:
    """Transformers' own processor and model, in float32. The checkpoint must lie in `folder`."""

    def __init__(self, folder):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager"
        ).eval()
        config = self.model.config
        named = families.by_model_type()[config.model_type].IMAGE_PROCESSORS[config.model_type]
        image_processor = getattr(transformers, named.name).from_dict(read_settings(Path(folder)))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        own_file = Path(folder) / "chat_template.json"
        template = tokenizer.chat_template or json.loads(own_file.read_text())["chat_template"]
        name, more = _processor_of(config)
        processor = type(name, (_NoOtherMedia, getattr(transformers, name)), {})
        self.processor = processor(image_processor=image_processor, tokenizer=tokenizer, chat_template=template, **more)

    def inputs(self, messages):
        """Return the model's inputs for a chat, whose images are parts such as {"type": "image", "image": picture}."""
        parts = [part for each in messages if isinstance(each["content"], list) for part in each["content"]]
        pictures = [part["image"] for part in parts if part["type"] == "image"]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return self.processor(text=[text], images=[pictures], return_tensors="pt", add_special_tokens=False)

    @torch.no_grad()
    def logits(self, inputs):
        return self.model(**inputs).logits[0].numpy()

    @torch.no_grad()
    def greedy(self, inputs, num_tokens):
        """Return the next tokens, which end early at an end id."""
        ids = self.model.generate(**inputs, do_sample=False, max_new_tokens=num_tokens)
        return ids[0, inputs["input_ids"].shape[1] :].tolist()


def _processor_of(config):
    """Return the name of a model's processor, and its arguments other than the tokenizer and the image processor."""
    if config.model_type == "idefics3":
        side = config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor
        return "Idefics3Processor", {"image_seq_len": side**2}
    if config.model_type == "gemma3":
        return "Gemma3Processor", {"image_seq_length": config.mm_tokens_per_image}
    if config.model_type == "gemma4":
        return "Gemma4Processor", {"feature_extractor": None, "video_processor": None}
    return "Qwen3VLProcessor", {"video_processor": None}
