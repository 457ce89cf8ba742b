"""Decide on image files as an export's description says to, with none of this package."""

import json

import numpy as np
import torch
from PIL import Image, ImageOps


def prepare(path, how):
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode[0] in "IF":
        low, high = how["pixel_ranges"]["float" if image.mode == "F" else "integer"]
        levels = np.floor(256 * (np.asarray(image, float) - low) / (high - low))
        image = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
    image = Image.alpha_composite(Image.new("RGBA", image.size, how["background"]), image.convert("RGBA"))
    resample = Image.Resampling[how["resample"].upper()]
    image = ImageOps.fit(image.convert("RGB"), (how["width"], how["height"]), resample).convert(how["mode"])
    return np.atleast_3d(np.float32(image)).transpose(2, 0, 1) / how["divide_by"]


def decide(exported, files):
    stored = {"socrates-fast": ""}
    model = torch.export.load(exported, extra_files=stored).module()
    about = json.loads(stored["socrates-fast"])
    images = np.stack([prepare(path, about["preprocessing"]) for path in files])
    for label, confidence, accept in zip(*model(torch.from_numpy(images)), strict=True):
        answer = {"class": about["classes"][label], "confidence": confidence.item()}
        yield answer | {"decision": "accept" if accept else "abstain"}
