"""Export a pretrained ResNet-50 with a page that names what is in a photograph: python browser.py [FOLDER]"""

import json
import sys
from pathlib import Path

import to_onnx
from huggingface_hub import hf_hub_download

import tilewright as tw

REPOSITORY = "microsoft/resnet-50"
folder = Path(sys.argv[1] if sys.argv[1:] else "dist")
tw.export(to_onnx.resnet50(REPOSITORY), folder, platform="web")

labels = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())["id2label"]
(folder / "labels.txt").write_text("\n".join(labels[str(k)] for k in range(len(labels))), encoding="utf-8")
print(f"In {folder}, run `python -m http.server --bind localhost`, and open the address that it prints.")
