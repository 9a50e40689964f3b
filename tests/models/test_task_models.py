"""The segmenters, taggers, graph networks and multi-label models that users bring, and their batches."""

import numpy as np
import pytest
import torch
from problems import assert_same
from task_problems import WORDS, default_for, findings, problem, scenes, sentences
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from posthocdir import DirichletDistiller, HeadStudent, Laplace
from posthocdir.methods import KNN, Mahalanobis, Softmax

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore:.*(at chance|held-out rows? set|memorised)"),
]


def quick(task, **settings):
    return DirichletDistiller(
        Laplace(n_samples=8), student=HeadStudent(epochs=1, max_rows=512), task=task, random_state=0, **settings
    )


class Then(nn.Module):
    def __init__(self, model, after):
        super().__init__()
        self.model, self.after = model, after

    def forward(self, x):
        return self.after(self.model(x))


def torchvision_model():
    models = pytest.importorskip("torchvision.models")
    head = models.segmentation.fcn.FCNHead
    layers = {
        "conv1": nn.Conv2d(3, 8, 3, 2, 1),
        "layer3": nn.Conv2d(8, 16, 3, 2, 1),
        "layer4": nn.Conv2d(16, 32, 3, 2, 1),
    }
    backbone = models._utils.IntermediateLayerGetter(nn.ModuleDict(layers), {"layer3": "aux", "layer4": "out"})
    return models.segmentation.FCN(backbone, head(32, 3), head(16, 3)), "classifier.4", lambda out: out["out"]


def transformers_model():
    library = pytest.importorskip("transformers")
    sizes = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 12}
    model = library.SegformerForSemanticSegmentation(library.SegformerConfig(num_labels=3, **sizes))
    return model, "decode_head.classifier", lambda out: out.logits


@pytest.mark.parametrize("build", [torchvision_model, transformers_model])
def test_library_segmenters_work_as_they_are(build):
    (model, head, logits), (x, y) = build(), scenes(12, (32, 48))
    uq = quick("pixels").fit(model.eval(), (x, y.masked_fill(y < 0, 255).byte()), validation=(x + 0.1, y))
    info, result = uq.model_info_, uq.predict_uncertainty(x := scenes(2, (64, 32))[0])
    assert (info.head, info.linear_head) == (head, True) and info.support_layers
    np.testing.assert_array_equal(result.label, logits(model(x)).argmax(1))


def test_volumes_with_one_logit_and_float_masks():
    model = nn.Sequential(nn.Conv3d(1, 6, 3, padding=1), nn.ReLU(), nn.Conv3d(6, 1, 1))
    x = torch.randn(12, 1, 4, 6, 8)
    uq = quick("pixels").fit(model, [(row, (row > 0).float()) for row in x])
    result = uq.predict_uncertainty(x := torch.randn(2, 1, 6, 6, 4))
    np.testing.assert_allclose(result.probs[..., 1], model(x)[:, 0].sigmoid().detach(), atol=0.01)
    assert "unfamiliarity" in uq.report((x, x > 0), n_resamples=0).to_html()


def test_images_of_different_sizes_are_padded_and_large_ones_answered_in_pieces(monkeypatch):
    uq, small, large = default_for("pixels"), scenes(2, (16, 12))[0], scenes(3, (40, 64))[0]
    together, alone = uq.predict_uncertainty([small, large]), uq.predict_uncertainty(small)
    assert together.mask.shape == (5, 40, 64) and together.mask.sum((1, 2)).tolist() == [192] * 2 + [2560] * 3
    np.testing.assert_array_equal(together.alpha[:2, :16, :12], alone.alpha)
    assert not together.position_is_ood[~together.mask].any()
    whole = uq.predict_uncertainty(large)
    monkeypatch.setattr("posthocdir.runtime.pieces.PIECE_VALUES", 1000)
    monkeypatch.setattr("posthocdir.students.dirichlet_head.MEASURED_VALUES", 2**14)
    assert_same(uq.predict_uncertainty(large), whole)


@pytest.mark.parametrize(
    "task, after",
    [
        ("pixels", lambda z: z.softmax(1)),
        ("pixels", lambda z: (z.log_softmax(1), z.mean())),
        ("multilabel", torch.sigmoid),
    ],
)
def test_a_model_that_ends_in_probabilities_matches_its_logit_twin(task, after):
    p = problem(task)
    data, x = p.draw(40), p.draw(5)[0]
    plain, twin = (Mahalanobis(task=task, random_state=0).fit(m, data) for m in (p.model, Then(p.model, after)))
    assert twin.model_info_.output != "logits" and twin.model_info_.linear_head
    assert_same(twin.predict_uncertainty(x), plain.predict_uncertainty(x), rtol=1e-2)


def test_ignored_pixels_do_not_become_familiar():
    p, (x, y) = problem("pixels"), scenes(40)
    x[:, :, :8, :8], y[:, :8, :8] = 2 - 3 * x[:, :, :8, :8], -100
    left_out, kept = (Mahalanobis(task="pixels").fit(p.model, data).predict_uncertainty(x) for data in ((x, y), x))
    assert left_out.position_is_ood[:, :6, :6].mean() > 2 * kept.position_is_ood[:, :6, :6].mean()


