"""A batch runs as the user gave it."""

import warnings
from dataclasses import dataclass

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from problems import assert_same, blobs, mlp, trained
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence
from torch.utils.data import DataLoader, TensorDataset

import posthocdir as p
from posthocdir import methods as m

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import torch_geometric as geometric

pytestmark = pytest.mark.filterwarnings("ignore:The model looks to have memorised", "ignore:No inner layer")


def quick(*teacher, **settings):
    return p.DirichletDistiller(*teacher, **{"student": p.HeadStudent(epochs=2), "random_state": 0, **settings})


@pytest.fixture(scope="module")
def table():
    torch.manual_seed(0)
    x, y = blobs(240)
    return trained(mlp(8, 3, width=16), x, y, steps=60), x, y


class Counting(nn.Module):
    most = 0

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        Counting.most = max(Counting.most, len(x))
        return self.model(x)


SHORT = {"epochs": 1, "head_steps": 2}
ESTIMATORS = {
    "default": quick,
    "network student": lambda: quick(student=p.NetworkStudent(epochs=1)),
    "ensemble": lambda: quick(p.Ensemble(n_members=2, epochs=1)),
    "whole-network Laplace": lambda: p.Laplace(weights="all", n_samples=2),
    "SGLD": lambda: p.SGLD(n_samples=2, thinning=0.2),
    "SWAG": lambda: p.SWAG(n_samples=2, rank=2, epochs=1),
    "dropout": lambda: p.MCDropout(n_samples=2, rate=0.1),
    "PriorNet": lambda: m.PriorNet(**SHORT),
    "SNGP": lambda: m.SNGP(n_random_features=8, **SHORT),
    "KnowledgeDistiller": lambda: m.KnowledgeDistiller(**SHORT),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "size"), [("default", 1), ("dropout", 1), *((name, 2) for name in ESTIMATORS)])
def test_no_call_exceeds_the_largest_batch(table, name, size, tmp_path):
    model, x, y = table
    loader, Counting.most = DataLoader(TensorDataset(x[:21], y[:21]), size), 0
    uq = ESTIMATORS[name]().fit(Counting(model), loader, validation=(x[30:50], y[30:50]), transfer=x[50:60])
    uq.save(tmp_path / "uq")
    p.load(tmp_path / "uq", Counting(model)).predict(loader)
    if name == "default":
        uq.refine_with_flow(n_couplings=1, steps=2).report(loader, shifts="feature_noise", n_resamples=0)
    assert Counting.most == size


def test_small_batches_find_what_large_ones_do(table):
    model, x, y = table
    ones, whole = (quick().fit(model, data) for data in (DataLoader(TensorDataset(x, y), 1), (x, y)))
    assert ones.model_info_ == whole.model_info_


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.mix, self.out = nn.GRU(3, 8, batch_first=True), nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, packed):
        return self.out(self.mix(self.rnn(packed)[1][-1]).relu())


class Sorted(Recurrent):
    def forward(self, x, lengths):
        return super().forward(pack_padded_sequence(x, lengths, batch_first=True))


class Listed(Recurrent):
    def forward(self, sequences):
        return super().forward(pack_sequence(sequences, enforce_sorted=False))


@dataclass(frozen=True)
class Record:
    values: torch.Tensor
    lengths: torch.Tensor
    label: torch.Tensor


class OfRecords(Recurrent):
    def forward(self, record):
        assert record.label is None
        return super().forward(pack_padded_sequence(record.values, record.lengths, batch_first=True))


class TimeFirst(Recurrent):
    def forward(self, x):
        return super().forward(x.transpose(0, 1))


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags, self.out = nn.EmbeddingBag(20, 8), nn.Linear(8, 2)

    def forward(self, ids, offsets):
        return self.out(self.bags(ids, offsets).tanh())


class Words(Bags):
    def forward(self, texts):
        lengths = torch.tensor([len(text.split()) for text in texts])
        return super().forward(torch.tensor(list(map(int, " ".join(texts).split()))), lengths.cumsum(0) - lengths)


