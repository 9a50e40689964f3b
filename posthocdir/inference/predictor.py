"""The one object that answers a batch, for every method and task."""

import math
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.batch import Batch, check_finite, check_inputs
from ..dirichlet.measures import entropy
from ..evaluation.conformal import nonconformity
from ..evaluation.measures import measured
from ..fitting.reference import Reference
from ..fitting.reweighting import VectorScaling
from ..fitting.risk import RiskModel, doubted
from ..fitting.row_score import RowScore
from ..models.activations import Activations
from ..models.headed import Head, NetworkWithHead, Outputs
from ..models.network import Network
from ..results import Uncertainty, with_origin
from ..runtime.arrays import Arrays, float32_floor, on_cpu, spread_over
from ..runtime.fitted import FittedModule
from ..runtime.precision import head_precision
from ..tasks.answers import padded_together, padding_of
from ..tasks.layouts import Grid, at_centres
from ..tasks.masks import MASKED, on_offer
from .correction import Correction

FIELDS = tuple(field.name for field in fields(Uncertainty))
SERVED = (*FIELDS, "causes", "own_score", "own_probs")  # the last three are for a monitor
BY_CLASS = ("probs", "alpha", "own_probs")
BY_PREDICTION = ("label", "risk", "cost", "total", "aleatoric", "epistemic")
PADDED = (*BY_CLASS, *BY_PREDICTION, "position_score", "position_is_ood", "abstains", "in_set")
CALIBRATED = ("position_thresholds", "row_score", "risk_model", "span_risk_model", "vector_scaling", "implied_prior")
OPTIONAL = (*CALIBRATED, "prior", "reference", "correction")
NO_HEAD = Head()  # stands in for a posterior of several passes, whose rows lie where the last features do
LOCATED_POSITIONS = 4096  # at a time


