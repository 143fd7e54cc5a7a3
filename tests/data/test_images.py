"""Images in rows: the ways that people write them, what a viewer shows, and bad input."""

import base64
import csv
import io
import json
import struct
import zlib

import datasets
import numpy as np
import pytest
from PIL import Image

from dstrain import RunConfig, UserError, cli
from dstrain.data.corpus import open_corpus, tokenised, training_sources
from dstrain.data.examples import IGNORED
from dstrain.data.images.decoding import decoded
from dstrain.models.paths import lay_out
from dstrain.workflows.finetune.inputs import open_model
from tests.rig import tiny, vision

REPLY = {"role": "assistant", "content": "Yes."}
SAY = {"type": "text", "text": "Say."}


def bytes_of(image, kind="PNG", **how):
    image.save(file := io.BytesIO(), kind, **how)
    return file.getvalue()


PNG = bytes_of(vision.picture(0))
URL = "data:image/png;base64," + base64.b64encode(PNG).decode()


def asking(*parts):
    return [{"role": "user", "content": [*parts, SAY]}, REPLY]


def tagged(text="<image>Say."):
    return [{"role": "user", "content": text}, REPLY]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return vision.save("qwen2_5_vl", tmp_path_factory.mktemp("model"))


@pytest.fixture
def encode(model, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    vision.picture(1).save(tmp_path / "b.png")

    def examples(rows, **options):
        source = tiny.write_rows(tmp_path / "rows.jsonl", rows) if type(rows) is list else rows
        _, encoder = open_model(RunConfig(model_name_or_path=model, dataset=source, **options))
        return list(tokenised(training_sources(encoder)[0], encoder))

    return examples


def test_every_way_to_write_a_row_gives_the_processors_tokens(encode, model, tmp_path):
    sharegpt = [{"from": "human", "value": "<image>Say."}, {"from": "gpt", "value": "Yes."}]
    rows = [
        {"messages": asking({"type": "image"}), "images": ["a.png"]},
        {"messages": tagged("Say."), "Image": str(tmp_path / "a.png")},
        {"messages": tagged(), "images": [URL]},
        {"conversations": sharegpt, "image": "a.png"},
        {"instruction": "<image>Say.", "output": "Yes.", "images": ["a.png"]},
        {"prompt": "Say.", "completion": "Yes.", "images": '["a.png"]'},
        {"messages": asking({"type": "image_url", "image_url": {"url": URL, "detail": "low"}})},
        {"messages": asking({"type": "image", "image": f"file://{tmp_path}/a.png"})},
        {"messages": [tagged("Say.")[0] | {"images": ["a.png"]}, REPLY]},
    ]
    examples = encode(rows)
    table = datasets.Dataset.from_list([{"messages": tagged(), "images": [{"bytes": PNG}]}])
    table = table.cast_column("images", datasets.List(datasets.Image()))
    table.to_parquet(tmp_path / "rows.parquet")
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        cells = [json.dumps(asking({"type": "image"})), "a.png"]
        csv.writer(file, delimiter=";").writerows([["Messages", "Image"], cells])
    for source in (table, str(tmp_path / "rows.parquet"), str(tmp_path / "rows.csv")):
        examples += encode(source)
    row = {"prompt": rows[0]["messages"], "none": [], "images": ["a.png"]}
    row["last"] = [row["prompt"].pop()]
    wanted = vision.inputs_of(vision.processor_of(model), row, tmp_path, "last")["input_ids"][0]
    assert len(examples) == 12 and examples[0].model_ids.tolist() == wanted.tolist()
    assert {one.input_ids.tobytes() for one in examples} == {examples[0].input_ids.tobytes()}
    assert all(one.images[0].load().size == (24, 24) for one in examples)


def test_a_prefix_is_shared_only_with_the_same_image(encode, tmp_path):
    vision.picture(3).save(tmp_path / "c.png")
    rows = [{"messages": tagged(), "images": [name]} for name in ("a.png", "a.png", "c.png")]
    first, same, other = encode(rows)
    assert np.array_equal(first.model_ids, other.model_ids)
    assert lay_out([first, same])[1].shared_prefixes[1] == len(first) - 1
    start = int(np.argmax(first.input_ids < 0))
    other.input_ids[start] = first.input_ids[start]  # Their hashes might begin alike.
    assert lay_out([first, other])[1].shared_prefixes[1] == start


@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
def test_truncation_keeps_images_whole_and_none_is_trained(encode, mode):
    rows = [{"messages": tagged("<image>Say.<image>"), "images": ["a.png", "b.png"]}]
    (whole,) = encode(rows, train_on="all")
    places, kept = np.flatnonzero(whole.input_ids < 0), set()
    for length in (places[3], places[-3]) if mode == "keep_start" else len(whole) - places[[3, -3]]:
        (cut,) = encode(rows, train_on="all", max_length=int(length), truncation_mode=mode)
        assert len(cut) <= length and (cut.labels[cut.input_ids < 0] == IGNORED).all()
        kept.add(int((cut.input_ids < 0).sum()))
    assert kept == {0, len(whole.images[mode == "keep_end"].tokens)}


def test_each_turn_has_the_images_before_it(encode):
    messages = [*tagged(), *tagged(), tagged()[0]]
    (turns,) = encode(
        [{"messages": messages, "images": ["a.png", "b.png", "a.png"]}], train_on="each_turn"
    )
    assert [one["size"] for one in turns.examples[-1].as_json()["images"]] == [(24, 24), (48, 16)]


def test_a_caption_without_a_prompt_gets_a_notice(encode, capsys):
    (example,) = encode([{"text": "A cat.", "image": "a.png"}])
    assert not example.images and "without their image" in "".join(capsys.readouterr())


def huge_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 9000, 9000, 8, 0, 0, 0, 0)
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": ["absent.png"]}, "absent.png does not exist"),
        ({"images": ["cut.png"]}, "cut.png is damaged"),
        ({"images": ["text.png"]}, "text.png is not an image"),
        ({"images": ["huge.png"]}, "more than 80,000,000 pixels"),
        ({"images": ["thin.png"]}, "processor refuses .*thin.png"),
        ({"images": ["https://example.com/a.png"]}, "Download it first"),
        ({"images": ["a.png", "b.png"]}, r"2 image\(s\), but its text has 1"),
        ({"images": []}, r"0 image\(s\), but its text has 1"),
        ({"messages": tagged("<image><|image_pad|>")}, r"template writes <\|image_pad\|> 2 time"),
        ({"messages": tagged("<|image_pad|>"), "images": None}, "no image for it"),
        ({"messages": [tagged("Say.")[0], REPLY | {"content": "<image>"}]}, "cannot write an"),
        ({"videos": ["a.mp4"]}, "videos holds media.*not audio, video"),
        ({"messages": asking({"type": "input_audio"}), "images": []}, "type input_audio"),
    ],
)
def test_a_bad_row_is_named_or_skipped(encode, tmp_path, change, message):
    files = {"cut": PNG[:-40], "text": b"hello", "huge": huge_png()}
    for name, content in (files | {"thin": bytes_of(vision.picture(0, (900, 2)))}).items():
        (tmp_path / f"{name}.png").write_bytes(content)
    good = {"messages": tagged(), "images": ["a.png"]}
    with pytest.raises(UserError, match=rf"(?s)rows\.jsonl, line 2: .*{message}"):
        encode([good, good | change])
    assert len(encode([good, good | change], skip_bad_rows=True)) == 1


