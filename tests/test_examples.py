"""The examples run as a newcomer would run them, on pretrained weights that they download."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_sample_image
from web import in_chromium, in_node, run_exported

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parent.parent / "examples"


def lines_of(script, folder):
    done = subprocess.run([sys.executable, EXAMPLES / script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_the_photograph_is_of_a_palace(tmp_path):
    probability, label = lines_of("classify.py", tmp_path)[0].split()
    assert label == "palace" and float(probability.rstrip("%")) > 90


def test_the_export_for_a_browser_sees_a_palace_too(tmp_path):
    lines_of("browser.py", tmp_path)
    pixels = (load_sample_image("china.jpg")[:448:2, 96:544:2] / 255 - 0.45) / 0.225
    image = np.pad(pixels, ((5, 5), (0, 0), (0, 0)), "edge").transpose(2, 0, 1)[None]
    labels = (tmp_path / "dist/labels.txt").read_text().splitlines()
    for host in (in_node, in_chromium):
        (chances,) = run_exported(host, tmp_path / "dist", {"image": image.astype(np.float32)})[0].values()
        assert labels[chances.argmax()] == "palace"


def test_the_sentence_about_profilers_is_nearest(tmp_path):
    scores, sentences = zip(*(line.split(maxsplit=1) for line in lines_of("embed.py", tmp_path)[1:]))
    assert "profiler" in sentences[0]
    assert list(map(float, scores)) == pytest.approx([0.398, 0.102, 0.082], abs=2e-3)


def test_the_text_is_that_of_the_published_model(tmp_path):
    expected = "The best way to learn a language is to learn it from the language itself."
    assert lines_of("generate.py", tmp_path)[0] == expected