def sequences(equal=False):
    lengths = torch.full((12,), 6) if equal else torch.randint(2, 7, (12,)).sort(descending=True).values
    return torch.randn(12, 6, 3), lengths


def ragged(x, lengths):
    return [row[:length] for row, length in zip(x, lengths, strict=True)]


WHOLE = {  # the model, and from padded rows and their lengths to its inputs
    "sorted": (Sorted, lambda x, n: (x, n)),
    "packed": (Recurrent, lambda x, n: (pack_padded_sequence(x, n, batch_first=True),)),
    "list of tensors": (Listed, lambda x, n: (ragged(x, n),)),
    "time first": (TimeFirst, lambda x, n: (x.transpose(0, 1),)),
    "bags": (Bags, lambda x, n: (torch.randint(20, (int(n.sum()),)), n.cumsum(0) - n)),
    "strings": (Words, lambda x, n: ([" ".join(map(str, torch.randint(20, (k,)).tolist())) for k in n],)),
}


@pytest.mark.parametrize("validated", [True, False])
@pytest.mark.parametrize("name", WHOLE)
def test_batches_that_cannot_be_taken_apart_run_as_they_come(name, validated, tmp_path):
    build, form = WHOLE[name]
    model = build().eval()
    inputs = [form(*sequences(equal=name == "sorted" and not i)) for i in range(8)]
    batches = [(*parts, model(*parts).argmax(1)) for parts in inputs]
    expected = torch.cat([model(*parts) for parts in inputs]).softmax(1).detach().numpy()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The model's accuracy is at chance")
        uq = quick().fit(model, batches[:6], validation=batches[6:] if validated else None)
        plain = m.Softmax().fit(model, batches)
    assert (uq.model_info_.head, uq.model_info_.linear_head) == ("out", True)
    np.testing.assert_allclose(plain.predict_proba(batches), expected, atol=1e-6)
    np.testing.assert_allclose(plain.predict_proba(inputs), expected, atol=1e-6)
    result = uq.predict_uncertainty(batches)
    assert result.label.tolist() == expected.argmax(1).tolist() and result.is_ood.mean() < 0.3
    uq.save(tmp_path / "uq")
    assert_same(p.load(tmp_path / "uq", model).predict_uncertainty(batches), result)


@pytest.mark.filterwarnings("ignore:The model's accuracy is at chance")
def test_labels_inside_an_object_are_read_and_withheld():
    model, batches = OfRecords().eval(), [Record(*sequences(), torch.arange(12) % 2) for _ in range(5)]
    uq = m.Mahalanobis().fit(model, batches).conformalize(batches, 0.8)
    assert uq.conformal_["rows"] == 60 and len(uq.predict(batches[0])) == 12 and batches[0].label is not None


class GraphNetwork(nn.Module):
    def __init__(self, pooled=True):
        super().__init__()
        self.conv, self.out, self.pooled = geometric.nn.GCNConv(3, 8), nn.Linear(8, 2), pooled

    def forward(self, data):
        data.x = self.conv(data.x, data.edge_index).relu()
        return self.out(geometric.nn.global_mean_pool(data.x, data.batch) if self.pooled else data.x)


def graphs(count, offset=0.0):
    def graph(label, nodes):
        x = torch.randn(nodes, 3) + 2 * label + offset
        return geometric.data.Data(x, torch.randint(nodes, (2, 2 * nodes)), y=torch.tensor([label]))

    return geometric.loader.DataLoader([graph(i % 2, 4 + i % 5) for i in range(count)], 16)


@pytest.fixture(scope="module")
def graph_network():
    torch.manual_seed(0)
    model, loader = GraphNetwork(), graphs(96)
    optimiser = torch.optim.Adam(model.parameters(), 0.05)
    for batch in [*loader, *loader, *loader]:
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(batch), batch.y).backward()
        optimiser.step()
    return model.eval(), loader


