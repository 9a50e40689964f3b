"""Saving, loading, `to_module` and ONNX."""

import copy
import json
import os
import pickle
import signal
import stat
from dataclasses import fields
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from fixtures import make
from problems import assert_same, blobs, mlp, trained
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from posthocdir import DirichletDistiller, Ensemble, HeadStudent, NetworkStudent, load
from posthocdir.storage import archive

pytestmark = pytest.mark.filterwarnings("ignore:The model looks to have memorised")
FIXTURES = Path(make.__file__).parent


def quick(**settings):
    return DirichletDistiller(**{"student": HeadStudent(epochs=3), "random_state": 0, **settings})


@pytest.fixture(scope="module")
def fitted(digits):
    return digits.fit(quick())


@pytest.fixture(scope="module")
def refined():
    return make.fit_wrapped()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "uq.safetensors"


def reloaded(uq, path, x, model=None):
    """Save and load, and check that both estimators give the answers from before."""
    before, state = uq.predict_uncertainty(x), dict(vars(uq))
    uq.save(path)
    assert vars(uq).keys() == state.keys() and all(vars(uq)[name] is value for name, value in state.items())
    twin = load(path, model)
    for estimator in (uq, twin):
        assert_same(estimator.predict_uncertainty(x), before, 0, 0)
        assert_same(estimator.predict_uncertainty(x[:1]), uq.predict_uncertainty(x[:1]), 0, 0)
    assert (twin.threshold_, twin.model_info_) == (uq.threshold_, uq.model_info_)
    return twin


def test_the_built_in_network_needs_no_model(path):
    x, y = (part.numpy() for part in blobs(60))
    twin = reloaded(quick(false_alarm_rate=0.1).fit(x, np.array(["a", "b", "c"])[y]), path, x)
    assert (twin.false_alarm_rate, twin.student.epochs, twin.n_features_in_) == (0.1, 3, 8)
    reloaded(twin, path, x)


def test_a_factory_gives_the_architecture(path):
    x, y = (part.numpy() for part in blobs(60))
    uq = quick(model=mlp).fit(x, y)
    reloaded(uq, path, x, mlp)
    reloaded(uq, path, x, mlp(8, 3))
    with pytest.raises(ValueError, match="model=factory"):
        load(path)
    with pytest.raises(ValueError, match="wrong model.*do not fit"):
        load(path, mlp(8, 3, width=32))


def test_a_wrapped_model_stays_out_of_the_file(fitted, digits, path):
    twin = reloaded(fitted, path, digits.unseen, digits.model)
    assert digits.model[2].weight.detach().numpy().tobytes() not in path.read_bytes()
    x = digits.unseen[:5]
    np.testing.assert_array_equal(twin.teacher_.sample_logits(x), fitted.teacher_.sample_logits(x))
    with pytest.raises(ValueError, match="keeps no rows"):
        twin.refine_with_flow()


def test_a_loaded_estimator_names_a_wrong_shape(fitted, digits, path):
    fitted.save(path)
    with pytest.raises(ValueError, match=r"fitted on rows shaped \(64,\), and failed on rows shaped \(5,\)"):
        load(path, digits.model).predict(torch.ones(2, 5))


def test_a_network_student_keeps_its_own_weights(digits, path):
    model = trained(mlp(64, 7), *digits.train, steps=3)  # so poor that training improves on it
    uq = quick(student=NetworkStudent(epochs=1)).fit(model, digits.train, validation=digits.validation)
    assert not torch.equal(uq.predictor_.method.network.model[0].weight, model[0].weight)
    reloaded(uq, path, digits.unseen, model)


def test_a_flow_and_decisions(refined, path):
    x, y = blobs(100)
    uq = copy.copy(refined).conformalize((x, y), 0.95).calibrate_abstention(x, coverage=0.8)
    twin = reloaded(uq, path, x, make.network())
    assert twin.flow_gain_ == uq.flow_gain_ > 0
    assert_same(twin.predict_uncertainty(x, refined=False), uq.predict_uncertainty(x, refined=False), 0, 0)
    np.testing.assert_array_equal(twin.predict_set(x), uq.predict_set(x))
    np.testing.assert_array_equal(twin.abstains(x), uq.abstains(x))


def test_an_ensemble_with_and_without_its_members(path):
    x, y = blobs(100)
    members = [trained(mlp(8, 3, width=16), x, y, steps=20) for _ in range(3)]
    uq = quick(teacher=Ensemble(members=members)).fit(members[0], (x, y))
    whole = reloaded(uq, path, x, members[::-1])
    np.testing.assert_array_equal(whole.teacher_.sample_logits(x), uq.teacher_.sample_logits(x))
    alone = reloaded(uq, path, x, members[0])
    assert alone.teacher_ is None
    with pytest.raises(ValueError, match="list of the model and the ensemble's members"):
        alone.fidelity(x)
    reloaded(uq.teacher_, path, x, members)
    with pytest.raises(ValueError, match="every member"):
        load(path, members[:2])


