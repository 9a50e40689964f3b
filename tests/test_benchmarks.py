"""The benchmarks on tiny synthetic data, and the committed pages against the committed JSON."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from benchmarks import __main__ as command
from benchmarks import ablation, catalogue, convert, render
from benchmarks.blocks import BLOCKS, unseen_scores
from benchmarks.data import Folder
from benchmarks.features import last_layer_task
from benchmarks.figures import Figures, Place, published
from benchmarks.markdown import grid
from benchmarks.networks import fit_weights
from benchmarks.paper_tasks import FILES, GENERALISATION, full_task, heart_task, ood_task, pacs_task
from benchmarks.recipes import RECIPES, Recipe
from benchmarks.store import RESULTS, Store
from benchmarks.tables import TABLES
from posthocdir.ood import constants

TINY = Recipe("tiny", False, 200, 30, 20, 1, grey_epochs=3, colour_epochs=1, tuning_epochs=1)
GREY = ("mnist", "fashion-mnist", "omniglot", "kmnist", "emnist-letters", "usps")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Noise with a bright row at the class's index. A PACS image holds its domain's index in its last pixel."""
    path, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)

    def images(shape):
        x, y = rng.integers(0, 100, (200, *shape), dtype=np.uint8), np.arange(200) % 3
        x[np.arange(200), :, 5 * y + 4] = 255
        return {"x": x, "y": y}

    for name in FILES.values():
        for part in ("train", "test"):
            np.savez(path / f"{name}-{part}.npz", **images((1, 28, 28) if name in GREY else (3, 32, 32)))
    pacs = images((3, 32, 32))
    pacs["x"][:, -1, -1, -1] = domain = np.arange(200) // 50
    np.savez(path / "pacs.npz", **pacs, domain=domain, domains=["art_painting", "cartoon", "photo", "sketch"])
    heart = {"id": range(200), "dataset": ["Cleveland", "Hungary"] * 100, "HeartDisease": rng.integers(0, 3, 200)}
    heart |= {"chol": rng.integers(0, 5, 200), "age": [50.0, 90.0, 54.0, None] * 50}
    heart |= {"fbs": rng.choice([True, False, None], 200), "cp": rng.choice(["a", "b"], 200)}
    pd.DataFrame(heart).to_csv(path / "heart-disease.csv", index=False)
    return Folder(path)


@pytest.fixture
def run(folder, tmp_path, monkeypatch):
    monkeypatch.setitem(RECIPES, "tiny", TINY)

    def run(table, only, *more):
        options = ["--recipe", "tiny", "--output", str(tmp_path), "--only", only, "--seeds", "0", *more]
        status = command.main([str(folder.path), table, *options])
        return status, json.loads((tmp_path / f"{table}.json").read_bytes())

    return run


def test_a_run_records_its_setting_and_resumes(run, capsys):
    status, first = run("wang-ji", "^MNIST/Softmax")
    assert status == 0
    assert Recipe(**first["recipe"]) == TINY
    assert first["environments"][0]["torch"] and first["environments"][0]["processor"]
    assert first["tasks"]["MNIST"]["0"]["rows"]["train"] == 180
    assert len(first["cells"][0]["shifted"]) == 9
    assert first["cells"][0]["ood"]["KMNIST"]["auroc_margin"] == pytest.approx(1.96 * (61 / 12 / 900) ** 0.5, rel=0.25)
    capsys.readouterr()
    _, second = run("wang-ji", "^MNIST/(Softmax|KNN)")
    assert "Softmax" not in capsys.readouterr().out
    assert second["cells"][0] == first["cells"][0] and len(second["cells"]) == 2
    _, third = run("wang-ji", "^MNIST/Softmax", "--redo")
    assert [cell["method"] for cell in third["cells"]] == ["KNN", "Softmax"]
    assert third["cells"][1]["ood"] == first["cells"][0]["ood"]