@pytest.mark.parametrize("build", [quick, p.Laplace, m.KNN, m.Mahalanobis, m.DDU])
def test_graphs(graph_network, build):
    model, loader = graph_network
    uq, test, far = build().fit(model, loader, validation=graphs(64)), graphs(48), graphs(32, offset=-6)
    assert uq.predict(test).tolist() == torch.cat([model(batch).argmax(1) for batch in test]).tolist()
    if build in (quick, m.DDU):  # the others ignore the features' length, which is what changes
        assert uq.score_ood(test, far).auroc > 0.9
    batch = next(iter(test))
    before = batch.x.clone()
    assert len(uq.predict(batch)) == 16 and torch.equal(batch.x, before)
    assert uq.report(test, ood={"far": far}, n_resamples=0).to_dict()
    batch.x[3] = torch.nan
    with pytest.raises(ValueError, match="inputs contain NaN"):
        uq.predict(batch)


@pytest.mark.parametrize("name", [*list(ESTIMATORS)[1:], "flow"])
def test_a_method_that_must_slice_says_so(graph_network, name):
    with pytest.raises(ValueError, match="must slice.*not tensors by row"):
        ESTIMATORS.get(name, lambda: quick(flow=True))().fit(*graph_network)


def test_node_classification_is_refused():
    class Unpacked(GraphNetwork):
        def forward(self, x, edge_index):
            return self.out(self.conv(x, edge_index))

    graph = geometric.data.Data(torch.randn(30, 3), torch.randint(30, (2, 50)), y=torch.arange(30) % 2)
    forms = [graph, [graph], geometric.loader.DataLoader([graph, graph], 2)]
    for model, data in [
        *((GraphNetwork(False), form) for form in forms),
        (Unpacked(), (graph.x, graph.edge_index, graph.y)),
    ]:
        with pytest.raises(ValueError, match="graph's .* nodes.*task='tokens'"):
            quick().fit(model, data)


HUGGING_FACE = {
    "default": lambda rows: rows,
    "torch": lambda rows: rows.with_format("torch"),
    "numpy": lambda rows: rows.with_format("numpy"),
    "stream": lambda rows: rows.to_iterable_dataset(),
    "loader": lambda rows: DataLoader(rows, 8),  # as many rows as columns
    "loader of torch": lambda rows: DataLoader(rows.with_format("torch"), 50),
    "list of a loader": lambda rows: list(DataLoader(rows, 50)),
}


@pytest.mark.parametrize("column", ["input", "features"])
@pytest.mark.parametrize("form", HUGGING_FACE)
def test_a_hugging_face_data_set(table, form, column):
    model, x, y = table
    rows = datasets.Dataset.from_dict({"label": y.tolist(), "text": ["a"] * len(x), column: x.tolist()})
    data = HUGGING_FACE[form](rows)
    uq, twin = (m.Softmax(temperature="fit").fit(model, part, validation=part) for part in (data, (x, y)))
    assert_same(uq.predict_uncertainty(data), twin.predict_uncertainty(x))


def test_a_loader_of_nested_lists_without_labels(table):
    model, x, _ = table
    loader = DataLoader(datasets.Dataset.from_dict({"input": x.view(-1, 2, 4).tolist()}), 32)
    uq = m.Softmax().fit(nn.Sequential(nn.Flatten(), model), loader)
    assert uq.predict(loader).tolist() == model(x).argmax(1).tolist()


@pytest.mark.parametrize("form", ["default", "torch", "numpy", "loader", "loader of torch"])
def test_ragged_rows_are_told_to_pad(table, form):
    model, x, y = table
    rows = datasets.Dataset.from_dict({"input": [row[: 8 - i % 2] for i, row in enumerate(x.tolist())], "label": y})
    for call in (m.Softmax().fit(model, x).predict, lambda data: m.Softmax().fit(model, data)):
        with pytest.raises(ValueError, match="different lengths.*Pad them"):
            call(HUGGING_FACE[form](rows))


