"""A record gives back exactly the example that it was made of, and never runs code."""

from datetime import UTC, datetime, timedelta, timezone
from enum import StrEnum
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from drivetrain.data.example import Example, TokenSequence
from drivetrain.data.images.image import Image, PlacedImage
from drivetrain.data.prompt import Prompt
from drivetrain.data.readers.row_formats import ChatRow
from drivetrain.data.row_cache.records import Unstorable, decode, encode

text = st.text(st.sampled_from('a$"\\\0é🙂\ud83d\ude42'), max_size=3)
zones = st.sampled_from([None, UTC, timezone(timedelta(hours=-3)), ZoneInfo("Europe/Paris")])
moments = st.builds(lambda when, zone: when.replace(tzinfo=zone, fold=0), st.datetimes(), zones)
scalars = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), text, st.binary(max_size=3), st.decimals())
scalars |= st.one_of(st.dates(), st.timedeltas(), st.uuids(), moments, moments.map(datetime.timetz))
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(text | st.integers(), inner),
    max_leaves=6,
)


def prompt_with(value):
    start = ChatRow([{"role": "user", "content": "?"}], 0, {"tools": value})
    return Prompt((TokenSequence.completing([1, 2], []),), "a:1", start=start, row={"cell": value}, limit=3)


@settings(max_examples=50)
@given(values)
def test_a_row_keeps_its_values_and_their_types(value):
    assert repr(decode(encode(prompt_with(value)))) == repr(prompt_with(value))


def test_an_example_keeps_its_arrays_columns_and_images():
    images = [Image(content, "0f", (3, 4)) for content in (b"\0\1", Path("/a/b.png"))]
    placed = tuple(PlacedImage(image, np.array([at]), 12, (1, 1)) for at, image in enumerate(images, 1))
    sequences = TokenSequence.completing([5, 6, 6], [7], placed), TokenSequence.scored(np.array([1], np.int32), 1)
    example = Example(sequences, "a:1", {"good": torch.tensor([True, False]), "rate": torch.tensor([0.1])})
    again = decode(encode(example))
    assert repr(again) == repr(example) and again.extras() == example.extras()
    assert [each.image.content for each in again.sequences[0].images] == [image.content for image in images]
    assert again.sequences[0].tokens.flags.writeable


class Colour(StrEnum):
    RED = "red"


@pytest.mark.parametrize("value", [Colour.RED, datetime(2020, 1, 1, fold=1), timezone(timedelta(0), "ours"), {1}])
def test_another_value_is_kept_only_in_a_private_file(value):
    with pytest.raises(Unstorable):
        encode(prompt_with(value))
    record = encode(prompt_with(value), private=True)
    assert repr(decode(record, private=True)) == repr(prompt_with(value))
    with pytest.raises(ValueError, match="cannot hold a pickle"):
        decode(record)
