"""Export torchvision's detectors whole, with their post-processing, and with seeded random weights.

    python -m benchmarks.detectors FOLDER [NAME...] [--images FILE...]

It needs `torch` and `torchvision`, and downloads nothing. It writes FOLDER/NAME/model.onnx and three samples,
for `benchmarks.model_trials`. Without images, the samples are smooth noise.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision

_SIDE = 320
_SMALL = {"min_size": _SIDE, "max_size": _SIDE}
DETECTORS: dict[str, dict[str, Any]] = {
    "ssdlite320_mobilenet_v3_large": {},
    "fasterrcnn_mobilenet_v3_large_320_fpn": {},
    "fasterrcnn_resnet50_fpn": _SMALL,
    "maskrcnn_resnet50_fpn": _SMALL,
}
_FEW_CLASSES = {"num_classes": 5}
_FEW_BOXES = {"rpn_pre_nms_top_n_test": 100, "rpn_post_nms_top_n_test": 40, "box_detections_per_img": 10}
_SCORING = ("cls_score", "cls_logits", "classification_head")


def export(name: str, images: torch.Tensor, folder: Path, *, is_quick: bool = False) -> None:
    torch.manual_seed(0)
    options = DETECTORS[name] | (_FEW_CLASSES if is_quick else {})
    if is_quick and "rcnn" in name:
        options |= _FEW_BOXES | {"min_size": 128, "max_size": 128}
    model = torchvision.models.get_model(name, weights=None, weights_backbone=None, **options).eval()
    _fit_to(model, images)
    outputs = ["boxes", "scores", "labels"] if name.startswith("ssd") else ["boxes", "labels", "scores"]
    outputs += ["masks"] if name.startswith("mask") else []
    (folder / "samples").mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        *(model, (images[:1],), folder / "model.onnx"),
        dynamo=False,
        opset_version=17,
        input_names=["images"],
        output_names=outputs,
        dynamic_axes={output: {0: "detections"} for output in outputs},
    )
    for index, image in enumerate(images):
        np.savez(folder / "samples" / f"{index}.npz", images=image[None].numpy())


def _fit_to(model: Any, images: torch.Tensor) -> None:
    """Untrained, activations vanish with depth and all scores tie. A detector's scores are far apart."""

    def spread(layer: Any, _: Any, result: torch.Tensor) -> torch.Tensor:
        if layer in seen:
            return result
        seen.add(layer)
        factor = wanted[layer] / result.std()
        for weight in layer.parameters():
            weight *= factor
        return result * factor

    seen: set[Any] = set()
    layers = (torch.nn.Conv2d, torch.nn.ConvTranspose2d, torch.nn.Linear)
    wanted = {
        layer: 2.0 if any(part in name for part in _SCORING) else 0.3 if "bbox" in name else 1.0
        for name, layer in model.named_modules()
        if isinstance(layer, layers)
    }
    hooks = [layer.register_forward_hook(spread) for layer in wanted]
    model(images[:1])
    for hook in hooks:
        hook.remove()


def _images(files: list[Path]) -> torch.Tensor:
    torch.manual_seed(1)
    read = [torchvision.io.decode_image(str(file), "RGB") / 255 for file in files] or torch.rand(3, 3, 20, 20)
    return torch.stack([torchvision.transforms.functional.resize(image, [_SIDE] * 2) for image in read])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(DETECTORS))
    parser.add_argument("--images", type=Path, nargs="+", default=[])
    parser.add_argument("--quick", action="store_true", help="with few classes, proposals and detections")
    arguments = parser.parse_intermixed_args()
    with torch.no_grad():
        for name in arguments.names or DETECTORS:
            export(name, _images(arguments.images), arguments.folder / name, is_quick=arguments.quick)


if __name__ == "__main__":
    main()
