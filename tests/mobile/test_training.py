"""A small MobileNet learns as well on the kernels as on PyTorch's operators."""

import statistics

import pytest
import torch
from torch.nn import functional as F

pytestmark = [pytest.mark.kernel, pytest.mark.gpu, pytest.mark.slow]

SEEDS, STEPS, TRAINING_IMAGES = 10, 120, 1200


def accuracy_of(model, run, images, labels, seed):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, fused=True)
    generator = torch.Generator().manual_seed(seed)
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = 0.05 * (1 - step / STEPS)
        chosen = torch.randint(TRAINING_IMAGES, (64,), generator=generator).cuda()
        with torch.autocast("cuda", torch.bfloat16):
            logits = run(images[chosen].contiguous(memory_format=torch.channels_last))
        F.cross_entropy(logits.float(), labels[chosen]).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return (
            model.eval()(images[TRAINING_IMAGES:])
            .argmax(1)
            .eq(labels[TRAINING_IMAGES:])
            .float()
            .mean()
            .item()
        )


def test_a_small_mobilenet_reaches_the_stock_accuracy(kernels):
    """On the handwritten digits of Alpaydin and Kaynak, which come with scikit-learn."""
    torchvision, datasets = map(pytest.importorskip, ("torchvision", "sklearn.datasets"))
    digits = datasets.load_digits()
    order = torch.randperm(len(digits.target))
    images = F.interpolate(torch.tensor(digits.images).float()[:, None] / 8 - 1, size=48, mode="bilinear")
    data = images.expand(-1, 3, -1, -1)[order].cuda(), torch.tensor(digits.target)[order].cuda()
    blocks, reports, found = [[1, 16, 1, 1], [4, 24, 2, 2], [4, 32, 2, 2]], [], {False: [], True: []}
    options = {"inductor": False, "report": reports.append}
    for seed in range(SEEDS):
        for ours in found:
            torch.manual_seed(seed)
            model = torchvision.models.MobileNetV2(10, inverted_residual_setting=blocks, dropout=0)
            model.to("cuda", memory_format=torch.channels_last)
            run = torch.compile(model, backend="fusedbn", dynamic=False, options=options) if ours else model
            found[ours].append(accuracy_of(model, run, *data, seed))
    print(found)
    gaps = [own - stock for own, stock in zip(found[True], found[False], strict=True)]
    assert sum("convolution after it" in site.pattern for site in reports[0].sites) >= 5
    assert statistics.mean(found[True]) > 0.95
    assert statistics.mean(gaps) >= -3 * statistics.stdev(gaps) / SEEDS**0.5, found