LISTS = {
    "with a name": lambda x, y: (x, y, "shard"),
    "with a number": lambda x, y: (x, y, 3),
    "label first": lambda x, y: {"label": y, "input": x},
    "with a source": lambda x, y: {"input": x, "label": y, "source": "a"},
    "unlabelled, with a source": lambda x, y: {"input": x, "source": "a"},
    "with a short list": lambda x, y: (x, y, ["a", "b"]),
}


@pytest.mark.parametrize("form", LISTS)
def test_a_list_of_batches_is_not_collated_again(table, form):
    model, x, y = table
    batches = [LISTS[form](*part) for part in zip(x.split(40), y.split(40), strict=True)]
    assert m.Softmax().fit(model, batches).predict(batches).tolist() == model(x).argmax(1).tolist()


def test_lists_of_vectors_of_padded_ids_and_of_images():
    by_id, by_ids = nn.Embedding(20, 3), nn.Sequential(nn.EmbeddingBag(20, 6), nn.Linear(6, 3))
    by_image = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 3))
    ids = torch.randint(20, (3, 10))
    padded = [torch.randint(20, (9, n)) for n in (4, 6)]
    images = torch.rand(30, 3, 4, 4)
    for model, data, inputs in [
        (by_id, [(x, by_id(x).argmax(1)) for x in ids], ids),
        (by_ids, padded, padded),
        (by_image, list(images), [images]),
    ]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            labels = m.Softmax().fit(model, data).predict(data)
        assert labels.tolist() == torch.cat([model(x).argmax(1) for x in inputs]).tolist()


@pytest.mark.parametrize("container", [list, iter])
@pytest.mark.parametrize("labelled", [True, False])
def test_a_list_of_frames_has_its_columns_checked(table, container, labelled):
    model, x, y = table
    frame = pd.DataFrame(x.numpy()).add_prefix("c")

    def batches(*frames):
        return container([(part, y.numpy()) if labelled else part for part in frames])

    turned = frame.iloc[:, ::-1]
    for uq in (m.Softmax().fit(model, batches(frame, frame)), m.Softmax().fit(model, frame)):
        assert uq.predict(batches(frame, frame)).tolist() == 2 * model(x).argmax(1).tolist()
        for data in (batches(frame, turned), turned):
            with pytest.raises(ValueError, match="feature names should match"):
                uq.predict(data)
    with pytest.raises(ValueError, match="feature names should match"):
        m.Softmax().fit(model, batches(frame, turned))


@pytest.mark.filterwarnings("ignore:The model looks to have memorised")
def test_label_minus_100_means_no_label(table):
    model, x, y = table
    held, truth = blobs(200, spread=1)
    known = torch.arange(200) % 2 == 0
    partial, dropped = (held, torch.where(known, truth, -100)), (held[known], truth[known])
    a, b = (m.Softmax(temperature="fit").fit(model, x, validation=rows) for rows in (partial, dropped))
    assert a.temperature_ == pytest.approx(b.temperature_, rel=1e-3) and a.temperature_ != 1
    rules = [
        (a.conformalize(r).conformal_["thresholds"].tolist(), a.calibrate_abstention(r, error_rate=0.3).abstention_)
        for r in (partial, dropped)
    ]
    assert rules[0] == rules[1]
    figures = [a.report(rows, n_resamples=0).to_dict() for rows in (partial, dropped)]
    assert figures[0] == figures[1]
    nothing, unlabelled = (quick().fit(model, data, validation=held) for data in ((x, torch.full_like(y, -100)), x))
    assert_same(nothing.predict_uncertainty(held), unlabelled.predict_uncertainty(held))
    some = torch.where(torch.arange(len(y)) % 4 == 0, -100, y)
    for build in [*ESTIMATORS.values(), m.DDU, lambda: m.DUQ(**SHORT), lambda: m.RefinedLaplace(epochs=1)]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert np.isfinite(build().fit(model, (x, some), validation=partial).predict_proba(held)).all()
    assert m.Softmax().fit(x.numpy(), some.numpy()).classes_.tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="needs labels"):
        p.SGLD().fit(model, (x, torch.full_like(y, -100)))
