"""What `migrate` reads, writes and prints."""

import tomllib
from pathlib import Path

import pytest

import drivetrain


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.sh", 'O="--seed 3 \\\n --bf16"\nif true; then\n trl sft $O \\\n --output_dir é\nfi\n'),
        ("a.yaml", "stage: dpo\noutput_dir: é\n"),
        ("a.json", '{"learning_rate": 1e-4,\n"output_dir": "é"}\n'),
    ],
)
def test_files_from_windows_give_the_same(name, text):
    Path(name).write_text(text, "utf-8")
    clean = drivetrain.migrate(name)
    Path(name).write_text(text, "utf-8-sig", newline="\r\n")
    assert drivetrain.migrate(name) == clean and 'dir = "é"' in clean.toml


BOMB = "a0: &a0 {k: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [{f'*a{n - 1}, ' * 9}]}}\n" for n in range(1, 30))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", BOMB.encode(), "expands to more than"),
        ("a.yaml", b"a: &a [*a]", "expands to more than"),
        ("a.yaml", b"a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a.yaml", b"- 1", "should hold settings"),
        ("a.yaml", b"learning_rate: fast", "learning_rate should be a number"),
        ("a.yaml", b"stage: ppo", "no recipe for PPO; `drivetrain online`"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.json", b'{"a": 1,}', "not valid JSON"),
        ("a.sh", b"#" * 300_000, "which is the limit"),
        ("a.sh", "trl sft".encode("utf-16"), "not UTF-8"),
        ("training_args.bin", b"", "is a pickle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_get_one_message(cli, name, content, message):
    Path(name).write_bytes(content)
    code, printed, error = cli("migrate", name)
    assert (code, printed, error.count("\n")) == (2, "", 1) and message in error


def test_the_command(cli):
    odd = "[red]a\"b' $(c)\\\n[x]\ny = 1"
    pasted = ["--", "trl", "sft", "--output_dir", odd, "--made_up", "\x1b[2J\n", "--hub_token", "hf_private"]
    code, printed, messages = cli("migrate", "--devices", 2, *pasted)
    assert code == 0 and tomllib.loads(printed)["run"]["dir"] == odd
    assert "unsupported: --made_up" in messages and "Fill in model.source" in messages
    assert not any(text in printed + messages for text in ("\x1b", "hf_private"))

    _, report, messages = cli("migrate", "--devices", 2, "--output", "my run.toml", *pasted)
    assert Path("my run.toml").read_text() == printed
    assert "Not needed here" in report and "drivetrain sft 'my run.toml'" in messages
    assert cli("migrate", "--output", "my run.toml", *pasted)[0] == 2 and Path("my run.toml").read_text() == printed

    Path("two.sh").write_text("trl sft --seed 1\ntrl dpo --seed $SEED\n")
    assert "command 1 of 2" in cli("migrate", "two.sh")[2]
    assert cli("migrate", "two.sh", "--output", "two.sh", "--overwrite")[0] == 2
    assert cli("migrate", "two.sh", "--launch", 2, "--set", "SEED=5", "--output", "my run.toml", "--overwrite")[0] == 0
    assert tomllib.loads(Path("my run.toml").read_text())["train"]["seed"] == 5
    assert "goes after --" in cli("migrate", "--lr", 1)[2]
