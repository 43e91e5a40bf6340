"""A plain training loop in the manner of PyTorch's ImageNet example: python imagenet_loop.py DIR

Two lines make it load with forebay. They were:

    dataset = datasets.ImageFolder(folder, transform)
    loader = torch.utils.data.DataLoader(dataset, batch_size=64, shuffle=True, num_workers=4)
"""

import sys

import torch
from torchvision import models, transforms

import forebay as fb

if __name__ == "__main__":
    folder = sys.argv[1]
    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(64),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225]),
        ]
    )
    dataset = fb.pack(folder, "train.fb")
    loader = fb.Loader(dataset, batch_size=64, shuffle=True, transform=transform)

    model = models.resnet18(num_classes=len(dataset.classes))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for step, (images, target) in enumerate(loader, start=1):
            loss = torch.nn.functional.cross_entropy(model(images), target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(f"epoch {epoch} [{step}/{len(loader)}] loss {loss.item():.3f}")
