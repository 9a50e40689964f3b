"""scikit-learn's transformers as bytes, through skops, with a narrower trust than skops' own.

skops builds each node of its schema by a named loader and a named type, and some loaders call their type. So both are
checked here, as a pair, before skops sees the bytes. Nothing that the bytes say widens what is trusted.
"""

import copy
import io
import json
import os
from collections.abc import Iterator
from functools import cache
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import scipy.special
import torch
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from torch import Tensor

from ..runtime.imports import require
from .checks import damaged

PROTOCOL = 2  # skops' older ones have other loaders, which read other keys

# Trees, neighbour trees and SVMs are left out: compiled code follows their indices unchecked
OBJECTS = {
    "cluster": "FeatureAgglomeration KMeans MiniBatchKMeans",
    "compose": "ColumnTransformer make_column_selector",
    "decomposition": "FactorAnalysis FastICA IncrementalPCA KernelPCA LatentDirichletAllocation MiniBatchNMF NMF PCA "
    "SparsePCA TruncatedSVD",
    "discriminant_analysis": "LinearDiscriminantAnalysis",
    "feature_extraction": "DictVectorizer FeatureHasher",
    "feature_extraction.text": "CountVectorizer HashingVectorizer TfidfTransformer TfidfVectorizer",
    "feature_selection": "GenericUnivariateSelect RFE SelectFdr SelectFpr SelectFromModel SelectFwe SelectKBest "
    "SelectPercentile VarianceThreshold",
    "impute": "KNNImputer MissingIndicator SimpleImputer",
    "impute._iterative": "IterativeImputer",
    "kernel_approximation": "AdditiveChi2Sampler Nystroem PolynomialCountSketch RBFSampler SkewedChi2Sampler",
    "linear_model": "BayesianRidge ElasticNet Lasso LinearRegression LogisticRegression Ridge",
    "pipeline": "FeatureUnion Pipeline",
    "preprocessing": "Binarizer FunctionTransformer KBinsDiscretizer KernelCenterer MaxAbsScaler MinMaxScaler "
    "Normalizer OneHotEncoder OrdinalEncoder PolynomialFeatures PowerTransformer QuantileTransformer RobustScaler "
    "StandardScaler TargetEncoder",
    "random_projection": "GaussianRandomProjection SparseRandomProjection",
}
FUNCTIONS = {"feature_selection": "chi2 f_classif f_regression mutual_info_classif"}
ROWS = ("_fit_X", "X_fit_")  # the attributes in which scikit-learn keeps training rows
MOST_GROWTH, SPARE_BYTES = 100, 2**26  # an archive may unpack to so many times its size, and so much more
MOST_RANGE = 2**20


def _path(value: Any) -> str:
    return f"{value.__module__}.{value.__name__}"


def _paths(table: dict[str, str]) -> set[str]:
    modules = {require(f"sklearn.{module}"): names.split() for module, names in table.items()}
    return {_path(getattr(module, name)) for module, names in modules.items() for name in names}


@cache
def _trusted() -> dict[str, set[str]]:
    """For each of skops' loaders, the types that it may build."""
    scalars = {_path(kind) for kind in np.sctypeDict.values()}
    plain = {f"builtins.{name}" for name in ("bool", "float", "int", "str", "object")}
    name_of = require("skops.io._utils", "skops").get_module
    ufuncs: list[Any] = [f for module in (np, scipy.special) for f in vars(module).values() if isinstance(f, np.ufunc)]
    ufuncs += [np.mean, np.median]
    return {
        "ObjectNode": {*_paths(OBJECTS), "posthocdir.pipeline.Pipeline"},
        "FunctionNode": {*_paths(FUNCTIONS), *(f"{name_of(f)}.{f.__name__}" for f in ufuncs)},
        "TypeNode": {*plain, *scalars, "numpy.number", "numpy.integer", "numpy.floating"},
        "NdArrayNode": {"numpy.ndarray", *scalars} - {"numpy.void", "numpy.bytes_"},  # those take a number for a size
        "MaskedArrayNode": {_path(np.ma.MaskedArray)},
        "SparseMatrixNode": {
            f"scipy.sparse._{form}.{form}_{kind}" for form in ("csr", "csc", "dia") for kind in ("matrix", "array")
        },
        "DTypeNode": {"numpy.dtype"},
        "RandomStateNode": {_path(np.random.RandomState)},
        "DictNode": {"builtins.dict"},
        "ListNode": {"builtins.list"},
        "SetNode": {"builtins.set"},
        "TupleNode": {"builtins.tuple", "sklearn.impute._iterative._ImputerTriplet"},
        "SliceNode": {"builtins.slice"},
        "JsonNode": {"builtins.str"},
        "ConstructorFromReduceNode": {"builtins.frozenset", "builtins.range"},
    }


def _nodes(tree: Any) -> Iterator[dict]:
    if isinstance(tree, dict) and isinstance(tree.get("__loader__"), str):
        yield tree
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from _nodes(child)


def _check_sizes(data: bytes) -> None:
    """By what the archive declares, before any of it is unpacked. A sparse matrix is an archive within it."""
    allowed = MOST_GROWTH * len(data) + SPARE_BYTES
    with ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > len(data):
            raise damaged("a transformer is compressed, which save() never does")
        for node in _nodes(json.loads(archive.read("schema.json"))):
            allowed -= archive.getinfo(node["file"]).file_size if "file" in node else 0
            if node["__loader__"] == "SparseMatrixNode":
                with ZipFile(io.BytesIO(archive.read(node["file"]))) as inner:
                    allowed -= sum(member.file_size for member in inner.infolist())
            if allowed < 0:
                raise damaged(f"a transformer unpacks to over {MOST_GROWTH} times its size")
            if node.get("__class__") == "range" and node["__loader__"] == "ConstructorFromReduceNode":
                ends = [json.loads(end["content"]) for end in node["content"]["content"]]
                if len(range(*ends)) > MOST_RANGE:
                    raise damaged(f"a transformer holds a range of over {MOST_RANGE:,} numbers")