class Predictor(FittedModule):
    """A fitted method with its thresholds and its decisions. Estimators, reports and export all ask this.

    An answer takes two steps. `measure` runs the method and scores each row, and `decide` applies the thresholds.
    """

    network: Network  # the user's model, which also says how their data splits into inputs and labels
    method: nn.Module  # a `NetworkWithHead` or a `SampledNetwork`
    classes: np.ndarray
    false_alarm_rate: float  # the one that the thresholds were set for
    threshold: float
    position_threshold: float = 0.0
    position_thresholds: Tensor | None  # by predicted class, where some have one of their own
    row_score: RowScore | None  # pools the positions' scores, where a row has several
    risk_model: RiskModel | None
    span_risk_model: RiskModel | None  # from the highest risk among an entity's words to its own
    calibration: str = "temperature"  # the estimator's setting
    vector_scaling: VectorScaling | None
    implied_prior: Tensor | None  # the classes' shares under which the probabilities are calibrated
    prior: Tensor | None  # their shares in deployment, if those are others
    conformal: dict[str, Any] | None = None  # the rules of `prediction_sets` and `abstaining`
    abstention: dict[str, Any] | None = None
    held_out_errors: list[int] | None = None  # of the validation rows, by `diagnostics.error_count`
    reference: Reference | None  # what is kept of the held-out rows
    correction: Correction | None  # what `update` has taught

    def __init__(self, **fields: Any) -> None:
        absent = dict.fromkeys(OPTIONAL)
        super().__init__(**{**absent, **fields})  # a class's default would hide a module
        self.one_pass = isinstance(self.method, NetworkWithHead)
        # Thresholds are kept in float64, and compared as plain numbers that give the same result in float32
        rule = self.abstention or {}
        limits = (
            self.threshold,
            self.position_threshold,
            rule.get("threshold", 0),
            rule.get("score_threshold", math.inf),
        )
        self.row_limit, self.position_limit, self.answer_limit, self.answer_score_limit = float32_floor(limits).tolist()
        self.answer_limits = float32_floor(rule["thresholds"]).tolist() if "thresholds" in rule else None
        self.costs = rule["costs"].tolist() if "costs" in rule else None
        self.set_limits = None if self.conformal is None else self.conformal["thresholds"].tolist()
        self.least_probs = (
            None if self.conformal is None else (-float32_floor(self.conformal["thresholds"] - 1)).tolist()
        )

    @property
    def head(self) -> Head:
        method: Any = self.method
        return method.head if self.one_pass else NO_HEAD

    @property
    def observed(self) -> Network:
        """The network whose activations the head reads, which may be a trained copy of the user's."""
        method: Any = self.method
        return method.network if self.one_pass else self.network

    @property
    def mark(self) -> str:
        """The same for predictors whose answers, before any update's term, are the same."""
        return repr(self.threshold) if self.reference is None else self.reference.mark

    def for_serving(self) -> "Predictor":
        """Without what only a monitor or an update needs."""
        correction = None if self.correction is None else self.correction.replaced(taught=None)
        return self.replaced(reference=None, correction=correction)

    def forward(self, inputs: dict[str, Tensor]) -> Outputs:
        """Tensors keyed as `Uncertainty` is, with class indices for labels. A NaN score is flagged."""
        outputs = self.decide(self.measure(inputs))
        return {name: outputs[name] for name in SERVED if name in outputs}

    def measure(self, inputs: dict[str, Tensor], seen: Activations | None = None) -> Outputs:
        """The method's answer, with a "label" for each prediction and a "score" for each row. `seen` saves a pass.

        An update's term costs a posterior of several passes one more, for its features.
        """
        task, correction = self.network.task, self.correction
        if seen is None and (self.one_pass or correction is not None):
            seen = self.observed(inputs)
        with head_precision():
            if self.one_pass and seen is not None:
                outputs = {**self.head.answer(seen, task), "logits": seen.logits, "scale": seen.scale}
            else:
                outputs = self.method(inputs, task)
            if "label" not in outputs:
                outputs["label"] = outputs["probs"].max(1).indices
            if task.layout.has_positions:
                outputs |= self._by_row(outputs, self.network.real(inputs, outputs["logits"]))
            points, own = outputs.pop("points", None), outputs["score"]
            if correction is not None and seen is not None:
                points = self.coordinates(seen, outputs.get("real")) if points is None else points
                outputs["score"], outputs["change"] = correction(points, own, outputs.get("causes"))
                outputs["own_score"] = own
        # A value that is not finite must reach the score
        taint = _row_sums(outputs["logits"]) + _row_sums(outputs.pop("scale"))
        outputs["score"] = outputs["score"] + (taint - taint)
        return outputs

    def _by_row(self, outputs: Outputs, real: Tensor | None) -> Outputs:
        """Each row's score and mean causes, from those of its positions. "real" is there only if some are padding."""
        scores = outputs["score"]
        mask = torch.ones_like(scores, dtype=torch.bool) if real is None else real
        score = scores.flatten(1).amax(1) if self.row_score is None else self.row_score(scores, mask)
        found = {"position_score": scores, "mask": mask, "score": score} | ({} if real is None else {"real": real})
        return found | ({"causes": _position_means(outputs["causes"], real)} if "causes" in outputs else {})

    def decide(self, measures: Outputs) -> Outputs:
        """What `measure` gave, arranged as `Uncertainty` is, with the risk and every decision."""
        task, outputs = self.network.task, dict(measures)
        offered = None if task.likelihood.independent else on_offer(outputs["logits"])
        with head_precision():
            outputs |= self._chosen(self._reweighted(outputs, offered), offered)
        if not task.single:
            arranged = (name for name in (*BY_CLASS, *BY_PREDICTION) if name in outputs)
            outputs |= {name: task.arranged(outputs[name], name in BY_CLASS) for name in arranged}
        outputs["is_ood"] = ~(outputs["score"] <= self.row_limit)
        if task.layout.has_positions:
            limits = self.position_thresholds
            outputs["position_is_ood"] = ~(
                outputs["position_score"] <= (self.position_limit if limits is None else limits[measures["label"]])
            )
        if rule := self.abstention:
            values, by_class = measured(outputs, rule["measure"]), self.answer_limits
            answers = values <= (
                self.answer_limit if by_class is None else values.new_tensor(by_class)[outputs["label"]]
            )
            outputs["abstains"] = ~(answers & spread_over(outputs["score"] <= self.answer_score_limit, answers))
        if rule := self.conformal:
            outputs["in_set"] = self._in_set(outputs["probs"], rule)
            outputs["in_set"] = (
                outputs["in_set"] if offered is None else outputs["in_set"] & task.arranged(offered, True)
            )
        outputs |= {name: task.likelihood.public(outputs[name]) for name in ("probs", "own_probs") if name in outputs}
        if (real := outputs.pop("real", None)) is not None:
            outputs |= {name: self._padded(name, outputs[name], real) for name in PADDED if name in outputs}
        return outputs

    def _reweighted(self, outputs: Outputs, offered: Tensor | None) -> Outputs:
        """After vector scaling, the classes on offer and the prior. The first and the last also move the label."""
        scaling, prior, probs = self.vector_scaling, self.prior, outputs["probs"]
        if scaling is None and prior is None:
            if offered is None:
                return outputs
            kept = probs * offered
            return _with_probs(
                outputs, torch.where(offered.all(1, keepdim=True), probs, kept / kept.sum(1, keepdim=True))
            )
        logs = probs.clamp_min(1e-37).log()
        logs = logs if scaling is None else logs + scaling(outputs["logits"], self.network.task.likelihood)
        logs = logs if offered is None else logs.masked_fill(~offered, MASKED)
        if prior is not None and self.implied_prior is not None:
            outputs = outputs | {"own_probs": logs.softmax(1)}
            logs = logs + spread_over((prior / self.implied_prior).log()[None], logs)
        return _with_probs(outputs, logs.softmax(1)) | {"label": logs.argmax(1)}

    def _chosen(self, outputs: Outputs, offered: Tensor | None) -> Outputs:
        """With the "risk" and, if there are costs, with the cheapest answer as the "label" and its expected "cost"."""
        probs, label, model = outputs["probs"], outputs["label"], self.risk_model
        risk = doubted(probs, label)
        if model is not None and self.prior is None:  # it was fitted at the held-out rows' shares
            risk = model(risk, outputs.get("rival"))
        if self.costs is None:
            return outputs | {"risk": risk}
        expected = (probs.movedim(1, -1) @ probs.new_tensor(self.costs)).movedim(-1, 1)
        cost, cheapest = (expected if offered is None else expected.masked_fill(~offered, -MASKED)).min(1)
        return outputs | {
            "label": cheapest,
            "cost": cost,
            "risk": risk.where(cheapest == label, doubted(probs, cheapest)),
        }

    def _in_set(self, probs: Tensor, rule: dict[str, Any]) -> Tensor:
        public = self.network.task.likelihood.public
        if rule["score"] == "plain":  # 1 − p ≤ λ, in one operation
            return public(probs) >= probs.new_tensor(self.least_probs)
        scores = public(nonconformity(probs, rule["score"], "rescaled" in rule))
        return scores <= scores.new_tensor(self.set_limits)

    def _padded(self, name: str, values: Tensor, real: Tensor) -> Tensor:
        real, filler = spread_over(real, values), padding_of(name, len(self.classes))
        if values.dtype is torch.bool:  # ONNX Runtime has no `where` for those
            return values | ~real if filler else values & real
        return torch.where(real, values, values.new_full((), filler))

    def coordinates(self, maps: Activations, real: Tensor | None = None) -> Tensor:
        """Each row in the space where the score measures distances: the mean of its positions there."""
        layout = self.network.task.layout
        if not layout.has_positions:
            return self.head.coordinates(maps)
        return _position_means(self._at_positions(lambda seen: {"": self.head.coordinates(seen)}, maps)[""], real)

    def _at_positions(self, work: Any, maps: Activations) -> Outputs:
        """What `work` gives for flat activations, as maps."""
        layout = self.network.task.layout
        found = maps.flattened(layout).in_slices(work, LOCATED_POSITIONS)
        return {name: layout.unflatten(values, maps.features) for name, values in found.items()}

    def outputs(self, batch: Batch, seen: Activations | None = None) -> Arrays:
        """The checked answer to one batch, with the model's "logits" and, if the batch has labels, those as "y"."""
        with torch.inference_mode():
            try:
                measures = self.measure(batch.inputs, None if seen is None else seen.to(self.network.device))
            except (RuntimeError, ValueError) as error:
                self.network.blame_shape(batch, error)
                raise
            outputs = _arrays(self.decide(measures))
            if not np.isfinite(outputs["score"]).all():
                outputs = _arrays(self.decide(self._mended(measures, batch)))
            if batch.y is not None:
                y = self.network.labels_on(batch, measures["logits"])
                outputs["y"] = self.network.task.arranged(y).numpy(force=True)
        return outputs

    def judged(self, batch: Batch, seen: Activations | None = None) -> Arrays:
        """`outputs`, on the masks' grid if the logits lie on another. Each pixel then has its cell's answer."""
        outputs, task = self.outputs(batch, seen), self.network.task
        if batch.y is None or not isinstance(task.layout, Grid):
            return outputs
        logits = torch.from_numpy(outputs["logits"])
        y = batch.y.cpu().long() if task.likelihood.independent else task.layout.masks(batch.y.cpu().long(), logits)
        if (grid := y.shape[2 - logits.ndim :]) == logits.shape[2:]:
            return outputs
        cells = at_centres(torch.arange(logits[0, 0].numel()).view(1, 1, *logits.shape[2:]), grid)[0, 0].numpy()
        maps = {name: outputs[name] for name in (*PADDED, "mask") if name in outputs}
        spread = {name: x.reshape(len(x), -1, *x.shape[1 + len(grid) :])[:, cells] for name, x in maps.items()}
        return outputs | spread | {"y": task.arranged(y).numpy(), "logits": at_centres(logits, grid).numpy()}

    def _mended(self, measures: Outputs, batch: Batch) -> Outputs:
        """Refuse rows that are not finite. Those that are only so large that the head overflows get a flag."""
        overflowed, seen = ~measures["score"].isfinite(), self.seen(batch)
        measures = self.measure(batch.inputs, seen.to(self.network.device))
        check_finite([measures["score"]], "The scores", "Check the scale of the inputs.", batch)
        flagged = float(np.nextafter(np.float32(self.row_limit), np.float32(np.inf)))
        return measures | {"score": measures["score"].where(~overflowed, measures["score"].clamp_min(flagged))}

    def seen(self, batch: Batch) -> Activations:
        """Checked activations on the CPU, with any huge row shrunk."""
        check_inputs(batch)
        try:
            return self.observed.observe([batch])
        except RuntimeError as error:
            self.observed.blame_shape(batch, error)
            raise

    @torch.no_grad()
    def place(self, batch: Batch, seen: Activations | None = None) -> Tensor:
        """`coordinates` of a batch, on the CPU."""
        maps = (self.seen(batch) if seen is None else seen).to(self.network.device)
        with head_precision():
            return self.coordinates(maps, self.network.real(batch.inputs, maps.logits)).cpu()

    def located(self, batch: Batch) -> tuple[Arrays, Tensor]:
        """Outputs and coordinates, from one pass where the method allows."""
        seen = self.seen(batch)
        return self.outputs(batch, seen), self.place(batch, seen)

    @torch.inference_mode()
    def explain(self, batch: Batch) -> tuple[Arrays, Arrays]:
        """The parts of each row's score, and the outputs. Positions count as much as they do in their row's score."""
        layout, maps = self.network.task.layout, self.seen(batch).to(self.network.device)
        outputs = self.outputs(batch)
        with head_precision():
            parts = self._at_positions(self.head.explain, maps)
            if self.row_score is not None:
                scores, mask = (
                    torch.tensor(outputs[name], device=maps.logits.device) for name in ("position_score", "mask")
                )
                shares = self.row_score.shares(scores, mask)
                parts = {
                    name: _row_sums(shares * layout.resized(x, maps.logits).where(mask, 0)) for name, x in parts.items()
                }
        update = {} if self.correction is None else {"update": self.correction.scale.spread * outputs["change"]}
        return _arrays(parts) | update, outputs

    def collected(self, batches: Iterable[Batch], names: Iterable[str]) -> Arrays:
        """Those of the outputs `names` that there are, padded to the largest batch."""
        parts = [{name: part[name] for name in names if name in part} for part in map(self.outputs, batches)]
        return padded_together(parts, len(self.classes))

    def named(self, label: np.ndarray) -> np.ndarray:
        """The field ``label``, from class indices."""
        return self.network.task.likelihood.named(label, self.classes)

    def uncertainty(self, outputs: Arrays) -> Uncertainty:
        named = {**outputs, "label": self.named(outputs["label"])}
        result = Uncertainty(*map(named.get, FIELDS))  # type: ignore[arg-type]
        return with_origin(
            result,
            self.classes,
            self.mark,
            outputs.get("own_score", result.score),
            outputs.get("causes"),
            outputs.get("own_probs"),
        )

    def answer(self, batches: Iterable[Batch]) -> Uncertainty:
        return self.uncertainty(self.collected(batches, SERVED))


def _with_probs(outputs: Outputs, probs: Tensor) -> Outputs:
    """With another mean, and as much evidence. The score stays as it is."""
    found = outputs | {"probs": probs, "total": entropy(probs, 1)}
    if "epistemic" in outputs:
        epistemic = outputs["epistemic"].minimum(found["total"])
        found |= {"epistemic": epistemic, "aleatoric": found["total"] - epistemic}
    return found | (
        {"alpha": outputs["alpha"] * (probs / outputs["probs"].clamp_min(1e-37))} if "alpha" in outputs else {}
    )


def _row_sums(x: Tensor) -> Tensor:
    return x if x.ndim == 1 else x.sum(tuple(range(1, x.ndim)))


def _position_means(x: Tensor, real: Tensor | None) -> Tensor:
    """From (rows, channels, *positions) to (rows, channels)."""
    if real is None:
        return x.flatten(2).mean(2)
    return torch.where(real[:, None], x, 0).sum(2) / real.to(x).sum(1, keepdim=True).clamp_min(1)


def _arrays(outputs: Outputs) -> Arrays:
    return {name: value.numpy() for name, value in on_cpu(outputs).items()}
