"""The GPU paths, on data that this makes itself. It needs a GPU with 80 GB, and torchvision."""

import contextlib
import statistics
import time

import harness
import numpy as np
import torch
from harness import WORK, alternate, rate, report, report_ratio
from PIL import Image

import forebay as fb


def photo_folder():
    """Crops of scikit-learn's two photographs, at ImageNet's usual size."""
    from sklearn.datasets import load_sample_images

    folder, random = WORK / "gpu-photos", np.random.default_rng(0)
    for number, photograph in enumerate(load_sample_images().images * 50):
        top, left = random.integers(50), random.integers(140)
        (folder / str(number)).mkdir(parents=True, exist_ok=True)
        crop = Image.fromarray(photograph[top : top + 375, left : left + 500])
        crop.save(first := folder / f"{number}/0.jpg", quality=95)
        for copy in range(1, 120):
            first.with_stem(str(copy)).write_bytes(first.read_bytes())
    return folder


def loader():
    from torchvision import datasets, transforms

    done = WORK / "gpu-photos.fb"
    data = fb.open(done) if (done / "manifest.json").exists() else fb.pack(photo_folder(), done)
    steps = [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.PILToTensor(),
    ]
    ours = fb.Loader(data, 256, shuffle=True, transform=steps, device="cuda", workers=16)
    options = {"shuffle": True, "num_workers": 16, "pin_memory": True, "persistent_workers": True}
    images = datasets.ImageFolder(WORK / "gpu-photos", transforms.Compose(steps))
    theirs = torch.utils.data.DataLoader(images, 256, **options)
    runs = {
        name: lambda batches=batches: rate(
            lambda: (len(x.cuda(non_blocking=True)) for x, _ in batches), 2
        )
        for name, batches in (("ours", ours), ("theirs", theirs))
    }
    report_ratio(
        "images a second on the device, over DataLoader", *alternate(runs, 3).values(), least=3
    )


def offload():
    layers = [
        torch.nn.TransformerEncoderLayer(4096, 32, 16384, 0, batch_first=True) for _ in range(12)
    ]
    model, x = torch.nn.Sequential(*layers).cuda(), torch.randn(8, 1024, 4096, device="cuda")

    def step(context):
        """The seconds of a step, and the activations' bytes at the end of forward."""
        torch.cuda.synchronize()
        started, before = time.perf_counter(), torch.cuda.memory_allocated()
        with context:
            loss = model(x).mean()
        held = torch.cuda.memory_allocated() - before
        loss.backward()
        torch.cuda.synchronize()
        return time.perf_counter() - started, held

    def measure(context):
        steps = [step(context) for _ in range(3)][1:]
        return statistics.mean(seconds for seconds, _ in steps), steps[-1][1]

    plain, held = measure(contextlib.nullcontext())
    seconds, half = measure(fb.offload(int(0.48 * held)))
    report("activations held with offload, over plain", half / held, most=0.5)
    report("step time at that, over plain", seconds / plain, most=1.15)
    theirs, little = measure(torch.autograd.graph.save_on_cpu(pin_memory=True))
    seconds, _ = measure(fb.offload(max(little, held // 20)))
    report("save_on_cpu's step time over ours, at a twentieth or less", theirs / seconds, least=2)


def svm():
    random = np.random.default_rng(0)
    x = random.standard_normal((200_000, 20), np.float32)
    y = x[:, 0] * x[:, 1] + x[:, 2] > 0
    x = x @ random.standard_normal((20, 784), np.float32) / 20**0.5
    seconds, objectives = [], []
    for device in ("cpu", "cuda"):
        model = fb.svm.SVC(device=device).fit(x[:5000], y[:5000])
        started = time.perf_counter()
        objectives.append(model.fit(x, y).objective_)
        seconds.append(time.perf_counter() - started)
    report_ratio(
        "SVM, 200,000×784: the CPUs' time over the GPU's", *([s] for s in seconds), least=10
    )
    report("its objective's difference", abs(objectives[1] / objectives[0] - 1), most=1e-5)


if __name__ == "__main__":
    harness.main(loader, offload, svm)
