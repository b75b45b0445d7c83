"""Classify a photograph with a pretrained ResNet-50: python classify.py [PHOTO]

The default is scikit-learn's sample china.jpg, by Flickr's danielbuechele, under CC BY 2.0.
"""

import json
import sys
from pathlib import Path

import numpy as np
import to_onnx
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image

import tilewright as tw

REPOSITORY = "microsoft/resnet-50"
labels = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())["id2label"]
model = tw.compile(to_onnx.resnet50(REPOSITORY))  # or tw.compile("your_model.onnx")

# As the model was trained: the middle of the picture, normalised, with channels first.
photo = Image.open(sys.argv[1]) if sys.argv[1:] else Image.fromarray(load_sample_image("china.jpg"))
middle = ImageOps.crop(ImageOps.fit(photo.convert("RGB"), (256, 256)), 16)
pixels = (np.asarray(middle) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
image = pixels.transpose(2, 0, 1)[None].astype(np.float32)

probabilities = model.run({"image": image})["probabilities"][0]
for index in np.argsort(-probabilities)[:3]:
    print(f"{probabilities[index]:6.1%}  {labels[str(index)]}")