def test_the_wrong_model(fitted, digits, path):
    fitted.save(path)
    nudged, rewired = copy.deepcopy(digits.model), copy.deepcopy(digits.model)
    nudged[0].bias.data[0] += 1e-6
    rewired[1] = nn.Tanh()
    shorter = copy.deepcopy(digits.model)
    del shorter._modules["1"]
    for model, message in [
        (None, "does not hold the network"),
        (nudged, "wrong model.*fingerprint"),
        (rewired, "wrong model.*other logits"),
        (shorter, "wrong model.*architecture"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(path, model)
    with pytest.raises(TypeError, match="OrderedDict. Pass the network itself"):
        load(path, digits.model.state_dict())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data.replace(b"\n", b"\r\n"), "damaged"),
        (lambda data: data + b"\n", "damaged"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "altered"),
        (lambda data: data.replace(b"0.05,", b"0.50,"), "altered"),
        (lambda data: data.replace(b'"F32"', b'"I32"', 1), "altered"),
        (lambda data: data.replace(b'"version":"3"', b'"version":"4"'), "newer format version 4"),
        (lambda data: data.replace(b'"version":"3"', b'"version":"1"'), "altered"),
        (lambda data: data.replace(b'"posthocdir"', b'"other_tool"'), "not saved by posthocdir"),
    ],
)
def test_damaged_files(fitted, digits, path, damage, message):
    fitted.save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        load(path, digits.model)


def test_loading_runs_no_code(path, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path.write_bytes(pickle.dumps(Marker()))
    with pytest.raises(ValueError, match="not a safetensors file"):
        load(path)
    root = {"estimator": "os.mkdir", "settings": {"path": str(tmp_path / "ran")}, "state": {}}
    archive.write_archive(path, {"root": root, "parts": []}, {})
    with pytest.raises(ValueError, match="does not know"):
        load(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("rows", [6, 200])
@pytest.mark.parametrize("build", [nn.Linear, mlp, None])
def test_the_file_is_json_and_tensors_with_no_training_row(build, rows, path):
    x, y = blobs(rows)
    uq = quick().fit(x.numpy(), y.numpy()) if build is None else quick().fit(trained(build(8, 3), x, y, 20), (x, y))
    uq.save(path)
    data = path.read_bytes()
    size = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + size])
    assert json.loads(header.pop("__metadata__")["document"]).keys() == {"root", "parts"}
    tensors = load_file(path).values()
    assert 8 + size + sum(tensor.nbytes for tensor in tensors) == len(data)
    assert not any(tensor.dtype == torch.uint8 for tensor in tensors)
    # Nor may a row be there in the coordinates of the prototypes and class means
    seen, space = uq.predictor_.network({"0": x}), uq.predictor_.head.scores.space
    points = space.coordinates((*seen.layers, seen.features))
    assert torch.cdist(points.double(), space.prototypes.double() / -2).min() > 1e-3
    for matrix in [m for tensor in tensors if tensor.ndim for m in (tensor, tensor.transpose(0, -1))]:
        for view in (x, F.normalize(x), seen.features):
            if matrix.shape[-1] == view.shape[1]:
                assert torch.cdist(view.double(), matrix.reshape(-1, view.shape[1]).double()).min() > 1e-3


def test_a_crash_while_writing_leaves_the_old_file(fitted, path, monkeypatch):
    path.write_bytes(b"old")

    def interrupted(tensors, draft, metadata):
        draft.write_bytes(b"half")
        assert path.read_bytes() == b"old"  # what a kill at this moment would leave
        raise KeyboardInterrupt

    monkeypatch.setattr(archive, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fitted.save(path)
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]


def test_a_full_disk_leaves_the_old_file(fitted, path):
    resource = pytest.importorskip("resource")
    path.write_bytes(b"old")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match="earlier file there is unchanged"):
            fitted.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]


def test_paths(fitted, digits, path):
    path.touch(0o640)
    link = path.with_name("link")
    link.symlink_to(path)
    fitted.save(str(link))
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o640
    assert load(path, digits.model).threshold_ == fitted.threshold_
    with pytest.raises(OSError, match="Could not write.*absent/uq"):
        fitted.save(path.with_name("absent") / "uq")
    with pytest.raises(FileNotFoundError):
        load(path.with_name("absent"))
    with pytest.raises(IsADirectoryError):
        load(path.parent)


