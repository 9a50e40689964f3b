"""Wrap an ImageNet ResNet-18 as it is, with no labels. Needs timm and the extra "report", and downloads 47 MB.

Familiar inputs are crops of one of scikit-learn's two sample photographs. Use your own images in their place.

python examples/pretrained_image.py
"""

from pathlib import Path

import matplotlib.pyplot as plt
import timm
import torch
from scipy.stats import entropy
from sklearn.datasets import load_digits, load_sample_image
from sklearn.metrics import roc_auc_score
from torchvision.transforms import v2

from posthocdir import DirichletDistiller

SIZE = 64
torch.manual_seed(0)
model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
normalise = v2.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])


def crops(name: str, count: int) -> torch.Tensor:
    photo = torch.tensor(load_sample_image(name)).permute(2, 0, 1) / 255
    crop = v2.RandomResizedCrop(SIZE, scale=(0.05, 0.5))
    return torch.stack([crop(photo) for _ in range(count)])


train, validation, test = crops("china.jpg", 384).split([256, 64, 64])
uq = DirichletDistiller(random_state=0).fit(model, normalise(train), validation=normalise(validation))
print(uq.model_info_)

digits = torch.tensor(load_digits().images[:64, None] / 16).float().expand(-1, 3, -1, -1)
sets = {
    "familiar": test,
    "another photograph": crops("flower.jpg", 64),
    "handwritten digits": v2.Resize(SIZE)(digits),
    "familiar, with noise": (test + 0.1 * torch.randn_like(test)).clamp(0, 1),
}
results = {name: uq.predict_uncertainty(normalise(images)) for name, images in sets.items()}
with torch.no_grad():
    entropies = {name: entropy(model(normalise(images)).softmax(1), axis=1) for name, images in sets.items()}
print(f"Flagged among familiar crops: {results['familiar'].is_ood.mean():.0%}")
for name in list(sets)[1:]:
    is_other = [False] * len(test) + [True] * len(sets[name])
    ours = roc_auc_score(is_other, [*results["familiar"].score, *results[name].score])
    softmax = roc_auc_score(is_other, [*entropies["familiar"], *entropies[name]])
    print(f"  {name}: {results[name].is_ood.mean():.0%} flagged, AUROC {ours:.3f} (softmax entropy {softmax:.3f})")

figure = plt.figure(figsize=(9, 6.4), layout="constrained")
for strip, (name, result) in zip(figure.subfigures(len(sets)), results.items(), strict=True):
    strip.suptitle(f"{name.capitalize()}: epistemic uncertainty, red if flagged")
    for row, axis in enumerate(strip.subplots(1, 8)):
        axis.imshow(sets[name][row].permute(1, 2, 0).clamp(0, 1))
        axis.set(xticks=[], yticks=[])
        axis.set_xlabel(f"{result.epistemic[row]:.2g}", color="firebrick" if result.is_ood[row] else "black")
Path("output").mkdir(exist_ok=True)
figure.savefig("output/pretrained-image.png", dpi=120)
print("Saved output/pretrained-image.png")
