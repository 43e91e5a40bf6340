"""The GPU paths, on made-up data. It needs 16 GB on the GPU, torchvision and transformers."""

import contextlib
import gc
import os
import statistics
import tempfile
import time
import warnings
from functools import partial

import harness
import numpy as np
import torch
from harness import WORK, alternate, report, report_ratio, steady_rate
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
        for copy in range(1, 30):
            first.with_stem(str(copy)).write_bytes(first.read_bytes())
    return folder


def photo_pack():
    done = WORK / "gpu-photos.fb"
    return fb.open(done) if (done / "manifest.json").exists() else fb.pack(photo_folder(), done)


def recipes():
    """Each loader with device=, beside the same one whose floats are made on the host."""
    from forebay import transforms as T

    ending = [T.Normalize(0.45, 0.22), T.RandomErasing(0.25, value="random")]
    crop, mix = T.RandomResizedCrop(224), T.RandomChoice([T.MixUp(), T.CutMix()])
    sizes = T.RandomChoice([T.Resize(side) for side in (192, 224, 256)])
    cases = {
        "erasing and mixing": ([crop, *ending, mix], {}),
        "pad=": ([sizes, *ending], {"pad": 32}),
        "buckets=": (ending, {"buckets": [(192, 256), (256, 192)]}),
        "collate=": ([crop, *ending], {"collate": torch.utils.data.default_collate}),
    }

    def rate(batches):
        return steady_rate(batches, lambda batch: len(batch[0].cuda(non_blocking=True)), 1)

    for name, (steps, options) in cases.items():
        make = partial(fb.Loader, photo_pack(), 64, shuffle=True, transform=steps, **options)
        with make(device="cuda") as ours, make() as plain:
            rates = alternate({each: partial(rate, each) for each in (ours, plain)}, 3)
        title = f"{name}: images a second with device=, over .cuda() in the loop"
        report_ratio(title, rates[ours], rates[plain], least=1)


def loader():
    from torchvision import datasets, transforms

    data = photo_pack()
    steps = [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.PILToTensor(),
    ]
    workers = min(len(os.sched_getaffinity(0)), 16)
    ours, alone = (
        fb.Loader(data, 64, shuffle=True, transform=steps, device="cuda", workers=count)
        for count in (workers, 1)
    )
    options = {"shuffle": True, "pin_memory": True, "persistent_workers": True}
    images = datasets.ImageFolder(WORK / "gpu-photos", transforms.Compose(steps))
    theirs = torch.utils.data.DataLoader(images, 64, num_workers=workers, **options)

    def rate(batches):
        return steady_rate(batches, lambda batch: len(batch[0].cuda(non_blocking=True)), 2)

    rates = alternate({each: partial(rate, each) for each in (ours, theirs, alone)}, 3)
    report_ratio(
        "images a second on the device, over DataLoader", rates[ours], rates[theirs], least=3
    )
    report_ratio(f"{workers} workers over one", rates[ours], rates[alone], least=0.75 * workers)


def transformer():
    """400 million weights, and activations of about 2.5 GB."""
    torch.manual_seed(0)
    layers = (
        torch.nn.TransformerEncoderLayer(2048, 16, 8192, 0, batch_first=True) for _ in range(8)
    )
    return torch.nn.Sequential(*layers), torch.randn(2, 1024, 2048, device="cuda")


def offload():
    model, x = transformer()
    model.cuda()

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


def weights():
    def train(pool):
        """The seconds of a step, the GPU's peak bytes, and the last loss."""
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        model, x = transformer()
        model = fb.offload_weights(model[:4], pool) if pool else model[:4].cuda()
        optimizer, ends = torch.optim.AdamW(model.parameters()), []
        for _ in range(4):
            with fb.offload(pool) if pool else contextlib.nullcontext():
                loss = model(x).mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            last = loss.item()
            ends.append(time.perf_counter())
        return (ends[-1] - ends[1]) / 2, torch.cuda.max_memory_allocated(), last

    seconds, peak, loss = train(None)
    with fb.Pool("500MB", device="cuda") as pool:
        pooled = train(pool)
    report("weights in a pool: times less memory on the GPU", peak / pooled[1], least=4)
    report("step time at that, over plain", pooled[0] / seconds)
    report("its loss's difference", abs(pooled[2] - loss), most=1e-4)


