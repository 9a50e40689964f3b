"""Which model a file accepts, and what the file says and holds."""

import copy
import warnings
from pathlib import Path

import pytest
import torch
from fixtures import subjects
from problems import assert_same, blobs, mlp
from safetensors.torch import load_file
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.testing._internal.two_tensor import TwoTensor

from posthocdir import load
from posthocdir.methods import DDU, DUE, DUQ, KNN, Mahalanobis, PostNet, Softmax
from posthocdir.models.fingerprint import digest, fingerprint
from posthocdir.storage import archive
from posthocdir.storage.legacy import format_1
from posthocdir.storage.legacy.fingerprints import match_released

pytestmark = [
    pytest.mark.filterwarnings("ignore:The model looks to have memorised"),
    pytest.mark.filterwarnings("ignore:.*deprecated"),
]
FOLDER = Path(subjects.__file__).parent / "format-1"
WEIGHTS = load_file(FOLDER / "networks.safetensors")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "uq.safetensors"


def static(layer):
    """With fixed scales, so that only the packed weights tell two of them apart."""
    model = nn.Sequential(quantization.QuantStub(), layer, quantization.DeQuantStub()).eval()
    model.qconfig = quantization.get_default_qconfig()
    return quantization.convert(quantization.prepare(model))


def embedding():
    config = {nn.Embedding: quantization.float_qparams_weight_only_qconfig}
    return quantization.quantize_dynamic(nn.Sequential(nn.Embedding(5, 4)), config)


def traced_graph():
    mapping = quantization.get_default_qconfig_mapping()
    return quantize_fx.convert_fx(quantize_fx.prepare_fx(mlp(4, 3, 4).eval(), mapping, (torch.ones(1, 4),)))


class Holder(nn.Module):
    def __init__(self, buffer=None, extra=None):
        super().__init__()
        self.register_buffer("buffer", buffer)
        self.extra = extra

    def get_extra_state(self):
        return self.extra


PACKED = {
    "dynamic": lambda: quantization.quantize_dynamic(mlp(4, 3, 4)),
    "dynamic half": lambda: quantization.quantize_dynamic(mlp(4, 3, 4), dtype=torch.float16),
    "dynamic lstm": lambda: quantization.quantize_dynamic(nn.Sequential(nn.LSTM(4, 4))),
    "dynamic cell": lambda: quantization.quantize_dynamic(nn.Sequential(nn.GRUCell(4, 4))),
    "embedding": embedding,
    "static linear": lambda: static(nn.Linear(4, 3, bias=False)),
    "static convolution": lambda: static(nn.Conv2d(1, 2, 3, bias=False)),
    "graph": traced_graph,
    "scripted": lambda: torch.jit.script(quantization.quantize_dynamic(mlp(4, 3, 4))),
    "frozen": lambda: torch.jit.freeze(torch.jit.script(mlp(4, 3, 4).eval())),
    "subclass": lambda: Holder(TwoTensor(torch.ones(3), torch.randn(3))),
    "sparse": lambda: Holder(torch.randn(3, 3).to_sparse()),
    "extra tensor": lambda: Holder(extra={"table": [torch.randn(3)], "other": object()}),
    "extra number": lambda: Holder(extra={"scale": torch.rand(()).item()}),
    "extra array": lambda: Holder(extra=torch.rand(2, 2).numpy()),
}


@pytest.mark.parametrize("kind", PACKED)
def test_the_fingerprint_follows_weights_of_every_kind(kind):
    def of(seed):
        torch.manual_seed(seed)
        return fingerprint(PACKED[kind]())

    assert of(0) == of(0) != of(1)


def test_an_unrelated_int8_model_is_refused(path):
    model, other = (quantization.quantize_dynamic(mlp(8, 3, 8)) for _ in range(2))
    uq, x = Softmax().fit(model, blobs(60)), blobs(9)[0]
    uq.save(path)
    assert_same(load(path, copy.deepcopy(model)).predict_uncertainty(x), uq.predict_uncertainty(x), 0, 0)
    with pytest.raises(ValueError, match="wrong model.*fingerprint"):
        load(path, other)


def test_a_released_int8_file_gains_the_whole_fingerprint_when_saved_again(path):
    other = quantization.quantize_dynamic(subjects.network("other", WEIGHTS))
    with pytest.raises(ValueError, match="wrong model.*other logits"):
        load(FOLDER / "int8.safetensors", other)
    load(FOLDER / "int8.safetensors", subjects.network("int8", WEIGHTS)).save(path)
    with pytest.raises(ValueError, match="wrong model.*fingerprint"):
        load(path, other)


def test_a_released_fingerprint_of_a_static_convolution_matches():
    model, other = (static(nn.Conv2d(1, 2, 3)) for _ in range(2))
    saved = digest(sorted(model.state_dict().items()))
    assert match_released(f"1:{saved}:", [other, model], []) is model


