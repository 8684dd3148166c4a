"""Tiny vision-language models with their processors, pictures, and transformers' own results for a row."""

import copy
import json
import random
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
import transformers

from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.data import DataConfig
from drivetrain.config.model import ModelConfig
from drivetrain.config.vision import VisionConfig
from drivetrain.data.dataset import RowEncoder
from drivetrain.data.readers.files import FileRow
from tests.support import tiny, zoo

_TURN = "{% for m in messages %}<|im_start|>{{ m.role }}\nCONTENT<|im_end|>{{ '\n' }}{% endfor %}"
_TURN += "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
_PARTS = "{% for p in m.content %}{{ 'TOKEN' if p.type == 'image' else p.text }}{% endfor %}"
_EITHER = "{% if m.content is string %}{{ m.content }}{% else %}" + _PARTS + "{% endif %}"
_IMAGES_FIRST = (  # as LLaVA's, which shows nothing of plain text
    "{% for p in m.content | selectattr('type', 'equalto', 'image') %}TOKEN{{ '\n' }}{% endfor %}"
    "{% for p in m.content | selectattr('type', 'equalto', 'text') %}{{ p.text }}{% endfor %}"
)
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = {
    "vocab_size": tiny.VOCAB, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 4, "head_dim": 16,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024, "bos_token_id": None,
    "eos_token_id": 2, "pad_token_id": 0,
}  # fmt: skip
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>", "video_token": "<|video_pad|>", "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}  # fmt: skip
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 4,
}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 64, "deepstack_visual_indexes": [0, 1]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def _qwen(tower, sections=(2, 3, 3), **text):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)}
    return {
        "tokens": _QWEN_TOKENS,
        "template": _EITHER.replace("TOKEN", "<|vision_start|><|image_pad|><|vision_end|>"),
        "config": {"text_config": _TEXT | {"rope_parameters": rope} | text, "vision_config": tower},
        "images": ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 2048}}),
    }


def _idefics(name):
    tokens = {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
    }
    tiles = {f"tile_{row}_{column}_token": f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)}
    tower = _TOWER | {"image_size": 16, "patch_size": 4}
    return {
        "tokens": tokens | tiles | {"end_of_utterance_token": "<end_of_utterance>"},
        "template": _EITHER.replace("TOKEN", "<image>"),
        "config": {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": tower,
            "scale_factor": 2,
            "pad_token_id": 0,
        },
        "images": (name, {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}),
        "processor": {"image_seq_len": 4},
    }