def _types(data: bytes) -> tuple[list[str], list[str]]:
    """The trusted types in the bytes, and the rest."""
    with ZipFile(io.BytesIO(data)) as archive:
        schema = json.loads(archive.read("schema.json"))
    if schema["protocol"] < PROTOCOL:
        raise ValueError("The transformers are in an old protocol of skops, which save() never writes.")
    nodes = {(node["__loader__"], f"{node.get('__module__')}.{node.get('__class__')}") for node in _nodes(schema)}
    refused = {name for loader, name in nodes if name not in _trusted().get(loader, ())}
    return sorted({name for _, name in nodes} - refused), sorted(refused)


def _objects(step: Any) -> Iterator[Any]:
    """Everything that a step holds, in any container, once each."""
    waiting, seen = [step], {}
    while waiting:
        if isinstance(value := waiting.pop(), str | int | float) or id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        if isinstance(value, BaseEstimator | dict):
            waiting += (value if isinstance(value, dict) else vars(value)).values()
        elif isinstance(value, list | tuple | set | frozenset):
            waiting += value
        elif isinstance(value, np.ndarray) and value.dtype == object:
            waiting += value.ravel().tolist()


def _estimators(step: Any) -> Iterator[Any]:
    return (value for value in _objects(step) if isinstance(value, BaseEstimator))


def _within(indices: Any, size: int) -> bool:
    return not len(indices) or (np.min(indices) >= 0 and np.max(indices) < size)


def _fault(step: Any) -> str | None:
    """A setting that would reach for files, or an index that compiled code would follow out of its array."""
    for value in _objects(step):
        kind, own = type(value).__name__, vars(value) if isinstance(value, BaseEstimator) else {}
        if own.get("memory") is not None:
            return f"a {kind} with memory=, a folder that is read with pickle"
        if own.get("input", "content") != "content":
            return f"a {kind} with input={own['input']!r}, so that it takes text for files to read"
        if "vocabulary_" in own and not _within([*own["vocabulary_"].values()], len(own["vocabulary_"])):
            return f"a {kind} whose vocabulary has an index out of range"
        if "_n_features_outs" in own and [*own["_n_features_outs"]] != [*value._compute_n_features_outs()]:
            return f"a {kind} whose widths do not fit its categories"
        if isinstance(value, np.random.RandomState) and not 0 <= value.get_state()[2] <= 624:  # type: ignore[index]
            return "a random state with an index out of range"
        if sparse.issparse(value) and value.format != "dia":  # whose offsets may lie outside it
            width = value.shape[value.format == "csr"]
            ordered = value.format in ("csr", "csc") and (np.diff(value.indptr.astype(np.float64)) >= 0).all()
            if not (ordered and _within(value.indices, width)):
                return "a sparse matrix with an index out of range"
    return None


def _listed(columns: Any) -> Any:
    return columns.tolist() if type(columns).__module__.startswith("pandas") else columns


def dump_transformer(name: str, step: Any) -> Tensor:
    skops, cure = require("skops.io", "skops"), "This pipeline needs pickle or joblib."
    try:
        step = copy.deepcopy(step)
        for inner in _estimators(step):
            if "memory" in vars(inner):
                inner.memory = None
            if isinstance(inner, ColumnTransformer):  # a pandas Index selects as a list does
                inner._columns = [*map(_listed, inner._columns)]
                for key in ("transformers", "transformers_"):
                    vars(inner)[key] = [(*start, _listed(columns)) for *start, columns in vars(inner)[key]]
        data = skops.dumps(step)
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise TypeError(f"The step {name!r} cannot be saved without pickle ({error}). {cure}") from error
    if refused := _types(data)[1]:
        raise TypeError(f"The step {name!r} holds {', '.join(refused)}, which load() would not trust. {cure}")
    if fault := _fault(step):
        raise TypeError(f"The step {name!r} holds {fault}, which load() would not trust. {cure}")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def load_transformer(tensor: Tensor, may_name_cache: bool) -> Any:
    """An older release saved the folder of some steps' caches. If the file `may_name_cache`, that is dropped."""
    skops, data = require("skops.io", "skops"), tensor.numpy().tobytes()
    try:
        _check_sizes(data)
        trusted, refused = _types(data)
    except (BadZipFile, KeyError, TypeError) as error:
        raise ValueError(f"The file's transformers are damaged ({error}). Save the pipeline again.") from error
    if refused:
        raise ValueError(
            f"The file holds {', '.join(refused)}, which load() does not trust. If save() wrote it, install the "
            "versions of posthocdir and scikit-learn that did."
        )
    step = skops.loads(data, trusted=trusted)
    for inner in _estimators(step):
        if may_name_cache and "memory" in vars(inner):
            inner.memory = None
        if isinstance(jobs := vars(inner).get("n_jobs"), int | np.integer):  # `transform` may start so many processes
            inner.n_jobs = min(jobs, os.cpu_count() or 1)
    if fault := _fault(step):
        raise ValueError(f"The file holds {fault}, which load() does not trust. Use pickle for a pipeline of your own.")
    return step


def rows_kept(step: Any) -> Iterator[str]:
    """What a transformer holds of single training rows."""
    for inner in _estimators(step):
        kind = type(inner).__name__
        if any(name in vars(inner) for name in ROWS) or kind == "Nystroem":
            yield f"training rows, in the {kind} step"