@pytest.mark.parametrize("name", ["built-in", "wrapped-flow"])
def test_format_1_files_still_load(name):
    uq = load(FIXTURES / f"format-1-{name}.safetensors", make.network() if name == "wrapped-flow" else None)
    expected = json.loads((FIXTURES / "format-1-expected.json").read_text(encoding="utf-8"))
    result = uq.predict_uncertainty(np.array(expected["x"]))
    for field, values in expected[name].items():
        if field in ("label", "is_ood"):
            assert getattr(result, field).tolist() == values
        else:
            np.testing.assert_allclose(getattr(result, field), values, rtol=2e-3, atol=1e-6, err_msg=field)


def assert_matches(outputs, result):
    outputs = {name: value for name, value in outputs.items() if name != "causes"}  # which is for a monitor
    assert list(outputs) == [field.name for field in fields(result) if getattr(result, field.name) is not None]
    for name, value in outputs.items():
        np.testing.assert_allclose(np.asarray(value), getattr(result, name), rtol=2e-3, atol=1e-5, err_msg=name)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.out = nn.Embedding(30, 16), nn.Linear(16, 16), nn.Linear(16, 3)

    def forward(self, ids, mask):
        states = self.mix(self.embed(ids)).tanh()
        return self.out((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def tokens(rows):
    length = 6 + rows % 5
    mask = (torch.arange(length) < torch.randint(4, length + 1, (rows, 1))).long()
    return {"mask": mask, "ids": torch.randint(1, 30, (rows, length)) * mask}


def cnn():
    body = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3), nn.ReLU()]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))


KINDS = {
    "mlp": (lambda: mlp(8, 3), lambda rows: {"input": torch.randn(rows, 8)}),
    "cnn": (cnn, lambda rows: {"input": torch.rand(rows, 3, 32, 32)}),
    "tokens": (Tokens, tokens),
}


@pytest.fixture(scope="module", params=KINDS)
def shipped(request):
    """A model, its estimator, and a function that draws a batch."""
    torch.manual_seed(0)
    build, draw = KINDS[request.param]
    model = build()
    return model, quick(copy_model=False).fit(model, draw(99)), draw


def test_to_module_exports_with_a_free_batch_size(shipped):
    model, uq, draw = shipped
    module, example = uq.to_module(), draw(5)
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())
    assert not {p.data_ptr() for p in module.parameters()} & {p.data_ptr() for p in model.parameters()}
    assert_matches(module(example), uq.predict_uncertainty(example))
    assert_matches(module(**example), uq.predict_uncertainty(example))

    def ordered(batch):
        return tuple(batch[key] for key in sorted(batch))

    shapes = torch.export.ShapesCollection()
    for x in example.values():
        shapes[x] = {0: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(module, ordered(example), dynamic_shapes=shapes).module()
    for batch in (draw(10), draw(300)):
        assert_matches(exported(*ordered(batch)), uq.predict_uncertainty(batch))


def test_to_module_compiles_as_one_graph(shipped):
    _, uq, draw = shipped
    torch.compiler.reset()
    compiled, batch = torch.compile(uq.to_module(), backend="aot_eager", fullgraph=True), draw(7)
    assert_matches(compiled(**batch), uq.predict_uncertainty(batch))


def test_to_module_flags_nan_and_numbers_string_classes(digits):
    uq = digits.fit(quick(classes=list("abcdefg")))
    x = digits.test[0][:20].clone()
    assert uq.classes_[uq.to_module()(x)["label"]].tolist() == uq.predict(x).tolist()
    x[:, 0] = torch.nan
    assert uq.to_module()(x)["is_ood"].all()


@pytest.mark.parametrize("shipped", ["cnn", "tokens"], indirect=True)  # the rules' tests export an MLP
def test_onnx_matches_at_any_batch_size(shipped, tmp_path, capfd):
    _, uq, draw = shipped
    uq.export_onnx(tmp_path / "uq.onnx", draw(1))
    session = onnxruntime.InferenceSession(tmp_path / "uq.onnx")
    assert "onnxruntime" not in capfd.readouterr().err
    names = [output.name for output in session.get_outputs()]
    for batch in map(draw, (1, 2, 64)):
        outputs = session.run(None, {key: value.numpy() for key, value in batch.items()})
        assert_matches(dict(zip(names, outputs, strict=True)), uq.predict_uncertainty(batch))
    if "input" in batch:
        assert session.run(["is_ood"], {"input": batch["input"].numpy() * np.nan})[0].all()


def test_a_flow_is_in_the_module_and_refuses_onnx(refined, tmp_path):
    x = blobs(20)[0]
    assert_matches(refined.to_module()(x), refined.predict_uncertainty(x))
    with pytest.raises(ValueError, match="cannot express the flow"):
        refined.export_onnx(tmp_path / "uq.onnx", x)
    assert not list(tmp_path.iterdir())