def compiled(model, *names):
    model = copy.deepcopy(model)
    for name in sorted(names, reverse=True):
        model.set_submodule(name, torch.compile(model.get_submodule(name), backend="eager"))
    return model


@pytest.mark.parametrize("file", ["compiled", "default", "ensemble"])
@pytest.mark.parametrize("names", [(), ("2",), ("0", "4")])
def test_a_released_file_opens_whatever_is_compiled(file, names):
    model, x = subjects.network("mlp", WEIGHTS), subjects.rows("mlp", 5)[0]
    expected = load(FOLDER / f"{file}.safetensors", subjects.network(file if file == "compiled" else "mlp", WEIGHTS))
    uq = load(FOLDER / f"{file}.safetensors", compiled(model, *names))
    assert_same(uq.predict_uncertainty(x), expected.predict_uncertainty(x))
    with pytest.raises(ValueError, match="wrong model.*fingerprint"):
        load(FOLDER / f"{file}.safetensors", compiled(subjects.network("other", WEIGHTS), *names))


@pytest.mark.parametrize("names", [("1",), ("1.2",), ("0", "1", "2"), ("0.0", "2.4"), ("1", "1.0")])
def test_the_sub_modules_that_were_compiled_are_found_with_no_hint(names):
    model, other = (nn.Sequential(*(mlp(2, 2, 2) for _ in range(3))) for _ in range(2))
    saved = digest(sorted(compiled(model, *names).state_dict().items()))
    assert match_released(f"1:{saved}:", [other, model], []) is model
    assert match_released(f"1:{saved}:", [other], []) is None


def test_released_names_of_layers_and_trained_weights_lose_the_wrapper():
    taps = {"features": ["body._orig_mod.head._orig_mod", "input", "flat", False]}
    network = {"fields": {"taps": {"dict": taps}, "fingerprint": "f"}, "weights": {"stem._orig_mod.bias": 0}}
    format_1.migrate(document := {"root": None, "parts": [{"class": "Network", **network}]})
    (part,) = document["parts"]
    assert taps["features"][0] == "body.head" and list(part["weights"]) == ["stem.bias"]
    assert part["fields"]["fingerprint"] == "1:f:body,body.head,stem"


@pytest.mark.parametrize("build", [Mahalanobis, lambda: DUQ(epochs=1, head_steps=2)], ids=["given", "trained"])
def test_compiled_twins_share_a_file(build, path):
    plain, (x, y) = mlp(8, 3, 8), blobs(60)
    patched = copy.deepcopy(plain)
    patched.forward = torch.compile(patched.forward, backend="eager")
    twins = [plain, compiled(plain, "2", "4"), patched]
    for model in twins:
        uq = build().fit(model, (x, y))
        uq.save(path)
        for twin in twins:
            assert_same(load(path, twin).predict_uncertainty(x), uq.predict_uncertainty(x))


def test_a_file_states_the_rate_that_it_applies(path):
    model = mlp(8, 3, 8)
    uq = Softmax(false_alarm_rate=0.1).fit(model, blobs(200)).set_params(false_alarm_rate=0.4)
    uq.save(path)
    twin = load(path, model)
    assert archive.read_archive(path)[0]["root"]["settings"]["false_alarm_rate"] == 0.1
    assert (twin.false_alarm_rate, twin.false_alarm_rate_, twin.threshold_) == (0.1, 0.1, uq.threshold_)
    assert (copy.deepcopy(uq).false_alarm_rate, copy.deepcopy(uq).false_alarm_rate_) == (0.4, 0.1)


def test_a_linear_models_rows_can_be_read_from_a_knn_file_which_warns(path):
    x, y = blobs(60)
    uq = KNN().fit(nn.Linear(8, 3), (x, y), validation=blobs(60))
    with pytest.warns(UserWarning, match="features of 60 training rows.*may be recovered"):
        uq.save(path)
    (bank,) = [tensor for tensor in load_file(path).values() if tensor.shape == x.shape]
    assert (nn.functional.normalize(x) @ bank.T).amax(1).min() > 1 - 1e-5


QUICK = {"epochs": 1, "head_steps": 2}


@pytest.mark.parametrize(
    "uq",
    [Mahalanobis(), DDU(), DUQ(**QUICK), PostNet(**QUICK), DUE(n_inducing=3, **QUICK)],
    ids=lambda uq: type(uq).__name__,
)
def test_the_centre_of_a_single_row_warns(uq, path):
    (x, y), model = blobs(60), nn.Linear(8, 3)
    uq.set_params(random_state=0).fit(model, (x, y), validation=(x, y))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        uq.save(path)
    x[0], y = 50, torch.cat([torch.tensor([2]), y[1:] % 2])
    uq.fit(model, (x, y), validation=(x, y))
    with pytest.warns(UserWarning, match=r"alone in their class or cluster \(1 in all\)"):
        uq.save(path)
