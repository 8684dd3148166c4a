"""A corpus at a URL gives the samples that it gives on a disk."""

import json

import pytest

import drivetrain
from drivetrain import InputError
from tests.data.corpus.test_samples import feed, golden_config, windows
from tests.support import corpora
from tests.support.stores import put


def assert_golden(base, megatron, url, name):
    golden = json.loads((megatron / f"golden_{name}.json").read_text())
    config = golden_config(base, megatron, golden) | {"data.train": [f"{url}/{each}" for each in golden["datasets"]]}
    for (split, expected), size in zip(golden["splits"].items(), golden["sizes"], strict=True):
        if expected:
            data = feed(config, {"data.eval_samples": size})
            samples = data.samples if split == "train" else getattr(data, split).sets[split][0][0]
            assert len(samples) == expected["length"]
            for index, theirs in enumerate(expected["samples"]):
                assert samples[index].tokens.tolist() == [theirs["tokens"][0], *theirs["labels"]]


def test_a_remote_blend_has_megatrons_own_samples(base, megatron, memory):
    assert_golden(base, megatron, put(megatron, memory), "blend_weighted")


def test_the_index_is_downloaded_once_and_the_tokens_by_ranges(base, web):
    documents = corpora.documents(40)
    corpora.write(web.folder / "web", documents)
    web.allows = lambda authorization, query: query == "sig=hidden"
    config = base | {"data.train": f"{web.url}/web?sig=hidden", "train.steps": 12}
    expected = corpora.plain_order([documents], None, 8, 12, 0)
    assert windows(feed(config)) == expected
    web.requests.clear()
    data = feed(config)
    web.failures = [503, "drop", None, "cut"]
    assert windows(data) == expected
    assert {(name, bool(part)) for method, name, part in web.requests if method == "GET"} - {("/web", False)} == {
        ("/web.bin", True)
    }
    assert "hidden" not in next(iter(data)).origin

    corpora.write(web.folder / "web", documents[::-1])
    assert windows(feed(config)) == corpora.plain_order([documents[::-1]], None, 8, 12, 0)


def test_a_folder_and_a_blend_file_may_be_remote(base, tmp_path, memory):
    (folder := tmp_path / "corpora" / "inner").mkdir(parents=True)
    for seed, name in enumerate(("a", "inner/b", "held")):
        corpora.write(folder.parent / name, corpora.documents(20, seed))
    (folder.parent / "blend.txt").write_text(f"3 {memory}/a 1 {memory}/inner/b")
    put(folder.parent, memory)
    local, remote = (
        feed(base, {"data.train": root, "data.valid": f"{root}/held", "train.steps": 20})
        for root in (folder.parent, memory)
    )
    assert windows(remote) == windows(local) and windows(remote.valid) == windows(local.valid)
    listed = {"data.train": [folder.parent / "a", folder / "b"], "data.weights": [3, 1]}
    assert windows(feed(base, {"data.blend": f"{memory}/blend.txt"})) == windows(feed(base, listed))


def test_what_is_wrong_with_a_remote_corpus_is_said_under_its_url(base, web):
    corpora.write(web.folder / "web", corpora.documents(5))
    config = base | {"data.train": f"{web.url}/web"}
    web.ranges = False
    with pytest.raises(InputError, match=r"server of http://\S+/web.bin does not serve parts"):
        feed(config)
    web.ranges = True
    (web.folder / "web.bin").write_bytes(b"12")
    with pytest.raises(InputError, match=r"http://\S+/web.bin is cut short"):
        feed(config)
    (web.folder / "web.idx").unlink()
    with pytest.raises(InputError, match=r"cannot read http://\S+/web.idx: No such file"):
        feed(config)


def test_a_corpus_is_not_written_to_a_url(model, tmp_path, memory):
    with pytest.raises(InputError, match="written to a local path"):
        drivetrain.prepare(corpora.text_file(tmp_path / "text.jsonl", 3), tokenizer=model, output=f"{memory}/corpus")
