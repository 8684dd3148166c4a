"""The shell reader, against bash itself, and on what only running a script could tell."""

import random
import shutil
import subprocess
import time

import pytest

import drivetrain
from drivetrain.commands.migrate.shell.reader import Reader
from tests.support.scripts import LAUNCH, SCRIPTS


def read(script, **given):
    reader = Reader(given, lambda words: words[0] == "show")
    reader.read(script, "test.sh")
    return [call.words[1:] for call in reader.calls]


def run_by_bash(script):
    if not shutil.which("bash"):
        pytest.skip("there is no bash")
    show = """show() { for word in "$@"; do printf '%s\\1' "$word"; done; printf '\\2'; }\n"""
    printed = subprocess.run(["bash", "-c", show + script], capture_output=True, text=True, env={}, check=True).stdout
    return [call.split("\1")[:-1] for call in printed.split("\2")[:-1]]


@pytest.mark.parametrize("script", SCRIPTS)
def test_words_are_those_of_bash(script):
    assert read(script) == run_by_bash(script) != []


def test_arithmetic_is_that_of_bash():
    rng = random.Random(0)

    def term(depth):
        if not depth:
            return rng.choice(["a", "$b", str(rng.randint(1, 99)), "-3", "4611686018427387904"])
        sign = rng.choice(["+", "-", "*", "<", "==", "&&", "||", "&", "^", "/ 7 +", "% 5 -", "? 2 :", ">> 1 |"])
        return rng.choice(["{} {} {}", "({} {} {})"]).format(term(depth - 1), sign, term(rng.randrange(depth)))

    script = "a=6; b=11; show " + " ".join(f"$(( {term(3)} ))" for _ in range(150))
    assert read(script) == run_by_bash(script)


def outcomes(script, **variables):
    result = drivetrain.migrate(command=script + LAUNCH, devices=1, variables=variables)
    return {each.name: (each.outcome, each.value) for each in result.settings if each.given}, " ".join(result.actions)


def test_nothing_is_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = 'touch a; N=$(touch b; nproc); echo x > c; `touch d`; eval "touch e"; MORE="--max_steps $((N * 2))"'
    found, actions = outcomes(script)
    assert found["--max_steps"] == ("unread", "$N") and "--set N=VALUE" in actions and "Fill in train.steps" in actions
    assert list(tmp_path.iterdir()) == []
    assert outcomes(script, N="4")[0]["--max_steps"] == ("carried", "8")
    assert "sets N itself" in outcomes("N=2", N="4")[1]


def test_unset_variables_are_named_and_never_taken_from_the_environment(monkeypatch):
    monkeypatch.setenv("RATE", "1")
    script = 'if [ -z "$SEED" ]; then SEED=3; fi; MORE="--learning_rate $RATE --seed $SEED --max_steps ${1:-9} $EXTRA"'
    found, actions = outcomes(script)
    assert found["--learning_rate"] == ("unread", "$RATE") and found["argument"] == ("unread", "$EXTRA")
    assert (found["--seed"], found["--max_steps"]) == (("carried", "3"), ("carried", "9"))
    assert "Taken as unset: $SEED, $1" in actions
    assert outcomes(script, **{"1": "5"})[0]["--max_steps"] == ("carried", "5")
    assert outcomes(script, **{"2": "5"})[0]["--max_steps"] == ("carried", "9")


@pytest.mark.parametrize(
    "script",
    [
        'MORE="--seed 3"; S=1; if [ -f x ]; then S=2; fi; MORE+=" --max_steps $S"',
        'case $SIZE in a) S=1;; b) S=2;; *) exit 1;; esac; MORE="--seed 3 --max_steps $S"',
        'S=1; for f in *.bin; do S=$((S + 1)); done; MORE="--seed 3 --max_steps $S"',
        'S=1; grep -q x y && S=2; MORE="--seed 3 --max_steps $S"',
        'S=<Specify a number>; MORE="--seed 3 --max_steps $S"',
        'read S; MORE="--seed 3 --max_steps $S"',
    ],
)
def test_an_undecided_test_makes_only_what_it_changes_unknown(script):
    found, _ = outcomes(script)
    assert (found["--seed"], found["--max_steps"]) == (("carried", "3"), ("unread", "$S"))
    assert outcomes(script, S="7")[0]["--max_steps"][0] == "carried"


def test_options_before_an_undecided_test_stay_and_a_guard_changes_nothing():
    found, actions = outcomes('A=(--seed 3 --max_steps 4); [ -d x ] || exit 1; [ -f y ] && A+=(--bf16); MORE="${A[@]}"')
    assert found["--max_steps"] == ("carried", "4") and found["argument"] == ("unread", "$A")
    assert "$A: decided at command:1" in actions


def test_other_scripts_are_followed_or_reported(tmp_path):
    (tmp_path / "env.sh").write_text("STEPS=12\n")
    (tmp_path / "inner.sh").write_text(
        'source "$(dirname "$0")/env.sh"\n. gone.sh\ntrl sft --max_steps $STEPS --seed $1\n'
    )
    (tmp_path / "job.sh").write_text("#SBATCH -N 2\n#SBATCH --ntasks-per-node=4\nsrun bash inner.sh $SLURM_NNODES\n")
    result = drivetrain.migrate(tmp_path / "job.sh")
    assert all(line in result.toml for line in ("steps = 12\n", "seed = 2\n", "workers = 8 "))
    assert any("gone.sh was not found" in item for item in result.actions)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("A=xx\n" + "A=$A$A\n" * 60, "expands to"),
        ("A=(x y)\n" + 'A=("${A[@]}" "${A[@]}")\n' * 60, "expands to"),
        ("for i in {1..999999999}; do :; done", "steps"),
        ("i=0; while true; do i=$((i + 1)); done", "steps"),
        ("f() { f; }; f", "nested too deeply"),
        ("echo " + "$(" * 5000, "nested too deeply"),
        ("A=A; echo $((A))", "nested too deeply"),
        ("\nA='x\n", "command:2: a quote"),
        ("if true; then\n  A=1\n", "expected fi"),
        ("echo hello", "found no command"),
    ],
    ids=lambda value: value[:20],
)
def test_broken_and_runaway_scripts_are_refused_quickly(script, message):
    start = time.process_time()
    with pytest.raises(drivetrain.InputError, match=message):
        drivetrain.migrate(command=script)
    assert time.process_time() - start < 5
