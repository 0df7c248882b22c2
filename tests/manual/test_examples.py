"""The scripts under examples/, as a newcomer runs them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


def test_the_training_script_learns():
    environment = os.environ | {"FUSETRACE_CHECK": "0", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, ROOT / "examples/train.py", "--explain"]
    run = subprocess.run(command, env=environment, text=True, capture_output=True, check=False)
    assert run.returncode == 0, run.stderr
    assert "XLA runs" not in run.stderr
    assert int(re.search(r"is (\d+) kernels", run.stdout)[1]) > 0
    assert "train.py:" in run.stdout, "the explanation cites the script's lines"
    assert float(re.search(r"new points: ([\d.]+)%", run.stdout)[1]) > 95


def write_a_tiny_llama(folder):
    safetensors, tokenizers = pytest.importorskip("safetensors.numpy"), pytest.importorskip("tokenizers", "1")
    letters = dict(zip(" abcdefghijklmnopqrstuvwxyz?", range(28), strict=True))
    tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="?")).save(str(folder / "tokenizer.json"))
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = sizes | {"model_type": "llama", "tie_word_embeddings": True, "rope_theta": 1e4, "rms_norm_eps": 1e-5}
    (folder / "config.json").write_text(json.dumps(config))
    layer = {f"self_attn.{each}_proj": (8 if each in "kv" else 16, 16) for each in "qkvo"}
    layer |= {"mlp.gate_proj": (32, 16), "mlp.up_proj": (32, 16), "mlp.down_proj": (16, 32)}
    layer |= {"input_layernorm": (16,), "post_attention_layernorm": (16,)}
    shapes = {f"layers.{number}.{part}": shape for number in range(2) for part, shape in layer.items()}
    shapes |= {"embed_tokens": (28, 16), "norm": (16,)}
    random = np.random.default_rng(0).standard_normal
    weights = {
        f"model.{name}.weight": random(shape, np.float32) / 4 + (len(shape) == 1) for name, shape in shapes.items()
    }
    safetensors.save_file(weights, folder / "model.safetensors")


@pytest.mark.slow
def test_the_language_model_writes_and_learns_alike_under_both_compilers(tmp_path):
    write_a_tiny_llama(tmp_path)
    options = ["--model", tmp_path, "--tokens=3", "--steps=5", "--batch=1", "--length=15", "--rate=0.004"]
    command = [sys.executable, ROOT / "examples/language_model.py", *options]
    environment = os.environ | {"FUSETRACE_CHECK": "0", "PYTHONPATH": str(ROOT)}
    run = subprocess.run(command, env=environment, text=True, capture_output=True, check=False)
    assert run.returncode == 0, run.stderr
    assert "XLA runs" not in run.stderr
    assert len(set(re.findall("before: (.*)", run.stdout))) == 1
    theirs, ours = np.array(re.findall(r"loss from ([\d.]+) to ([\d.]+)", run.stdout), float)
    np.testing.assert_allclose(ours, theirs, rtol=0.02)
    assert ours[1] < 0.9 * ours[0]
