#!/usr/bin/env bash
# Installs the last commit outside the checkout, from a wheel and from a git URL, and trains a step with each.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$root" clone
"$root/.venv/bin/python" -m build --outdir dist clone >/dev/null
rm -rf clone
"$root/.venv/bin/python" -m venv env
env/bin/pip install --quiet "$(grep '^torch==' "$root/requirements-dev.txt")"
echo '{"prompt": "Say hello.", "completion": "Hello."}' >rows.jsonl

for package in dist/*.whl "git+file://$root"; do
  env/bin/pip install --quiet "$package"
  env/bin/drivetrain sft --model.source HuggingFaceTB/SmolLM2-135M-Instruct --data.train rows.jsonl --run.dir run
  test -s run/model/model.safetensors
  env/bin/pip uninstall --quiet --yes drivetrain
  rm -rf run
  echo "ok: $package"
done
