"""Rows with images, in every form that users have them."""

import base64
import http.server
import io
import threading
from importlib.resources import files
from pathlib import Path

import datasets
import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from drivetrain.config.loading import load_config
from drivetrain.data.example import NO_TARGET
from drivetrain.data.images.image import read_image
from drivetrain.data.microbatches import plan_padded
from drivetrain.errors import InputError
from drivetrain.recipes.sft import RECIPE
from drivetrain.training.start import read_inputs
from tests.support import tiny, vision

ASKED, SAID = "what is the red bird", "a cat"
TRL = [vision.question(ASKED, 1), vision.answer(SAID)]


def file_bytes(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


PICTURE = vision.picture(0, (40, 24))
PNG = file_bytes(PICTURE)
URL = "data:image/png;base64," + base64.b64encode(PNG).decode()


@pytest.fixture
def read(vision_model, tmp_path):
    """Reads rows from a file in a folder that has `pics/a.png`, or else from any other source."""
    (tmp_path / "data" / "pics").mkdir(parents=True)
    (tmp_path / "data" / "pics" / "a.png").write_bytes(PNG)

    def examples(rows=None, family="qwen2_5_vl", **settings):
        source = rows and tiny.write_jsonl(tmp_path / "data" / "rows.jsonl", rows)
        settings = {"model.source": vision_model(family), "data.train": source, "data.shuffle": False} | settings
        return list(read_inputs(RECIPE, load_config(RECIPE.config, settings), None, exported=True)[1])

    return examples


def assert_is_the_picture(example, vision_model):
    (sequence,) = example.sequences
    expected = vision.plain_inputs(vision.processor(vision_model("qwen2_5_vl")), TRL, [PICTURE])["input_ids"][0, :-1]
    assert sequence.tokens.tolist() == expected.tolist()
    assert [np.array_equal(placed.image.open(), PICTURE) for placed in sequence.images] == [True]


def with_part(**part):
    return {"messages": [{"role": "user", "content": [part, {"type": "text", "text": ASKED}]}, TRL[1]]}


def tagged(role="role", content="content", names=("user", "assistant")):
    return [{role: name, content: text} for name, text in zip(names, (f"<image>{ASKED}", SAID), strict=True)]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": TRL, "images": ["pics/a.png"]},
        {"messages": TRL, "image": "pics/a.png"},
        {"prompt": TRL[:1], "completion": TRL[1:], "images": [{"path": "pics/a.png", "bytes": None}]},
        {"prompt": ASKED, "completion": SAID, "Image": URL},
        {"messages": tagged(), "images": ["./pics/a.png"]},
        {"instruction": f"<image>{ASKED}", "input": "", "output": SAID, "images": ["pics/a.png"]},
        {"id": 1, "image": "pics/a.png", "conversations": tagged("from", "value", ("human", "gpt"))},
        {"messages": [{"role": "user", "content": ASKED, "images": ["pics/a.png"]}, TRL[1]]},
        {"instruction": f"<image>\n{ASKED}", "output": SAID, "images": "['pics/a.png']"},
        {"messages": [vision.question(f"<image>\n{ASKED}", 1), TRL[1]], "image": "pics/a.png"},
        {"messages": TRL, "images": [{"bytes": None, "path": None}, "pics/a.png"]},
        with_part(type="image", image="pics/a.png"),
        with_part(type="image_url", image_url={"url": URL}),
        with_part(type="image", text=None, index=0) | {"images": ["pics/a.png"]},
    ],
)
def test_every_form_of_a_row_gives_the_same_example(read, vision_model, row):
    assert_is_the_picture(read([row])[0], vision_model)


@pytest.mark.parametrize(("indices", "widths"), [((1, 0), [20, 40]), ((0, 1), [40, 20]), ((0, 0), [40, 20])])
def test_a_part_s_index_chooses_its_image(read, indices, widths):
    parts = [{"type": "image", "index": index} for index in indices]
    row = {"messages": [{"role": "user", "content": parts}, TRL[1]], "images": [PICTURE, PICTURE.resize((20, 24))]}
    assert [placed.image.size[0] for placed in read(**{"data.train": [row]})[0].images] == widths


@pytest.mark.parametrize("cell", ["pics/a.png", ["a.JPG"], URL, PICTURE, {"bytes": PNG}])
def test_images_under_another_name_are_not_left_out_in_silence(read, cell):
    rows = [{"prompt": ASKED, "completion": "a.png", "img": cell}]
    with pytest.raises(InputError, match="img seems to hold an image"):
        read(**{"data.train": rows})
    assert not read(**{"data.train": rows, "data.ignore": "img"})[0].images


