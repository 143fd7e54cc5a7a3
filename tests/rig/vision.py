"""Tiny vision-language models with their publishers' templates, and a plain oracle for them."""

import copy
import importlib.resources
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from tests.rig import families, oracle, tiny

AUTO = transformers.AutoModelForImageTextToText
TEXT = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
TEXT |= {"max_position_embeddings": 1024, "initializer_range": 0.1, "pad_token_id": None}
TEXT |= {"bos_token_id": None, "eos_token_id": 256}
TOWER = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "patch_size": 4}
TOWER |= {"num_attention_heads": 2, "image_size": 16, "initializer_range": 0.1}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 12, "depth": 2, "num_heads": 2}
QWEN_TOWER |= {"patch_size": 4, "out_hidden_size": 32, "initializer_range": 0.1}
QWEN_TOKENS = ["<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
QWEN_TOKENS += ["<|video_pad|>", "<|endoftext|>"]
FAMILIES = ("idefics3", "llava", "gemma3", "qwen2_5_vl", "qwen3_vl")
OTHERS = ("qwen3_5", "llava_next")  # No line of dstrain names these.


def _template(name):
    return (importlib.resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def _tokenizer(special, eos, **named):
    own = tiny.byte_tokenizer([*special, *named.values()], eos).backend_tokenizer
    bos = {"bos_token": named.pop("bos_token")} if "bos_token" in named else {}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=own, eos_token=eos, extra_special_tokens=named, **bos
    )


def _idefics3():
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    frames = ["<|im_start|>", "<image>", "<fake_token_around_image>", "<global-img>", *tiles]
    tokenizer = _tokenizer(frames, "<end_of_utterance>")
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    images = transformers.Idefics3ImageProcessorPil(**sizes)
    processor = transformers.Idefics3Processor(images, tokenizer, 4, _template("smolvlm"))
    return processor, "<image>", {"vision_config": TOWER, "pad_token_id": 0}


def _llava():
    tokenizer = _tokenizer(["<image>"], "</s>", bos_token="<s>")
    tokenizer.add_bos_token = True
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    processor = transformers.LlavaProcessor(
        images, tokenizer, 4, "default", _template("llava_next"), num_additional_image_tokens=1
    )
    return processor, "<image>", {"vision_config": TOWER | {"model_type": "clip_vision_model"}}


def _llava_next():
    own, grids = _llava()[0], [[16, 32], [32, 16], [32, 32]]
    sizes = {"size": {"shortest_edge": 16}, "crop_size": 16, "image_grid_pinpoints": grids}
    images = transformers.LlavaNextImageProcessorPil(**sizes)
    processor = transformers.LlavaNextProcessor(
        images, own.tokenizer, 4, "default", own.chat_template, num_additional_image_tokens=1
    )
    return processor, "<image>", _llava()[2] | {"image_grid_pinpoints": grids}


def _gemma3():
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "bos_token": "<bos>"}
    named["image_token"] = "<image_soft_token>"
    tokenizer = _tokenizer(["<start_of_turn>", "<end_of_turn>"], "<eos>", **named)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    processor = transformers.Gemma3Processor(images, tokenizer, _template("gemma3"), 16)
    layers = {"sliding_window": 10, "layer_types": ["sliding_attention", "full_attention"]}
    settings = {"text_config": TEXT | layers, "vision_config": TOWER, "mm_tokens_per_image": 16}
    return processor, "<image_soft_token>", settings


def _qwen_class(family):
    """The video processor would need torchvision."""
    kind = transformers.PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[family]]
    parts = classmethod(lambda _: ["image_processor", "tokenizer"])
    return type(kind.__name__, (kind,), {"get_attributes": parts})


def _qwen(family):
    size = {"shortest_edge": 64, "longest_edge": 48 * 48}
    images = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=4)
    tokenizer, template = (
        _tokenizer(QWEN_TOKENS, "<|im_end|>"),
        _template(family.replace("3_5", "3_vl")),
    )
    own = {"window_size": 16, "fullatt_block_indexes": [1]}
    if family != "qwen2_5_vl":
        own = {"num_position_embeddings": 16}
        own |= {"deepstack_visual_indexes": [0]} if family == "qwen3_vl" else {}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    text = TEXT
    if family == "qwen3_5":
        text, rope = families.QWEN_3_5 | TEXT, rope | {"partial_rotary_factor": 1.0}
    settings = {"text_config": text | {"rope_parameters": rope}, "vision_config": QWEN_TOWER | own}
    return _qwen_class(family)(images, tokenizer, chat_template=template), "<|image_pad|>", settings


