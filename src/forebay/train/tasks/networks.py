"""The built-in networks. AlexNet and the ResNets name their weights as torchvision does."""

from collections import OrderedDict
from functools import partial

import torch
from torch import Tensor, nn


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


def mlp(outputs: int, inputs: int, hidden: list[int]) -> nn.Module:
    layers: list[nn.Module] = []
    for width in hidden:
        layers += nn.Linear(inputs, width), nn.ReLU(True)
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


class Rescale(nn.Module):
    """Puts outputs near zero into a target's own units."""

    def __init__(self, mean: float | list[float], deviation: float | list[float]) -> None:
        super().__init__()
        self.scale: Tensor
        self.register_buffer("scale", torch.tensor([mean, deviation]).float(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x.float() * self.scale[1] + self.scale[0]


def cnn(classes: int, channels: int) -> nn.Module:
    """Five convolutions: small enough to train on a CPU, for images of any size."""
    layers: list[nn.Module] = []
    for width, stride in ((24, 2), (32, 1), (64, 2), (96, 2), (96, 1)):
        layers += _convolution(channels, width, 3, stride), nn.BatchNorm2d(width), nn.ReLU(True)
        channels = width
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * channels, classes)
    )


def alexnet(classes: int, channels: int) -> nn.Module:
    """The one-tower AlexNet (Krizhevsky, 2014), for images of 63 pixels and more."""
    features: list[nn.Module] = []
    # Width, kernel, stride, padding, and whether pooling follows.
    for width, size, stride, padding, pools in (
        (64, 11, 4, 2, True),
        (192, 5, 1, 2, True),
        (384, 3, 1, 1, False),
        (256, 3, 1, 1, False),
        (256, 3, 1, 1, True),
    ):
        features += nn.Conv2d(channels, width, size, stride, padding), nn.ReLU(True)
        features += [nn.MaxPool2d(3, 2)] if pools else []
        channels = width
    classifier: list[nn.Module] = []
    for inputs in (channels * 6 * 6, 4096):
        classifier += nn.Dropout(), nn.Linear(inputs, 4096), nn.ReLU(True)
    return nn.Sequential(
        OrderedDict(
            features=nn.Sequential(*features),
            avgpool=nn.AdaptiveAvgPool2d(6),
            flatten=nn.Flatten(),
            classifier=nn.Sequential(*classifier, nn.Linear(4096, classes)),
        )
    )


class _Residual(nn.Module):
    """Convolutions, each given as (outputs, kernel, stride), with a shortcut around them."""

    def __init__(self, inputs: int, convolutions: list[tuple[int, int, int]]) -> None:
        super().__init__()
        self._depth = len(convolutions)
        channels, reduction = inputs, 1
        for number, (outputs, size, stride) in enumerate(convolutions, start=1):
            self.add_module(f"conv{number}", _convolution(channels, outputs, size, stride))
            self.add_module(f"bn{number}", nn.BatchNorm2d(outputs))
            channels, reduction = outputs, reduction * stride
        self.downsample = nn.Sequential()
        if (channels, reduction) != (inputs, 1):
            self.downsample.extend(
                [_convolution(inputs, channels, 1, reduction), nn.BatchNorm2d(channels)]
            )

    def forward(self, x: Tensor) -> Tensor:
        branch = x
        for number in range(1, self._depth + 1):
            branch = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(branch))
            if number == self._depth:
                branch = branch + self.downsample(x)
            branch = branch.relu_()
        return branch


def _resnet(classes: int, channels: int, depths: tuple[int, ...], bottleneck: bool) -> nn.Module:
    """A residual network (He et al., 2015), with the stride in a bottleneck's 3×3 convolution."""
    layers = OrderedDict[str, nn.Module](
        conv1=_convolution(channels, 64, 7, 2),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(True),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    channels = 64
    for stage, depth in enumerate(depths):
        width, blocks = 64 << stage, []
        for block in range(depth):
            stride = 2 if stage and not block else 1
            narrow = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            convolutions = narrow if bottleneck else [(width, 3, stride), (width, 3, 1)]
            blocks.append(_Residual(channels, convolutions))
            channels = convolutions[-1][0]
        layers[f"layer{stage + 1}"] = nn.Sequential(*blocks)
    layers.update(
        avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(channels, classes)
    )
    network = nn.Sequential(layers)
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    return network


resnet18 = partial(_resnet, depths=(2, 2, 2, 2), bottleneck=False)
resnet50 = partial(_resnet, depths=(3, 4, 6, 3), bottleneck=True)