def _llava(name, images, **config):
    tower = _TOWER | {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 4}
    return {
        "tokens": {"image_token": "<image>"},
        "template": _IMAGES_FIRST.replace("TOKEN", "<image>"),
        "config": {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": tower} | config,
        "images": (name, {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}} | images),
        "processor": {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
    }


_GEMMA_TOKENS = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
_GEMMA_TEXT = _TEXT | {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GRIDS = {"image_grid_pinpoints": [[16, 32], [32, 16]]}
_SQUARE = {"height": 16, "width": 16}
FAMILIES = {
    "qwen2_5_vl": _qwen(_QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": _qwen(_QWEN3_TOWER, (4, 2, 2)),
    "gemma3": {
        "tokens": _GEMMA_TOKENS,
        "template": _EITHER.replace("TOKEN", "<start_of_image>"),
        "config": {
            "text_config": _GEMMA_TEXT,
            "vision_config": _TOWER | {"image_size": 24, "patch_size": 4},
            "mm_tokens_per_image": 9,
        },
        "images": ("Gemma3", {"size": {"height": 24, "width": 24}}),
        "processor": {"image_seq_length": 9},
    },
    "idefics3": _idefics("Idefics3"),
    "llava": _llava("CLIP", {}),
}
"""Those of the five that every change is tested on."""
MORE_FAMILIES = {
    "smolvlm": _idefics("SmolVLM"),
    "qwen2_vl": _qwen({"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 4}),
    "qwen3_vl_moe": _qwen(_QWEN3_TOWER, (4, 2, 2), **_EXPERTS),
    "qwen3_5": _qwen(
        _QWEN_TOWER | {"num_position_embeddings": 64}, (1, 1, 0), linear_key_head_dim=8, linear_value_head_dim=8,
        linear_num_key_heads=2, linear_num_value_heads=4,
    ),
    "qwen3_5_moe": _qwen(
        _QWEN_TOWER | {"num_position_embeddings": 64}, (1, 1, 0), linear_key_head_dim=8, linear_value_head_dim=8,
        linear_num_key_heads=2, linear_num_value_heads=4, shared_expert_intermediate_size=24, **_EXPERTS,
    ),
    "llava_next": _llava("LlavaNext", _GRIDS, **_GRIDS),
    "internvl": {
        "tokens": {
            "start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>",
            "image_token": "<IMG_CONTEXT>", "video_token": "<video>",
        },
        "template": _EITHER.replace("TOKEN", "<IMG_CONTEXT>"),
        "config": {
            "text_config": _TEXT | {"model_type": "qwen3"},
            "vision_config": _TOWER | {"image_size": 16, "patch_size": 4},
            "image_seq_length": 4,
        },
        "images": ("GotOcr2", {"size": _SQUARE, "max_patches": 3}),
        "processor": {"image_seq_length": 4},
    },
    "mistral3": {
        "tokens": {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
        "template": _EITHER.replace("TOKEN", "[IMG]"),
        "config": {
            "text_config": _TEXT | {"model_type": "mistral", "sliding_window": None},
            "vision_config": _TOWER | {"model_type": "pixtral", "image_size": 32, "patch_size": 4},
        },
        "images": ("Pixtral", {"size": {"longest_edge": 32}, "patch_size": 4}),
        "processor": {"patch_size": 4, "spatial_merge_size": 2},
    },
    "gemma4": {
        "tokens": _GEMMA_TOKENS | {f"{name}_token": f"<{name}>" for name in ("audio", "boa", "eoa", "video")},
        "template": _EITHER.replace("TOKEN", "<image_soft_token>"),
        "config": {
            "text_config": _GEMMA_TEXT | {
                "global_head_dim": 32, "vocab_size_per_layer_input": tiny.VOCAB, "hidden_size_per_layer_input": 8,
                "use_bidirectional_attention": "vision",
            },
            "vision_config": _TOWER | {
                "num_key_value_heads": 2, "head_dim": 16, "patch_size": 2, "position_embedding_size": 128,
            },
        },
        "images": ("Gemma4", {"patch_size": 2, "max_soft_tokens": 70}),
    },
}  # fmt: skip
ONE_IMAGE_A_ROW = {
    "llava_onevision": _llava("LlavaOnevision", _GRIDS | {"size": _SQUARE}) | {
        "tokens": {"image_token": "<image>", "video_token": "<video>"},
        "config": _GRIDS | {
            "text_config": _TEXT | {"model_type": "qwen2"},
            "vision_config": _TOWER | {"model_type": "siglip_vision_model", "image_size": 16, "patch_size": 4},
        },
        "processor": {"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
    },
}  # fmt: skip


def make_model(folder, family, seed=0):
    spec, folder = (FAMILIES | MORE_FAMILIES | ONE_IMAGE_A_ROW)[family], Path(folder)
    if family == "mistral3":
        pytest.importorskip("torchvision", reason="Pixtral's processor needs torchvision")
    backend = tiny.make_tokenizer().backend_tokenizer
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=spec["tokens"],
        chat_template=_TURN.replace("CONTENT", spec["template"]),
    )
    known = transformers.CONFIG_MAPPING[family]()
    ids = {f"{key}_id": tokenizer.convert_tokens_to_ids(token) for key, token in spec["tokens"].items()}
    ids = {known.attribute_map.get(key, key): value for key, value in ids.items() if hasattr(known, key)}
    zoo.save_random({"model_type": family, **copy.deepcopy(spec["config"]), **ids}, folder, seed)
    tokenizer.save_pretrained(folder)
    name, settings = spec["images"]
    getattr(transformers, f"{name}ImageProcessorPil")(**settings).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(spec.get("processor", {})))
    return folder


def processor(folder):
    """transformers' own. Where it needs torchvision for video, that part is left out."""
    kind = transformers.PROCESSOR_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]
    if "video_processor" not in kind.get_attributes():
        return kind.from_pretrained(folder, backend="pil")
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    parts = dict.fromkeys(kind.get_attributes()) | json.loads((folder / "processor_config.json").read_text())
    parts["tokenizer"] = tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    parts["image_processor"] = AutoImageProcessor.from_pretrained(folder, backend="pil")
    unchecked = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return unchecked(**parts, chat_template=tokenizer.chat_template)


def picture(seed, size=None):
    rng = np.random.default_rng(seed)
    width, height = size or rng.integers(17, 48, 2)
    return PIL.Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8))


def question(text, images=0):
    """A user's turn in TRL's form."""
    return {"role": "user", "content": [*[{"type": "image"}] * images, {"type": "text", "text": text}]}


def answer(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


def mixed_rows(folder, counts=(1, 0, 2, 1, 0, 1), seed=0):
    """Rows with these numbers of images, which are saved in the folder. Two differ only in their image and reply."""
    rng, rows = random.Random(seed), []
    for index, count in enumerate(counts):
        twin = index in (0, 3)
        names = [f"{seed}-{index}-{number}.png" for number in range(count)]
        for number, name in enumerate(names):
            picture((seed, index, number), (40, 24) if twin else None).save(Path(folder, name))
        asked = "what is the red bird over the hill" if twin else tiny.sentence(rng)
        rows.append({"messages": [question(asked, count), answer(tiny.sentence(rng, 2))], "images": names})
    return rows


def source_of(folder, implementation="auto", **vision):
    return ModelSource(ModelConfig(source=str(folder), implementation=implementation), vision=VisionConfig(**vision))


def examples_of(source, rows, folder=Path(), kind="supervised", **settings):
    encoder = RowEncoder(source.renderer, DataConfig(train="unused", **settings), source.spec.context_length)
    return [getattr(encoder, kind)(FileRow(row, row, folder), set()) for row in rows]


def plain_inputs(own, messages, pictures, generate=False):
    """A conversation's inputs, made wholly by transformers."""
    text = own.tokenizer.apply_chat_template(messages, add_generation_prompt=generate, tokenize=False)
    return dict(own(text=[text], images=[pictures] if pictures else None, return_tensors="pt"))


def plain_logprobs(model, own, row, folder, reply=None):
    """Those of a row's last reply, with its end token, from transformers on that row alone."""
    pictures = [PIL.Image.open(Path(folder, name)) for name in row["images"]]
    messages = row["messages"] if reply is None else [*row["prompt"], *row[reply]]
    inputs, start = (plain_inputs(own, part, pictures, part is not messages) for part in (messages, messages[:-1]))
    start, tokens = start["input_ids"].shape[1], inputs["input_ids"][0, :-1]  # without the last line break
    logits = model(**inputs, use_cache=False).logits[0, start - 1 : len(tokens) - 1]
    return logits.log_softmax(-1)[torch.arange(len(logits)), tokens[start:]]


def canonical_gradients(model, loss, found, source):
    return zoo.gradients_of(model, loss, found, native=None if source.spec.transformers else source.spec)
