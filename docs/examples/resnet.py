"""Loads a ResNet-18 trained on ImageNet, and classifies images or learns new classes with a frozen trunk.

    pip install huggingface_hub pillow
    python docs/examples/resnet.py photo.jpg
    python docs/examples/resnet.py photo.jpg --fine-tune pets --save my-resnet

For --fine-tune, each class is a folder of images: pets/cat, pets/dog. --model is a name on the Hugging Face
hub, or a folder with config.json and model.safetensors, such as one that --save wrote. ImageNet's classes
are shown by number. The weights are by Ross Wightman ("ResNet strikes back", 2021; Apache 2.0 licence).
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

import adjoin as aj
from adjoin import nn, optim
from adjoin.nn import functional as F

FILES = CONFIG, WEIGHTS = "config.json", "model.safetensors"
DEPTHS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3)}


def convolution(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride=1):
        self.conv1, self.bn1 = convolution(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = convolution(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        self.downsample = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))

    def forward(self, x):
        y = F.relu(self.bn1(self.conv1(x)))
        return F.relu(self.bn2(self.conv2(y)) + self.downsample(x))


def stage(inputs, outputs, depth, stride):
    return nn.Sequential(Block(inputs, outputs, stride), *[Block(outputs, outputs) for _ in range(depth - 1)])


class ResNet(nn.Module):
    """From standardised images (batch, 3, height, width) to logits. Its members have PyTorch's names."""

    def __init__(self, depths, width, classes):
        self.conv1, self.bn1 = convolution(3, width, 7, stride=2), nn.BatchNorm2d(width)
        self.layer1 = stage(width, width, depths[0], stride=1)
        self.layer2 = stage(width, 2 * width, depths[1], stride=2)
        self.layer3 = stage(2 * width, 4 * width, depths[2], stride=2)
        self.layer4 = stage(4 * width, 8 * width, depths[3], stride=2)
        self.pool, self.fc = nn.GlobalAvgPool(), nn.Linear(8 * width, classes)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, stride=2, padding=1)
        return self.fc(self.pool(self.layer4(self.layer3(self.layer2(self.layer1(x))))))


def find(name):
    """The folder `name`, or else that of the hub's model of this name."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=list(FILES)))


def load(folder):
    """The model, on the default device, and its config."""
    config = json.loads((folder / CONFIG).read_text("utf-8"))
    if config.get("architecture") not in DEPTHS:
        raise ValueError(f"this example needs a {' or '.join(DEPTHS)}, not {config.get('architecture')}")
    with nn.zero_init():
        model = ResNet(DEPTHS[config["architecture"]], config["num_features"] // 8, config["num_classes"])
    model.load_state_dict(aj.load(folder / WEIGHTS))
    return model.eval(), config


def read_images(paths, config):
    """The middles of the images, at the size that the model was trained on: bytes (count, side, side, 3)."""
    from PIL import Image, ImageOps

    side, share = config["pretrained_cfg"]["input_size"][-1], config["pretrained_cfg"]["crop_pct"]

    def middle(path):
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file).convert("RGB")
        half, (x, y) = share * min(image.size) / 2, np.divide(image.size, 2)
        return image.resize((side, side), Image.Resampling.BICUBIC, (x - half, y - half, x + half, y + half))

    return aj.asarray(np.stack([middle(path) for path in paths]))


def read_classes(folder, config):
    """The names of the folders in `folder`, all their images, and the images' labels."""
    names = sorted(path.name for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))
    files = [sorted((folder / name).glob("[!.]*")) for name in names]
    if len(names) < 2 or not all(files):
        raise ValueError(f"{folder} must have a folder of images for each of at least two classes")
    labels = [label for label, paths in enumerate(files) for _ in paths]
    return names, read_images([path for paths in files for path in paths], config), aj.asarray(labels)


def standardised(images, config):
    mean, std = (aj.asarray(config["pretrained_cfg"][name]) for name in ("mean", "std"))
    return ((images.astype(aj.float32) / 255 - mean) / std).permute(0, 3, 1, 2)


@aj.compile
def probabilities(model, images, config):
    with aj.no_grad():
        return F.softmax(model(standardised(images, config)))


@aj.compile
def train_step(model, opt, images, labels, config, batch):
    rows = aj.random.randint(0, len(images), batch)
    chosen, mirrored = images[rows], aj.random.bernoulli(0.5, (batch, 1, 1, 1))
    x = standardised(aj.where(mirrored, aj.flip(chosen, axis=2), chosen), config)
    loss = F.cross_entropy(model(x), labels[rows], label_smoothing=0.1)
    opt.step(loss.backward())  # nothing before the last layer takes gradients, so none are computed
    return loss


def fine_tune(model, config, names, images, labels, steps, rate=3e-3, batch=32):
    """Gives the model a new last layer for the classes `names`, trains only that, and yields each loss."""
    model.requires_grad_(False).eval()  # in evaluation mode, the running statistics stay frozen too
    model.fc = nn.Linear(model.fc.in_features, len(names))
    config.update(num_classes=len(names), label_names=names)
    opt = optim.AdamW(model.fc.parameters(), lr=rate)
    for _ in range(steps):
        yield train_step(model, opt, images, labels, config, batch)


def save(model, config, folder):
    """Writes a folder that this example can load."""
    folder.mkdir(parents=True, exist_ok=True)
    aj.save(folder / WEIGHTS, model.state_dict())
    (folder / CONFIG).write_text(json.dumps(config, indent=2), "utf-8")


def run(args):
    model, config = load(find(args.model))
    if args.fine_tune:
        data = read_classes(args.fine_tune, config)
        for step, loss in enumerate(fine_tune(model, config, *data, args.steps), 1):
            if step == 1 or step % 10 == 0:
                print(f"step {step}: loss {loss:.4f}", flush=True)
    if args.save:
        save(model, config, args.save)
    names = config.get("label_names") or [f"class {i}" for i in range(config["num_classes"])]
    for path in args.images:
        (found,) = probabilities(model, read_images([path], config), config).numpy()
        print(f"{path}:", ", ".join(f"{names[i]} {found[i]:.1%}" for i in np.argsort(-found)[:3]))


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("images", type=Path, nargs="*", help="the files to classify")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="default: %(default)s")
    parser.add_argument(
        "--fine-tune", type=Path, metavar="DIR", help="first learn the classes in this folder"
    )
    parser.add_argument("--steps", type=int, default=100, help="of fine-tuning (default: 100)")
    parser.add_argument("--save", type=Path, metavar="DIR", help="write the model to this folder")
    parser.add_argument("--device", default="auto", help="such as cpu or cuda (default: the fastest)")
    parser.add_argument("--seed", type=int, default=0, help="for the new layer and the batches (default: 0)")
    args = parser.parse_args(argv)
    if not args.images and not args.fine_tune:
        parser.error("name an image to classify, or a folder to --fine-tune on")
    try:
        with aj.device(args.device, seed=args.seed):
            run(args)
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}; run `pip install huggingface_hub pillow`")
    except (OSError, ValueError, aj.DeviceError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
