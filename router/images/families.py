"""What each family's processor writes into a prompt for an image, and which of its settings an operator may change."""

from collections.abc import Callable
from dataclasses import dataclass

from baton.images.messages import Layout


@dataclass(frozen=True, kw_only=True)
class ImageFamily:
    image_token: str  # a prompt has it in each place that a tile's token takes
    placeholder: str  # a chat template writes it for an image, and the processor puts `spell`'s text in its place
    spell: Callable[[Layout], str]  # it writes one `image_token` for each tile
    frame: tuple[str, str] = ("", "")  # what a template writes before and after the placeholder
    markers: tuple[str, ...] = ()  # the other tokens that the tokenizer must have
    size_settings: tuple[str, ...]  # the keys of --mm-processor-kwargs


def _spell_idefics3(layout: Layout) -> str:
    whole = "<fake_token_around_image><global-img><image><fake_token_around_image>"
    num_columns = layout.crops_in_a_row
    if not num_columns:
        return whole
    num_rows = (len(layout.tiles) - 1) // num_columns
    rows = [
        "".join(f"<fake_token_around_image><row_{row}_col_{column}><image>" for column in range(1, num_columns + 1))
        for row in range(1, num_rows + 1)
    ]
    return "\n".join(rows) + "\n\n" + whole


def _spell_gemma3(layout: Layout) -> str:
    tile = "\n\n<start_of_image><image_soft_token><end_of_image>\n\n"
    crops = " ".join([tile] * (len(layout.tiles) - 1))
    if not crops:
        return tile
    return f"Here is the original image {tile} and here are some crops to help you see better {crops}"


_IDEFICS3 = ImageFamily(
    image_token="<image>",
    placeholder="<image>",
    spell=_spell_idefics3,
    markers=("<fake_token_around_image>",),
    size_settings=("size", "max_image_size", "do_resize", "do_image_splitting"),
)

# By the name of the image processor's class.
FAMILIES = {
    "Idefics3ImageProcessorPil": _IDEFICS3,
    "SmolVLMImageProcessorPil": _IDEFICS3,
    "Qwen2VLImageProcessorPil": ImageFamily(
        image_token="<|image_pad|>",
        placeholder="<|image_pad|>",
        spell=lambda _: "<|image_pad|>",
        frame=("<|vision_start|>", "<|vision_end|>"),
        markers=("<|vision_start|>", "<|vision_end|>"),
        size_settings=("size", "min_pixels", "max_pixels"),
    ),
    "Gemma3ImageProcessorPil": ImageFamily(
        image_token="<image_soft_token>",
        placeholder="<start_of_image>",
        spell=_spell_gemma3,
        markers=("<start_of_image>", "<end_of_image>"),
        size_settings=(
            "do_pan_and_scan",
            "pan_and_scan_min_crop_size",
            "pan_and_scan_max_num_crops",
            "pan_and_scan_min_ratio_to_activate",
        ),
    ),
    "Gemma4ImageProcessorPil": ImageFamily(
        image_token="<|image|>",
        placeholder="<|image|>",
        spell=lambda _: "<|image><|image|><image|>",
        markers=("<|image>", "<image|>"),
        size_settings=("max_soft_tokens",),
    ),
}