def test_a_wrong_task_or_wrong_labels_name_the_cure():
    for task, other in (("pixels", "multilabel"), ("tokens", "multilabel"), ("tokens", "pixels")):
        with pytest.raises(ValueError, match=f"task='{task}' needs logits shaped"):
            Softmax(task=task).fit(problem(other).model, problem(other).draw(8))
    model, (x, y) = problem("multilabel").model, findings(30)
    with pytest.raises(ValueError, match="ends in a softmax.*Leave task= out"):
        Softmax(task="multilabel").fit(Then(model, lambda z: z.softmax(1)), x)
    with pytest.raises(ValueError, match="a list of each row's labels"):
        Softmax(task="multilabel").fit(model, (x, y.argmax(1)))
    x, y = scenes(8)
    with pytest.raises(ValueError, match="masks with one class for each pixel"):
        Softmax(task="pixels").fit(problem("pixels").model, (x, y[:, :, :5]))
    with pytest.raises(ValueError, match="padding or ignored"):
        Mahalanobis(task="pixels").fit(problem("pixels").model, (x, y * 0 - 100))


@pytest.mark.parametrize("left", [False, True])
def test_padding_changes_no_result(left):
    uq, data = default_for("tokens"), sentences(8)
    sides = (5, 0) if left else (0, 5)
    longer = {key: F.pad(x, sides, value={"ids": 7, "mask": 0, "labels": -100}[key]) for key, x in data.items()}
    short, long = uq.predict_uncertainty(data), uq.predict_uncertainty(longer)
    np.testing.assert_array_equal(long.mask, longer["mask"])
    np.testing.assert_allclose(long.score, short.score, atol=1e-3)
    for name in ("alpha", "epistemic", "position_score", "position_is_ood"):
        np.testing.assert_allclose(getattr(long, name)[long.mask], getattr(short, name)[short.mask], 2e-3, 1e-4)
    assert not long.epistemic[~long.mask].any() and short.position_is_ood[:, 0].mean() < 0.3  # nor is the marker odd


@pytest.mark.parametrize("padding_idx", [0, None])
def test_padding_is_found_without_a_mask(padding_idx):
    model, data = nn.Sequential(nn.Embedding(WORDS, 8, padding_idx), nn.Tanh(), nn.Linear(8, 3)), sentences(40)
    loader = DataLoader(TensorDataset(data["ids"], data["labels"]), 8)
    uq = Softmax(task="tokens", classes=["O", "B", "I"]).fit(model, loader)
    result = uq.predict_uncertainty(next(iter(loader)))
    np.testing.assert_array_equal(result.mask, data["mask"][:8])
    assert set(result.label.ravel()) <= {"O", "B", "I"}


def test_a_transformers_tagger_with_tuples_never_sees_its_labels():
    library, data = pytest.importorskip("transformers"), sentences(30)
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 8}
    model = library.BertForTokenClassification(library.BertConfig(vocab_size=WORDS, num_labels=3, **sizes)).eval()
    uq = quick("tokens").fit(model, tuple(data.values()))
    assert (uq.model_info_.head, uq.model_info_.mask) == ("classifier", "1")
    result = uq.predict_uncertainty({"input_ids": data["ids"][:, :9], "attention_mask": data["mask"][:, :9]})
    own = model(data["ids"][:, :9], data["mask"][:, :9]).logits.argmax(2)
    assert (result.label == own.numpy())[result.mask].all() and result.mask.sum() == data["mask"][:, :9].sum()


class Nodes(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.first, self.second = layers.GCNConv(4, 8), layers.GCNConv(8, 3)

    def forward(self, graph):
        return self.second(self.first(graph.x, graph.edge_index).relu(), graph.edge_index)


def test_the_nodes_of_a_graph_are_positions():
    geometric = pytest.importorskip("torch_geometric")

    def graph(nodes):
        edges = torch.randint(nodes, (2, nodes))
        return geometric.data.Data(torch.randn(nodes, 4), edges, y=torch.randint(3, (nodes,)))

    model, graphs = Nodes(geometric.nn).eval(), [graph(5 + i % 7) for i in range(60)]
    uq = quick("tokens").fit(model, loader := geometric.loader.DataLoader(graphs, 8))
    result, alone = uq.predict_uncertainty(loader), uq.predict_uncertainty(graphs[2])
    assert result.mask.sum(1).tolist() == [g.num_nodes for g in graphs] and alone.probs.shape == (1, 7, 3)
    np.testing.assert_array_equal(result.label[result.mask], torch.cat([model(g).argmax(1) for g in graphs]))
    np.testing.assert_allclose(alone.score, result.score[2], atol=1e-3)
    assert uq.conformalize(loader).conformal_["rows"] == 60 and uq.report(loader, n_resamples=0).to_html()
    with pytest.warns(UserWarning, match="one row, such as one graph"):
        one = Mahalanobis(task="tokens").fit(model, whole := graph(300))
    assert 0.03 < one.predict_uncertainty(whole).position_is_ood.mean() < 0.07


def test_fit_keeps_a_bounded_sample_of_positions(monkeypatch):
    monkeypatch.setattr("posthocdir.fitting.summary.SAMPLE_ROWS", 500)
    with pytest.raises(ValueError, match="more than the 500 rows in the bank"):
        KNN(k=501, task="pixels").fit(problem("pixels").model, (scenes(10) for _ in range(20)), validation=scenes(20))