def test_the_cache_follows_the_image_files(encode, tmp_path):
    rows = [{"messages": tagged(), "images": [name]} for name in ("a.png", "late.png")]
    (first,) = encode(rows, skip_bad_rows=True)
    (tmp_path / "late.png").write_bytes(PNG)
    assert len(encode(rows, skip_bad_rows=True)) == 2
    vision.picture(3).save(tmp_path / "a.png")
    with pytest.raises(UserError, match="a.png changed during the run"):
        first.images[0].load()


def test_an_image_is_what_a_viewer_shows():
    def shown(image, kind="PNG", **how):
        return np.asarray(decoded(bytes_of(image, kind, **how), "it")).astype(int)

    (exif := Image.Exif())[0x0112] = 6  # The camera was turned.
    picture = vision.picture(1)
    assert np.array_equal(shown(picture, exif=exif), np.rot90(np.asarray(picture), -1))
    assert (shown(Image.new("RGBA", (2, 2), (9, 9, 9, 0))) == 255).all()
    assert (shown(Image.new("P", (2, 2)), transparency=0) == 255).all()
    assert (shown(Image.fromarray(np.full((2, 2), 2**15, np.uint16))) == 128).all()
    cyan = shown(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG")
    assert np.abs(cyan - [0, 255, 255]).max() < 4


def test_data_shows_each_image_and_the_cache_has_no_pixels(model, tmp_path, capsys):
    Image.fromarray(np.random.RandomState(0).randint(256, size=(400, 400, 3), dtype=np.uint8)).save(
        tmp_path / "big.png"
    )
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": tagged(), "image": "big.png"}])
    assert cli.main(["data", f"--model_name_or_path={model}", f"--dataset={rows}"]) == 0
    said = capsys.readouterr().out
    assert f"<|vision_start|>[image: {tmp_path}/big.png, 400x400, 36 tokens]<|vision_end|>" in said
    corpus = open_corpus(open_model(RunConfig(model_name_or_path=model, dataset=rows))[1])
    assert corpus.training.examples.parts[0].summary.files["values"]["bytes"] < 2000
