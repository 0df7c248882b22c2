"""The scripts under examples/, as a newcomer runs them."""

import os
import re
import subprocess
import sys
from pathlib import Path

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
