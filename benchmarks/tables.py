"""The tables: which methods meet which tasks, and on which seeds."""

from collections.abc import Callable
from dataclasses import dataclass

from . import catalogue
from .catalogue import CHAINS, COMPARED, DEFAULT, PARTS, PEERS, SETTINGS, SIMPLE, SINGLE_PASS, VARIANTS, WEAK
from .data import Folder, Task
from .imagenet_tasks import IMAGENET, imagenet_task
from .label_words import LABEL_WORDS, label_words_task
from .paper_tasks import GENERALISATION, OOD, full_task, ood_task, shift_task
from .pretrained_tasks import PRETRAINED
from .published_networks import NETWORKS, published_task
from .recipes import LONG_CHAINS, SHORT, Recipe
from .unseen_tasks import UNSEEN, unseen_task

FULL_SIZE = {
    "MNIST": [*catalogue.DISTILLED, *CHAINS],
    "Fashion-MNIST": [*dict.fromkeys([*catalogue.DISTILLED, *VARIANTS, *catalogue.COSTS])],
    "CIFAR-10": [*dict.fromkeys([*catalogue.ONE_NETWORK, *SINGLE_PASS])],
}
# laplace-torch takes hours to fit 1,000 classes, and GMM needs a covariance for each class
MANY_CLASS_PEERS = [name for name in PEERS if not name.startswith("laplace") and not name.endswith("GMM")]
FRESH_SEEDS = (2, 3, 4)  # of the unseen classes. The default's constants were chosen on seeds 0 and 1


@dataclass(frozen=True)
class Table:
    build: Callable[[str, Folder, Recipe, int], Task]
    methods: dict[str, list[str]]  # by task
    seeds: tuple[int, ...] = (0, 1, 2)
    recipe: Recipe | None = None  # its own, whichever the others follow


TABLES = {
    "full-size": Table(full_task, FULL_SIZE, seeds=(0,), recipe=SHORT),
    "chains": Table(ood_task, {"Fashion-MNIST": [*CHAINS]}, seeds=(0,), recipe=LONG_CHAINS),
    "wang-ji": Table(shift_task, dict.fromkeys(OOD, [*COMPARED])),
    "ablations": Table(
        ood_task, {"MNIST": [*SETTINGS, *CHAINS, *WEAK], "Fashion-MNIST": [*CHAINS], "CIFAR-10": [*SETTINGS]}
    ),
    "mai": Table(lambda name, *rest: GENERALISATION[name](*rest), dict.fromkeys(GENERALISATION, [*SINGLE_PASS])),
    "peers": Table(ood_task, dict.fromkeys(("MNIST", "Fashion-MNIST"), [*SIMPLE, *PEERS, *PARTS, "Ensemble"])),
    "published": Table(
        lambda name, folder, recipe, seed: published_task(name, folder, seed),
        dict.fromkeys(NETWORKS, [*SIMPLE, *PEERS, DEFAULT]),
        seeds=(1,),  # the rows of seed 0 guided the default's design
    ),
    "imagenet": Table(
        lambda name, folder, recipe, seed: imagenet_task(name, folder),
        dict.fromkeys(IMAGENET, [*SIMPLE, *MANY_CLASS_PEERS, DEFAULT]),
        seeds=(0,),
    ),
    "pretrained": Table(
        lambda name, folder, recipe, seed: PRETRAINED[name](folder),
        dict.fromkeys(PRETRAINED, [*SIMPLE, *PEERS, DEFAULT]),
        seeds=(0,),
    ),
    "label-words": Table(
        lambda name, folder, recipe, seed: label_words_task(name, folder),
        dict.fromkeys(LABEL_WORDS, ["Softmax", DEFAULT, "Default, vector scaling"]),
        seeds=(0,),
    ),
    "unseen": Table(
        lambda name, folder, recipe, seed: unseen_task(name, folder, seed),
        dict.fromkeys(UNSEEN, [*SIMPLE, DEFAULT]),
        seeds=FRESH_SEEDS,
    ),
}