def test_settings_that_would_not_reach_the_images_are_refused(read):
    with pytest.raises(InputError, match=r"vision\.train has no effect: no row has an image"):
        read([{"prompt": ASKED, "completion": SAID}], **{"vision.train": "all"})
    with pytest.raises(InputError, match="chatml has no place for an image"):
        read([{"messages": TRL, "image": URL}], **{"model.chat_template": "chatml"})


def test_parquet_csv_and_rows_in_memory(read, vision_model, tmp_path):
    row = {"prompt": ASKED, "completion": SAID}
    table = pyarrow.Table.from_pylist([row | {"images": [{"bytes": PNG, "path": "gone.png"}]}])
    pyarrow.parquet.write_table(table, parquet := tmp_path / "rows.parquet")
    (csv := tmp_path / "data" / "rows.csv").write_text(f'prompt,completion,images\n{ASKED},{SAID},"[""pics/a.png""]"\n')
    dataset = datasets.Dataset.from_list([row | {"image": PICTURE}])
    for source in (parquet, csv, [row | {"image": PICTURE}], dataset):
        assert_is_the_picture(read(**{"data.train": source})[0], vision_model)
    assert_is_the_picture(read([row | {"photo": URL}], **{"data.columns.images": "photo"})[0], vision_model)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "gemma3", "idefics3", "llava_next"])
def test_real_templates_give_the_processor_s_own_ids_in_every_turn(read, vision_model, name):
    template = files("trl").joinpath("chat_templates", f"{name}.jinja").read_text()
    family = name.removesuffix("_next")
    messages = [*TRL, vision.question("and this", 2), vision.answer("a dog")]
    pictures = [PICTURE, vision.picture(1), vision.picture(2)]
    rows = [{"messages": messages, "images": pictures}, {"messages": [vision.question(ASKED), TRL[1]]}]
    examples = read(family=family, **{"data.train": rows, "model.chat_template": template})
    processor = vision.processor(vision_model(family))
    processor.tokenizer.chat_template = template
    for example, row in zip(examples, rows, strict=True):
        expected = vision.plain_inputs(processor, row["messages"][:-1], row.get("images"), generate=True)["input_ids"]
        assert example.sequences[-1].tokens[: expected.shape[1]].tolist() == expected[0].tolist()
        assert len(example.images) == len(row.get("images", ()))


def _pixels(content):
    image = read_image(content, Path(), False)
    assert image.size == image.open().size
    return np.asarray(image.open())


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_exif_rotation_is_applied(kind, orientation, turns):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    upright = _pixels(file_bytes(PICTURE, kind))
    assert np.array_equal(_pixels(file_bytes(PICTURE, kind, exif=exif)), np.rot90(upright, turns))


def test_greyscale_palette_cmyk_and_transparent_files():
    grey = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
    expected, picture = grey[..., None].repeat(3, 2), PIL.Image.fromarray(grey)
    deep = PIL.Image.fromarray(grey.astype(np.uint16) * 257)
    for content in (
        *map(file_bytes, (picture, picture.convert("P"), deep)),
        file_bytes(picture.convert("CMYK"), "TIFF"),
        file_bytes(picture.convert("I"), "TIFF"),
    ):
        assert np.array_equal(_pixels(content), expected)
    expected[0, 0] = 255  # what is transparent lies on white, whatever colour it hides
    alpha = PIL.Image.fromarray(np.where(grey == 0, 0, 255).astype(np.uint8))
    clear = [PIL.Image.merge("LA", [picture, alpha]), PIL.Image.merge("RGBA", [picture] * 3 + [alpha])]
    for content in (*map(file_bytes, clear), file_bytes(picture.convert("P"), transparency=0)):
        assert np.array_equal(_pixels(content), expected)