def seconds_and_peak(run):
    """The seconds of a call, and the most bytes that it adds on the GPU."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    started, before = time.perf_counter(), torch.cuda.memory_allocated()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - started, torch.cuda.max_memory_allocated() - before


def disk():
    """A CPU's pool reads and writes the same file with no bus in the way."""

    def round_trip(device):
        with fb.Pool("256MB", device=device, host_memory="400MB", spill_dir=WORK) as pool:
            handles = [pool.put(torch.ones(16_000_000, device=device)) for _ in range(32)]
            pool.plan(handles)
            for handle in handles:
                with handle.read():
                    pass

    def seconds(device):
        with warnings.catch_warnings(action="ignore"):  # The shadow buffer is meant to fill.
            return seconds_and_peak(partial(round_trip, device))[0]

    WORK.mkdir(parents=True, exist_ok=True)
    times = alternate({device: partial(seconds, device) for device in ("cpu", "cuda")}, 3)
    report_ratio(
        "2 GB to disk and back: a CPU pool's time over a GPU's", *times.values(), least=0.8
    )


def tiles():
    head, x = torch.nn.Linear(1024, 50_000).cuda(), torch.randn(8192, 1024, device="cuda")
    labels = torch.randint(50_000, (8192,), device="cuda")

    def step(context):
        with torch.autocast("cuda", torch.float16), context:
            loss = torch.nn.functional.cross_entropy(head(x), labels)
        loss.backward()

    plain, ours = (
        [seconds_and_peak(partial(step, context)) for _ in range(3)][-1]
        for context in (contextlib.nullcontext(), fb.offload("1GB"))
    )
    report("logits in tiles: peak on the GPU, over the budget", ours[1] / 1e9, most=1)
    report("times less memory than plain", plain[1] / ours[1])
    report("step time at that, over plain", ours[0] / plain[0])


def trainer():
    import transformers

    from forebay import hf

    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50_000, (32, 512))]
    options = {"num_train_epochs": 1, "train_sampling_strategy": "sequential", "report_to": []}
    options |= {"per_device_train_batch_size": 4, "save_strategy": "no", "disable_tqdm": True}
    args, losses = transformers.TrainingArguments(str(WORK / "gpu-trainer"), **options), []
    args._n_gpu = 1

    def train(pool):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
        model.loss_type = "ForCausalLM"
        if pool:
            model = fb.offload_weights(model, pool)
            run = hf.Trainer(model, args, train_dataset=fb.Loader(rows, 4, device="cuda"))
        else:
            run = transformers.Trainer(model, args, train_dataset=rows)
        losses.append(run.train().training_loss)

    stock = seconds_and_peak(partial(train, None))
    with fb.Pool("1GB", device="cuda") as pool:
        ours = seconds_and_peak(partial(train, pool))
    report("GPT-2 under hf.Trainer: times less memory on the GPU", stock[1] / ours[1], least=3)
    report("its time, over the stock Trainer's", ours[0] / stock[0])
    report("its loss's difference", abs(losses[1] / losses[0] - 1), most=1e-3)


def fit():
    """Steps of a few milliseconds, where a wait in each would leave the GPU idle."""
    steps, x = 300, torch.randn(1024, 2048, device="cuda")
    batches = [(x, torch.randint(2048, (1024,), device="cuda"))] * steps
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(6))).cuda()

    def ours(optimizer):
        with tempfile.TemporaryDirectory() as folder:
            fb.fit(model, batches, optimizer=optimizer, epochs=1, output=folder)

    def plain(optimizer):
        for inputs, labels in batches:
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            optimizer.zero_grad()

    def seconds(loop):
        """The GPU's time from the end of the tenth step to the end of the last."""
        optimizer, ends = torch.optim.SGD(model.parameters(), 1e-3), []

        def note_end(*_):
            ends.append(torch.cuda.Event(enable_timing=True))
            ends[-1].record()

        optimizer.register_step_post_hook(note_end)
        loop(optimizer)
        torch.cuda.synchronize()
        return ends[9].elapsed_time(ends[-1]) / 1000

    times = alternate({loop: partial(seconds, loop) for loop in (ours, plain)}, 3)
    name = "fit's step time over that of a loop that reads no loss"
    report_ratio(name, times[ours], times[plain], most=1.03)


def svm():
    random = np.random.default_rng(0)
    x = random.standard_normal((30_000, 20), np.float32)
    y = x[:, 0] * x[:, 1] + x[:, 2] > 0
    x = x @ random.standard_normal((20, 784), np.float32) / 20**0.5
    seconds, objectives = [], []
    for device in ("cpu", "cuda"):
        model = fb.svm.SVC(device=device).fit(x[:5000], y[:5000])
        started = time.perf_counter()
        objectives.append(model.fit(x, y).objective_)
        seconds.append(time.perf_counter() - started)
    report_ratio("SVM, 30,000×784: the CPUs' time over the GPU's", *([s] for s in seconds), least=5)
    report("its objective's difference", abs(objectives[1] / objectives[0] - 1), most=1e-5)


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    harness.main(loader, recipes, offload, weights, disk, tiles, trainer, fit, svm)
