"""Train a classifier on seven digits, wrap it, and catch the three that it never saw. Needs the extra "report".

python examples/digits.py
"""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from scipy.stats import entropy
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from posthocdir import DirichletDistiller

torch.manual_seed(0)
digits = load_digits()
x, y = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
known, unseen = TensorDataset(x[y < 7], y[y < 7]), x[y >= 7]
train, validation, test = random_split(known, [0.55, 0.2, 0.25])
train_loader = DataLoader(train, batch_size=64, shuffle=True)

# An ordinary classifier, trained the ordinary way
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 7))
optimiser = torch.optim.Adam(model.parameters(), 3e-3)
for _ in range(30):
    for inputs, labels in train_loader:
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimiser.step()

# Wrap it, and ask
uq = DirichletDistiller(random_state=0).fit(model, train_loader, validation=validation)
familiar, labels = test[:]
inputs = torch.cat([familiar, unseen])
is_unseen = torch.arange(len(inputs)).numpy() >= len(familiar)
result = uq.predict_uncertainty(inputs)

softmax_entropy = entropy(model(inputs).softmax(1).detach(), axis=1)
print(f"Accuracy on the digits 0 to 6: {uq.score(familiar, labels):.1%}")
print("AUROC for telling the unseen 7, 8 and 9 from them")
print(f"  softmax entropy  {roc_auc_score(is_unseen, softmax_entropy):.3f}")
print(f"  posthocdir       {uq.score_ood(familiar, unseen).auroc:.3f}")
print(f"Flagged: {result.is_ood[is_unseen].mean():.0%} of unseen, {result.is_ood[~is_unseen].mean():.0%} of familiar")

order = result.score.argsort()
figure = plt.figure(figsize=(10, 3.4), layout="constrained")
ends = {"Least uncertain": order[:10], "Most uncertain": order[::-1][:10]}
for strip, (title, rows) in zip(figure.subfigures(2), ends.items(), strict=True):
    strip.suptitle(title)
    for axis, row in zip(strip.subplots(1, 10), rows, strict=True):
        axis.imshow(inputs[row].view(8, 8).numpy(), cmap="gray_r")
        axis.set(xticks=[], yticks=[])
        caption = f"read as {result.label[row]}\n{'unseen' if is_unseen[row] else 'known'} class"
        axis.set_xlabel(caption, color="firebrick" if is_unseen[row] else "black", fontsize=9)
Path("output").mkdir(exist_ok=True)
figure.savefig("output/digits.png", dpi=120)
print("Saved output/digits.png")
