"""The versions of our JSON files."""

import pytest

from drivetrain import InputError
from drivetrain.storage import read_versioned, write_json


@pytest.mark.parametrize("version", ["1", True, 0, 1.5, [1]], ids=repr)
def test_a_version_that_no_release_writes_is_damage(tmp_path, version):
    write_json(path := tmp_path / "file.json", {"format_version": version})
    with pytest.raises(InputError, match="is damaged: format_version should be a whole number"):
        read_versioned(path, 2)


def test_only_a_later_version_asks_for_an_upgrade(tmp_path):
    write_json(path := tmp_path / "file.json", {"format_version": 2})
    assert read_versioned(path, 2) == read_versioned(path, 3) == {"format_version": 2}
    with pytest.raises(InputError, match="has format version 2, and this release reads 1; upgrade"):
        read_versioned(path, 1)
