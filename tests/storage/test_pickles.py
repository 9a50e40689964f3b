"""Pickles and copies carry a versioned document, and those of the first release still open."""

import copy
import gzip
import io
import json
import pickle
import pickletools
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import joblib
import numpy as np
import pytest
import torch
from problems import assert_same, blobs, mlp, trained
from sklearn.frozen import FrozenEstimator
from torch import nn

from posthocdir import DirichletDistiller, HeadStudent, Laplace, load
from posthocdir.evaluation import make_shift
from posthocdir.methods import Softmax
from posthocdir.storage import migrations, packing

pytestmark = pytest.mark.filterwarnings("ignore:The model looks to have memorised")
FOLDER = Path(__file__).parents[1] / "fixtures" / "format-1"


def quick(*teacher, **settings):
    return DirichletDistiller(*teacher, **{"student": HeadStudent(epochs=1), "random_state": 0, **settings})


@pytest.fixture(scope="module")
def problem():
    torch.manual_seed(0)
    x, y = blobs(120)
    return trained(mlp(8, 3, width=8), x, y, steps=20), x, y


@pytest.fixture(scope="module")
def fitted(problem):
    model, x, y = problem
    return quick(Laplace(n_samples=8)).fit(model, (x, y)).conformalize(blobs(60), 0.8)


def through_joblib(value):
    joblib.dump(value, file := io.BytesIO())
    return joblib.load(io.BytesIO(file.getvalue()))


