"""The manual's commands and code run, on tiny stand-ins for the files that they name, and its links lead somewhere."""

import glob
import io
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pyarrow
import pytest
import sentencepiece
import torch

import drivetrain
from drivetrain.data.example import with_column
from drivetrain.engine.losses import CrossEntropyLoss, Loss
from drivetrain.recipes.registry import RECIPES
from tests.support import megatron, tiny, vision
from tests.support.paths import ROOT
from tests.support.scripts import LLAMA

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SMALLER = {"workers 8": "workers 2", "--parallel.pp 4 ": "", "iteration 200": "iteration 2", "262144": "256"}
BRIEF = {
    "online": "--sampling.max_new_tokens 4 --data.max_rows 40 --train.steps 2",
    "selfplay": "--data.max_rows 8 --cold.steps 150 --selfplay.rounds 1 --selfplay.sentences 12",
}
# What a page takes to have been done before it.
EARLIER = {
    "guide/converting": ["drivetrain sft run.toml --run.dir runs/sft"],
    "guide/dpo": ["drivetrain sft run.toml --run.dir runs/tuned"],
    "guide/generation": ["drivetrain sft run.toml --run.dir runs/tuned"],
    "guide/pretraining": ["drivetrain pretrain student.toml --run.dir runs/large"],
}


def page_name(page):
    return page.relative_to(ROOT).with_suffix("").as_posix().removeprefix("docs/")


def blocks(page, language):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    return [text for kind, text in fenced if kind in language]


def commands(page):
    lines = "".join(blocks(page, ("sh", "console", ""))).replace("\\\n", " ").splitlines()
    return [line.removeprefix("$ ") for line in lines if re.match(r"(\$ |echo .* \| )?drivetrain ", line)]