@pytest.mark.parametrize("values", [np.float32([0, 1]), np.uint16([0, 4095]), np.int32([-9, 9]), np.int32([0, 2**20])])
def test_an_image_whose_white_is_unknown_is_refused_as_it_is_read(values):
    with pytest.raises(InputError, match="white is unknown"):
        read_image(file_bytes(PIL.Image.fromarray(values[None]), "TIFF"), Path(), False)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": TRL, "images": ["pics/b.png"]}, "pics/b.png does not exist"),
        ({"messages": TRL, "images": ["pics"]}, "pics does not exist"),
        ({"messages": TRL, "images": ["pics/cut.jpg"]}, "cut.jpg is broken"),
        ({"messages": TRL, "images": ["rows.jsonl"]}, "rows.jsonl is broken, or in none of the formats"),
        ({"messages": TRL, "images": ["pics/huge.png"]}, "has more than 80,000,000 pixels"),
        ({"messages": TRL, "images": [URL[:200]]}, "data"),
        ({"messages": TRL, "images": [7]}, "an image must be a path"),
        ({"messages": TRL, "images": ["https://example.invalid/a.png"]}, "a file, or set vision.fetch_urls"),
        ({"messages": TRL}, "has 0 images, but its messages have 1 place"),
        ({"messages": tagged(), "images": ["pics/a.png"] * 2}, "has 2 images, but its messages have 1 place"),
        ({"messages": tagged(), "photo": "pics/a.png"}, "its text has <image>, but the row has no images"),
        ({"messages": [TRL[0] | {"role": "assistant"}], "image": "pics/a.png"}, "not in a reply"),
        ({"prompt": "<|image_pad|>", "completion": SAID, "image": "pics/a.png"}, "the text holds that token too"),
        ({"text": SAID, "image": "pics/a.png"}, "a row with images needs messages"),
        ({"input_ids": [1, 2, 3], "image": "pics/a.png"}, "a row with images needs messages"),
        ({"messages": tagged(), "videos": ["a.mp4"]}, "the row has videos, and video and sound are not supported"),
        (with_part(type="video", video="a.mp4"), "'video', and video and sound are not supported"),
    ],
)  # fmt: skip
def test_a_bad_row_is_named_by_file_and_line(read, tmp_path, row, message):
    (tmp_path / "data" / "pics" / "cut.jpg").write_bytes(file_bytes(vision.picture(0, (99, 99)), "JPEG")[:-900])
    if "huge" in str(row):
        PIL.Image.new("1", (9000, 9000)).save(tmp_path / "data" / "pics" / "huge.png")
    with pytest.raises(InputError, match=r"rows\.jsonl:2: ") as error:
        read([{"prompt": ASKED, "completion": SAID}, row])
    assert message in str(error.value)


def test_a_web_address_is_fetched_only_if_that_is_allowed(read, vision_model):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(PNG)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rows = [{"messages": TRL, "image": f"http://127.0.0.1:{server.server_port}/a.png"}]
        with pytest.raises(InputError, match="web address"):
            read(rows)
        assert not asked
        assert_is_the_picture(read(rows, **{"vision.fetch_urls": True})[0], vision_model)
        server.shutdown()
    assert asked == ["/a.png"]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_no_length_cuts_inside_an_image_or_makes_a_target_of_one(vision_model, family, train_on):
    source, row = vision.source_of(vision_model(family)), {"messages": TRL * 2, "images": [PNG, PNG]}
    (whole,) = vision.examples_of(source, [row], train_on=train_on)[0].sequences
    placeholder, counts = source.spec.vision.placeholder, set()
    assert placeholder not in whole.targets and len(whole.images) == 2
    for length in range(whole.target_positions[0] + 2, len(whole.tokens)):
        (cut,) = vision.examples_of(source, [row], train_on=train_on, max_length=length)[0].sequences
        assert (cut.tokens == placeholder).sum() == len(cut.images) * len(whole.images[0].at)
        assert len(cut.tokens) <= length and cut.targets[-1] == NO_TARGET
        counts.add(len(cut.images))
    assert counts >= {1, 2}


@given(
    st.lists(st.lists(st.integers(1, 60), min_size=1, max_size=3), max_size=30), st.integers(1, 4), st.integers(1, 200)
)
def test_padded_microbatches_cover_a_step_and_keep_the_budget(lengths, ranks, budget):
    plan = plan_padded([(len(each), max(each)) for each in lengths], list(map(sum, lengths)), ranks, budget)
    assert len(plan) == ranks and len({len(own) for own in plan}) == 1 and plan[0]
    assert sorted(index for own in plan for members in own for index in members) == list(range(len(lengths)))
    for members in (members for own in plan for members in own if len(members) > 1):
        rows = [length for index in members for length in lengths[index]]
        assert len(rows) * max(rows) <= budget