COPIES = {
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "protocol 1": lambda value: pickle.loads(pickle.dumps(value, 1)),
    "cloudpickle": lambda value: pickle.loads(cloudpickle.dumps(value)),
    "joblib": through_joblib,
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_answers_alike_and_shares_nothing(way, fitted, problem):
    x, state = problem[1], torch.get_rng_state()
    twin, module = COPIES[way](fitted), COPIES[way](fitted.to_module())
    assert torch.equal(state, torch.get_rng_state())
    for estimator in (twin, fitted):
        assert_same(estimator.predict_uncertainty(x), fitted.predict_uncertainty(x), 0, 0)
    np.testing.assert_array_equal(twin.predict_set(x), fitted.predict_set(x))
    assert torch.equal(module(x)["score"], fitted.to_module()(x)["score"]) and not module.training
    assert twin.teacher_.predictor_.network is twin.predictor_.network and twin.student.epochs == 1
    places = [{value.data_ptr() for value in uq.predictor_.state_dict().values()} for uq in (twin, fitted)]
    assert not (places[0] & places[1]) - {0}


def test_a_pickle_names_one_function_of_the_library_and_no_class(fitted):
    for value in (fitted, fitted.to_module(), quick()):
        names = [text for code, text, _ in pickletools.genops(pickle.dumps(value, 2)) if code.name == "GLOBAL"]
        assert [name for name in names if "posthocdir" in name] == ["posthocdir.storage.pickling blank"]
    state = fitted.__getstate__()
    assert json.loads(json.dumps(state["document"])) == state["document"]
    (model,) = [value for value in state["objects"] if isinstance(value, nn.Module)]
    assert not any(layer._forward_hooks for layer in model.modules())


def test_a_later_release_migrates_pickles_and_files_by_one_step(fitted, problem, tmp_path, monkeypatch):
    def step(document):
        for part in document["parts"]:
            if part["class"] == "predictor":
                part["fields"]["threshold"] = -1.0

    data = pickle.dumps((fitted, fitted.to_module()))
    fitted.save(tmp_path / "uq")
    monkeypatch.setitem(migrations.STEPS, migrations.FORMAT_VERSION, step)
    monkeypatch.setattr(migrations, "FORMAT_VERSION", migrations.FORMAT_VERSION + 1)
    uq, module = pickle.loads(data)
    released = pickle.loads(gzip.decompress((FOLDER / "default.pickle.gz").read_bytes()))
    assert uq.threshold_ == released.threshold_ == load(tmp_path / "uq", problem[0]).threshold_ == -1
    assert module(problem[1])["is_ood"].all()


def test_a_pickle_of_a_later_release_is_refused(fitted, monkeypatch):
    monkeypatch.setattr(packing.PickleWriter, "version", 99)
    with pytest.raises(ValueError, match="newer format version 99"):
        pickle.loads(pickle.dumps(fitted))


def test_a_shallow_copy_shares_the_fit_and_changes_alone(fitted):
    twin = copy.copy(fitted)
    assert all(vars(twin)[name] is value for name, value in vars(fitted).items())
    assert twin.conformalize(blobs(60), 0.5).conformal_["coverage"] == 0.5 and fitted.conformal_["coverage"] == 0.8


class Noisy:
    def sample_logits(self, x):
        return x[:, None, :3] + torch.linspace(-1, 1, 24).view(8, 3).square()


class Level(nn.Module):
    def forward(self, seen):
        return seen.features.sum(1, keepdim=True).tanh() + 5


class Constant:
    def distil(self, lessons):
        return Level()


@dataclass(kw_only=True, eq=False, repr=False)
class Mine(DirichletDistiller):
    note: object = None


def test_the_users_own_objects_come_back_as_they_were(problem, tmp_path):
    model, x, y = problem
    uq = Mine(Noisy(), student=Constant(), note={1: np.float32(2)}, classes=np.array(["a", "b", "c"]), model=model)
    uq.set_params(unpack=lambda batch: batch[:2], random_state=np.random.RandomState(0)).fit([(x, y)])
    uq.owner = [uq]
    twin = COPIES["cloudpickle"](uq)
    assert type(twin) is Mine and twin.teacher is twin.teacher_ and type(twin.student) is Constant
    assert type(twin.note[1]) is np.float32 and isinstance(twin.classes, np.ndarray) and twin.owner[0] is twin
    assert twin.random_state.rand() == uq.random_state.rand()
    assert_same(twin.predict_uncertainty([(x, y)]), uq.predict_uncertainty([(x, y)]), 0, 0)
    with pytest.raises(TypeError, match="A Mine is not.*Use pickle"):
        uq.save(tmp_path / "uq")


def test_an_estimator_may_refer_to_itself(fitted):
    uq = copy.copy(fitted)
    uq.owners = [uq]
    twin = COPIES["pickle"](uq)
    assert twin.owners[0] is twin


def test_a_frozen_teacher_is_pickled_once(fitted, problem):
    twin = COPIES["pickle"](quick(FrozenEstimator(fitted.teacher_)).fit(problem[0], problem[1:]))
    assert twin.teacher.estimator is twin.teacher_


def test_a_module_keeps_its_type_and_the_users_hooks():
    x, y = blobs(60)
    module = Softmax(random_state=0).fit(x.numpy(), y.numpy()).to_module().double()
    module.register_forward_hook(lambda module, inputs, outputs: outputs["probs"])
    twin = copy.deepcopy(module)
    assert {p.dtype for p in twin.parameters()} == {torch.float64} and not any(
        p.requires_grad for p in twin.parameters()
    )
    assert torch.equal(twin(x), module(x))


def test_a_released_distiller_shares_its_network_with_its_teacher():
    uq = pickle.loads(gzip.decompress((FOLDER / "factory.pickle.gz").read_bytes()))
    assert uq.teacher_.predictor_.network is uq.predictor_.network is uq.predictor_.method.network


def test_old_paths_are_found_before_the_package_is_imported():
    code = "import pickle; print(pickle.loads(b'cposthocdir.adapters.network\\nNetwork\\n.').__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "Network"


@pytest.mark.parametrize(("name", "shape"), [("rotation", (4, 1, 8, 8)), ("feature_noise", (20, 3))])
def test_a_shift_opens_under_its_released_paths(name, shape):
    x = torch.rand(shape)
    shift = make_shift(name).fitted(x)
    old = pickle.dumps(shift, 2).replace(b"shifts.catalogue", b"shifts")
    old = old.replace(b"shifts.columns", b"columns").replace(b"shifts.corruptions", b"corruptions")
    assert b"evaluation.shifts." not in old
    assert torch.equal(pickle.loads(old)(x, shift.severities[-1]), shift(x, shift.severities[-1]))