def test_a_failure_is_recorded_shown_and_tried_again(run, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setitem(catalogue.METHODS, "KNN", lambda bench: 1 / 0)
        status, content = run("wang-ji", "^MNIST/(KNN|DDU)")
    assert status == 1
    assert ["failed" in cell for cell in content["cells"]] == [True, False]
    assert "| KNN | failed |" in BLOCKS["grey auroc"](tmp_path)
    assert "ZeroDivisionError" in BLOCKS["grey auroc"](tmp_path)
    assert run("wang-ji", "^MNIST/(KNN|DDU)")[0] == 0


def test_bad_arguments_are_refused(folder, tmp_path, capsys):
    Store(tmp_path / "mai.json", TINY).add("MNIST", "Softmax", 0, {}, None)
    for arguments, message in [
        ([folder.path, "table-one"], "no table"),
        ([tmp_path / "absent"], "not a folder"),
        ([folder.path, "mai", "--output", tmp_path], "holds the recipe"),
    ]:
        with pytest.raises(SystemExit):
            command.main([*map(str, arguments)])
        assert message in capsys.readouterr().err


def test_peers_and_the_default_run(run):
    status, content = run("peers", "^Fashion-MNIST/(?!Default,)")
    assert status == 0
    cells = {cell["method"]: cell for cell in content["cells"]}
    assert cells["pytorch-ood KNN"]["test"]["accuracy"] == cells["Default"]["test"]["accuracy"]


def test_the_ablation_changes_what_it_names_and_leaves_the_constants(folder):
    before, lab = dict(vars(constants)), ablation.Laboratory(ood_task("MNIST", folder, TINY, 0))
    names = ("Default", "Without `prototypes`", "With hinges")
    usual, without, hinged = (lab.head(ablation.VARIANTS[name]) for name in names)
    weights = [dict(zip(head.weighing.names, head.weighing.weights[:, 0], strict=True)) for head in (usual, without)]
    assert weights[1]["prototypes"] < 1e-6 < 0.05 < weights[0]["prototypes"] and vars(constants) == before
    assert not torch.equal(usual(lab.test)["score"], hinged(lab.test)["score"])
    assert set(lab.figures(ablation.VARIANTS["Default"])["auroc"]) == {"Omniglot", "KMNIST", "Fashion-MNIST"}


def test_the_papers_recipe_runs(folder):
    recipe = replace(RECIPES["paper"], training_rows=60, test_rows=10, grey_epochs=1, tuning_epochs=1, chain_epochs=2)
    bench = catalogue.Bench(ood_task("MNIST", folder, recipe, 0), recipe, 0)
    assert next(bench.task.model.parameters()).shape[0] == 32
    assert bench.fitted("PriorNet").from_scratch
    assert bench.fitted("Dir-SGLD").teacher_.burn_in == 2
    assert bench.fitted("Dir-SGLD").student.link == "plain_exp"
    laplace = catalogue.METHODS["Laplace"](bench)
    assert (laplace.curvature, laplace.max_rows) == ("full", 20_000)
    colour = GENERALISATION["PatchCamelyon"](folder, replace(recipe, training_rows=10, colour_epochs=4), 0)
    assert hasattr(colour.model, "layer4")


def test_the_papers_networks_keep_their_best_epoch():
    x, right = torch.randn(256, 2), []
    y = (x[:, 0] > 0).long()
    for labels in (y, 1 - y):  # held-out rows that reward training, and that punish it
        model = torch.nn.Linear(2, 2)
        model.weight.data, model.bias.data = torch.tensor([[0.0, 0.5], [0.0, -0.5]]), torch.zeros(2)
        right.append((fit_weights(model, x, y, 30, (x, labels))(x).argmax(1) == y).float().mean())
    assert right[0] > 0.9 and right[1] < 0.6


def test_a_published_network_is_shifted_by_deviation_and_by_severity(folder, monkeypatch):
    monkeypatch.setattr("benchmarks.paper_tasks.load", lambda name, folder: None)
    task = full_task("CIFAR-10", folder, TINY, 0)
    clean, noisy = task.test[0][:20], task.shifted["0.05"][0]
    assert float((noisy - clean)[(clean - 0.3).abs() < 0.1].std()) == pytest.approx(0.05, rel=0.05)
    assert len(torch.cat([task.validation[0], task.test[0]]).unique(dim=0)) == 200
    sizes = {name: len(y) for name, (_, y) in task.shifted.items() if not name.startswith("0")}
    assert sizes == {**{f"severity {level}": 16 for level in range(1, 6)}, "corrupted": 80}


def test_only_training_and_validation_rows_reach_fit(folder, monkeypatch):
    class Spy:
        def fit(self, *arguments, **keywords):
            return arguments, keywords

    monkeypatch.setitem(catalogue.METHODS, "Spy", lambda bench: Spy())
    task = ood_task("MNIST", folder, TINY, 0)
    (model, data), keywords = catalogue.Bench(task, TINY, 0).fitted("Spy")
    assert model is task.model and data is task.train and keywords.pop("validation") is task.validation and not keywords
    rows = torch.cat([task.train[0], task.validation[0], task.test[0], *task.ood.values()])
    assert len(rows.unique(dim=0)) == len(rows)


def test_the_last_layer_gives_the_models_logits(folder):
    task = ood_task("MNIST", folder, TINY, 0)
    reduced = last_layer_task(task)
    torch.testing.assert_close(reduced.model(reduced.test[0]), task.model(task.test[0]))


def test_domains_stay_apart(folder):
    pacs = pacs_task(folder, TINY, 1)
    marks = {name: (255 * x[:, -1, -1, -1]).round().unique().tolist() for name, (x, _) in pacs.shifted.items()}
    assert marks == {"art painting": [0], "cartoon": [1], "sketch": [3]}
    assert (255 * pacs.train[0][:, -1, -1, -1]).round().unique().tolist() == [2]
    heart = heart_task(folder, TINY, 0)
    assert list(heart.shifted) == ["Hungary"] and heart.shifted["Hungary"][0].isfinite().all()
    torch.testing.assert_close(heart.train[0][:, :2].mean(0), torch.zeros(2))  # scaled by the training rows alone


def test_a_grid_shows_mean_spread_best_and_paper(tmp_path):
    store = Store(tmp_path / "wang-ji.json", TINY)
    for method, seed, auroc in [("DUQ", 0, 0.9), ("DUQ", 1, 0.8), ("KNN", 0, 0.7)]:
        store.add("MNIST", method, seed, {"ood": {"KMNIST": {"auroc": auroc}}}, None)
    store.add("MNIST", "KNN", 0, {"ood": {"KMNIST": {"auroc": 0.7, "auroc_margin": 0.012}}}, None)
    columns = {"K": [Place("MNIST", "ood/KMNIST/auroc")]}
    text = grid(Figures.read(tmp_path, "wang-ji"), ["DUQ", "KNN", "DDU"], columns, "Wang and Ji")
    assert "| DUQ | **85.0** ±7.1 (98.7) |\n| KNN | 70.0 ±1.2 |\n| DDU | – |\n\n1 to 2 seeds." in text


def test_the_best_simple_score_is_chosen_at_each_seed(tmp_path):
    store = Store(tmp_path / "unseen.json", TINY)
    for seed, values in enumerate([(0.9, 0.5, 0.5, 0.6, 0.8), (0.5, 0.7, 0.5, 0.6, 0.8), (1.0, 1.0, 1.0)]):
        for method, auroc in zip([*catalogue.SIMPLE, "Default"], values, strict=False):
            store.add("Digits, MLP", method, seed, {"ood": {"unseen classes": {"auroc": auroc}}}, None)
    assert unseen_scores(tmp_path, (0, 1, 2))["Digits, MLP"] == pytest.approx([70, 60, 50, 60, 80, 80])


def test_every_published_figure_has_a_cell_to_stand_beside():
    cells = {(task, method) for table in TABLES.values() for task, names in table.methods.items() for method in names}
    for paper in ("Wang and Ji", "Mai et al."):
        assert {(place.task, method) for method, place in published(paper)} <= cells


def test_the_performance_page_renders_without_speed_figures(tmp_path):
    page = render.rendered((render.DOCS / "performance.md").read_text("utf-8"), tmp_path)
    assert "Not measured." in page and "Small CNN, 10" not in page


def test_the_committed_pages_match_the_json():
    texts = [page.read_text("utf-8") for page in render.pages()]
    assert sorted(name for text in texts for name in render.MARKED.findall(text)) == sorted(BLOCKS)
    for text in texts:
        assert render.rendered(text) == text, "Run python -m benchmarks.render."
    for name, table in TABLES.items():
        Store(RESULTS / f"{name}.json", table.recipe or RECIPES["small"])  # refuses another recipe's file


def test_the_renderer_keeps_prose_and_draws_every_plot(tmp_path):
    (tmp_path / "images").mkdir()
    page = tmp_path / "results.md"
    page.write_text("Before\n<!-- generated: peers -->\nstale\n<!-- end -->\nAfter\n", "utf-8")
    render.main(["--docs", str(tmp_path)])
    text = page.read_text("utf-8")
    assert text.startswith("Before") and text.endswith("After\n") and "stale" not in text and "| Default |" in text
    drawn = {path.name: np.asarray(Image.open(path).convert("L")) for path in (tmp_path / "images").iterdir()}
    assert set(drawn) == {path.name for path in (render.DOCS / "images").glob("results-*.png")} != set()
    assert all((pixels < 250).mean() > 0.02 for pixels in drawn.values())  # ink


def test_the_converter_frames_and_turns_images(tmp_path, monkeypatch):
    pixels = np.zeros((28, 28), np.uint8)
    pixels[0, 5] = 255
    fakes = {"EMNIST": Image.fromarray(pixels), "USPS": Image.new("L", (16, 16), 255)}
    fakes["Omniglot"] = Image.new("L", (105, 105), 255)
    for name, image in fakes.items():
        monkeypatch.setattr(convert.datasets, name, lambda root, image=image, **_: [(image, 2), (image, 1)])
    for place in ("photo/dog", "photo/horse", "sketch/dog", "sketch/horse"):
        (tmp_path / "PACS" / place).mkdir(parents=True)
        Image.new("RGB", (50, 50), "red").save(tmp_path / "PACS" / place / "a.png")
    convert.main([str(tmp_path), str(tmp_path / "data"), "emnist-letters-test", "usps-test", "omniglot-test", "pacs"])
    letters, usps, omniglot, pacs = (dict(np.load(next(tmp_path.glob(f"data/{start}*")))) for start in "euop")
    assert letters["x"][0, 0, 5, 0] == 255 and letters["y"].tolist() == [1, 0]
    assert usps["x"].shape == omniglot["x"].shape == (2, 1, 28, 28)
    assert usps["x"][0, 0, 4:24, 4:24].min() == 255 and usps["x"][0].sum() == 255 * 400 and not omniglot["x"].any()
    assert pacs["x"].shape == (4, 3, 32, 32) and pacs["x"][0, :, 0, 0].tolist() == [255, 0, 0]
    assert pacs["domains"][pacs["domain"]].tolist() == ["photo", "photo", "sketch", "sketch"]
    assert pacs["y"].tolist() == [0, 1, 0, 1]