@pytest.fixture
def workplace(talker, tmp_path, monkeypatch):
    """A folder with a hub model's name goes before the hub."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    for name in (tiny.SMOLLM, "big-model"):
        shutil.copytree(talker, name)
    megatron.checkpoint(Path("checkpoints/llama"), talker, consumed_train_samples=4, global_batch_size=4)
    text = [" ".join(tiny.WORDS[at:] + tiny.WORDS[:at]) for at in range(20)]
    with Path("tokenizer.model").open("wb") as file:
        size = {"vocab_size": 300, "model_type": "bpe", "byte_fallback": True}  # it must fit the checkpoint's rows
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(text), model_writer=file, **size)
    Path("web").mkdir()
    with pyarrow.output_stream("web/a.jsonl.zst") as file:
        file.write(b'{"text": "a cat"}\n')
    tiny.write_jsonl(Path("a.jsonl"), [{"text": line} for line in text])
    common = f'model.source = "{tiny.SMOLLM}"\ntrain.batch_size = 4\ndata.max_length = 128\n'
    files = {
        **dict.fromkeys(("run.toml", "base.toml", "student.toml"), common + 'data.train = "a.jsonl"'),
        "pairs.toml": common + 'data.train = "examples/captain/pairs.jsonl"',
        "tuned.toml": "optim.clip = 0.5",
        "b.csv": "text\na cat\n",
        "german.txt": "Der Hund schläft im Garten.\n",
        "prompts.jsonl": '{"prompt": "why"}\n',
        "train_llama.sh": f"python pretrain_gpt.py {LLAMA} --data-path $1 --tokenizer-type HuggingFaceTokenizer "
        f"--tokenizer-model {tiny.SMOLLM} --micro-batch-size 2 --train-iters 3",
        "sft.yaml": f"model_name_or_path: {tiny.SMOLLM}\ndataset_name: a/b\npacking: false\n",
        "kto.yaml": f"model_name_or_path: {tiny.SMOLLM}\ndataset_name: a/b\n",
        "ds_config.json": '{"zero_optimization": {"stage": 3}}',
    }
    for name, content in files.items():
        Path(name).write_text(content, "utf-8")


def shell_words(line):
    """The arguments, and what the standard input has."""
    for large, small in SMALLER.items():
        line = line.replace(large, small)
    words, given = shlex.split(line, comments=True), ""
    if words[0] == "echo":
        given, words = words[1], words[3:]
    if words[-2] in ("<", ">"):
        given, words = Path(words[-1]).read_text("utf-8") if words[-2] == "<" else "", words[:-2]
    return [each for word in words[1:] for each in (glob.glob(word) if "*" in word else [word])], given  # noqa: PTH207


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=page_name)
def test_the_commands_run(page, workplace, cli, monkeypatch, zoo_model, vision_model):
    if page_name(page) == "guide/transformers":
        shutil.copytree(zoo_model("granite"), "ibm-granite/granite-4.0-350m")
    if page_name(page) == "guide/images":
        shutil.copytree(vision_model("idefics3"), "HuggingFaceTB/SmolVLM-256M-Instruct")
        Path("pictures").mkdir()
        vision.picture(0).save("pictures/0.png")
        Path("photos.jsonl").write_text(blocks(page, ["json"])[0])
    if page_name(page) == "guide/tools":
        monkeypatch.syspath_prepend("examples/calculator")
        runpy.run_path("examples/calculator/problems.py")["write"](Path("runs/calculator/data"))
        tiny.edit_json(Path(tiny.SMOLLM, "config.json"), max_position_embeddings=2048)
        untied = "--reward.function tests.support.scorers:low_ids --preference.mask_truncated false"
        monkeypatch.setitem(BRIEF, "online", f"{BRIEF['online']} {untied}")
    for line in EARLIER.get(page_name(page), []) + commands(page):
        words, given = shell_words(line)
        if recipe := next((word for word in words[: 1 + (words[0] == "teach")] if word in RECIPES), None):
            words += BRIEF.get(recipe, "" if "--train.epochs" in words else "--train.steps 2").split()
            words += ["--data.cache", "cache"] * (recipe == "pretrain")
        if words[0] == "evaluate" and "--reward" in words:
            words += ["--max-rows", "4"]
        if page_name(page) == "guide/parallel" and "--run.dir" not in words:  # these commands are alternatives
            shutil.rmtree(f"runs/{recipe}", ignore_errors=True)
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(given.encode()), "utf-8"))
        code, _, messages = cli(*words)
        assert code == 0, f"{line}\n{messages}"


def test_the_python_example_runs(workplace, capsys):
    exec(blocks(ROOT / "docs/reference/python.md", ["python"])[0], names := {})
    assert names["result"].step == 10 and capsys.readouterr().out == names["replies"][0][0].text + "\n"


def test_the_python_guide_runs(workplace):
    exec("\n".join(blocks(ROOT / "docs/guide/python.md", ["python"])), names := {"__name__": "guide"})
    assert (names["result"].step, len(tiny.metrics(Path("runs/focal")))) == (3, 4)
    assert Path("runs/by-hand-adapter").is_dir()


def test_the_example_of_a_loss_is_cross_entropy_where_its_weights_are_one(model):
    exec(blocks(ROOT / "docs/internals/extending.md", ["python"])[0], names := {"Loss": Loss})
    examples, engine = tiny.random_examples(4), tiny.make_engine(model, micro_tokens=50)
    weighted = with_column(examples, "weight", [torch.ones(example.target_count) for example in examples])
    expected = engine.evaluate(examples, CrossEntropyLoss())["loss"].item()
    assert engine.forward_backward(weighted, names["Weighted"]())["loss"].item() == pytest.approx(expected)


def test_the_python_reference_has_every_public_name():
    text = (ROOT / "docs/reference/python.md").read_text("utf-8")
    assert [name for name in drivetrain.__all__ if not re.search(rf"`{name}[`(]", text)] == []


def prose(page):
    """The page without its code blocks, whose comments would pass for headings."""
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def links(page):
    """The file and the anchor of each relative link."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / (target or page.name)).resolve(), anchor) for target, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page).lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=page_name)
def test_links_lead_somewhere(page):
    assert [path for path, _ in links(page) if not path.exists()] == []
    assert [(path, anchor) for path, anchor in links(page) if anchor and anchor not in anchors(path)] == []


def test_the_readme_links_to_every_page():
    linked = {path for path, _ in links(ROOT / "README.md")}
    assert [page for page in ROOT.glob("docs/**/*.md") if page.resolve() not in linked] == []


def test_every_guide_has_a_command_that_is_run():
    guides = {page.stem for page in ROOT.glob("docs/guide/*.md") if not commands(page)}
    assert guides <= {"troubleshooting"}
