"""Names what a picture shows, with a stock image classifier on the GPU."""

import argparse

import torch
from _report import report
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModelForImageClassification

import torch_webgpu_ops as wg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("picture", help="a JPEG, a PNG or another file that Pillow reads")
parser.add_argument("--model", default="microsoft/resnet-50", help="a hub name or a folder")
args = parser.parse_args()

wg.register_device()
picture = ImageOps.exif_transpose(Image.open(args.picture)).convert("RGB")
batch = AutoImageProcessor.from_pretrained(args.model)(picture, return_tensors="pt")
model = AutoModelForImageClassification.from_pretrained(args.model)

with torch.no_grad(), wg.trace() as calls:
    stock = model(**batch).logits[0].softmax(0)
    compiled = torch.compile(model.to("webgpu"), backend="webgpu")
    chances = compiled(**batch.to("webgpu")).logits[0].softmax(0).cpu()

for label in chances.argsort(descending=True)[:3].tolist():
    print(f"{chances[label]:6.1%}  {model.config.id2label[label]}")
report(calls, float((chances - stock).abs().max()))