def save(family, folder, **text):
    makers = {"idefics3": _idefics3, "llava": _llava, "gemma3": _gemma3}
    makers |= {"llava_next": _llava_next}
    processor, token, settings = makers[family]() if family in makers else _qwen(family)
    name = "image_token_index" if family.startswith(("llava", "gemma")) else "image_token_id"
    settings = {
        "text_config": TEXT,
        name: processor.tokenizer.convert_tokens_to_ids(token),
    } | settings
    settings["text_config"] = settings["text_config"] | text
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))
    torch.manual_seed(0)
    model = AUTO.from_config(config)
    for tensor in model.state_dict().values():
        if tensor.min() == tensor.max():
            tensor.add_(torch.randn_like(tensor), alpha=0.1)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def processor_of(folder):
    family = transformers.AutoConfig.from_pretrained(folder).model_type
    kind = _qwen_class(family) if "qwen" in family else transformers.AutoProcessor
    return kind.from_pretrained(folder)


def picture(number, size=None):
    width, height = size or [(24, 24), (48, 16), (16, 40)][number % 3]
    blocks = np.random.RandomState(number).randint(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST)


def write_rows(folder, counts=(0, 1, 2, 1, 0, 0, 0, 0, 2, 1)):
    """Rows 2 and 4 differ only in their images, and with four in a step the second has none."""
    rows = []
    for number, count in enumerate(counts):
        names = [f"{number}-{index}.png" for index in range(count)]
        for index, name in enumerate(names):
            picture(3 * number + index).save(folder / name)
        parts = [{"type": "image"}, {"type": "text", "text": "Say."}, {"type": "image"}]
        asked = parts[1:2] if not count else parts[: count + 1]
        said = [{"type": "text", "text": "It is " + "ab" * (1 + number % 2)}]
        rows.append(
            {
                "prompt": [{"role": "user", "content": asked}],
                "completion": [{"role": "assistant", "content": said}],
                "images": names,
            }
        )
    return tiny.write_rows(folder / "rows.jsonl", rows)


def inputs_of(processor, row, folder, answer=None):
    """Return the processor's output for a row's prompt, with the answer in a column or without."""
    messages = row["prompt"] + (row[answer] if answer else [])
    text = processor.apply_chat_template(messages, add_generation_prompt=not answer)
    images = [Image.open(Path(folder, name)).convert("RGB") for name in row["images"]]
    has_bos = text.startswith(processor.tokenizer.bos_token or "")
    how = {"return_tensors": "pt", "add_special_tokens": not has_bos}
    return processor(text=[text], images=[images] if images else None, **how)


def examples_of(model, dataset, answer="completion", to_the_end=False):
    """Return each row's inputs, and the span of its answer."""
    processor, folder, examples = processor_of(model), Path(dataset).parent, []
    for row in oracle.read_rows(dataset):
        inputs = inputs_of(processor, row, folder, answer)
        ids, start = inputs["input_ids"][0], inputs_of(processor, row, folder)["input_ids"].numel()
        is_special = torch.isin(ids, torch.tensor(list(processor.tokenizer.added_tokens_decoder)))
        examples.append((inputs, start, len(ids) if to_the_end else is_special.nonzero().max() + 1))
    return examples


def losses_of(network, example):
    inputs, start, end = example
    logits = network(**inputs).logits[0, start - 1 : end - 1]
    return torch.nn.functional.cross_entropy(
        logits, inputs["input_ids"][0, start:end], reduction="none"
    )


def mean_loss(network, examples):
    return torch.cat([losses_of(network, example) for example in examples]).mean()


def train(job, network=None, **more):
    def is_frozen(name):
        is_tower = ("vision_" in name or "visual" in name) and "merger" not in name
        return is_tower and job.get("freeze_vision_tower", True)

    network = network or AUTO.from_pretrained(job["model_name_or_path"])
    examples = examples_of(job["model_name_or_path"], job["dataset"])
    given = {"examples": examples, "loss_of": mean_loss, "frozen": is_frozen} | more
    return oracle.train(**job, network=network, make_optimizer=torch.optim.SGD, **given)


@torch.no_grad()
def replies(model, dataset, count, network=None):
    network, processor = network or AUTO.from_pretrained(model), processor_of(model)
    texts = []
    for row in oracle.read_rows(dataset):
        inputs = inputs_of(processor, row, Path(dataset).parent)
        ids = network.generate(**inputs, max_new_tokens=count, do_sample=False)[0]
        texts.append(processor.decode(ids[inputs["input_ids"].numel() :], skip_special_tokens=True))
    return texts
