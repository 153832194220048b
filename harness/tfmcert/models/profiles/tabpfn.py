"""What TabPFN's signature does not say, and the outputs that only it offers, from the source of tabpfn 9.2.

No subsample's size lets two classes tie for its last row, since NumPy breaks that tie differently by processor.
"""

from functools import partial
from pathlib import Path
from typing import Any
from unittest import SkipTest

import numpy as np
import torch

from tfmcert.contracts.case import Choice, Pair, Variant, declaring
from tfmcert.contracts.inspections import inspection
from tfmcert.contracts.profile import PROMISES, Profile
from tfmcert.contracts.refusals import INPUTS
from tfmcert.contracts.trial import Trial
from tfmcert.estimator import Task
from tfmcert.models.refits import device_of
from tfmcert.models.tabpfn_architecture import RELEASED_PRESETS
from tfmcert.models.weights import miniature_path

QUANTIZED = 0.05
"""By default the cache is held in 8 bits."""
LABEL_TRANSFORMS = ("safepower", "quantile_norm", "quantile_uni", "1_plus_log", "robust")
TUNING = dict(calibrate_temperature=True, tuning_n_folds=1, tuning_holdout_frac=0.5)
NO_PRODUCTS: dict[str, Any] = dict(POLYNOMIAL_FEATURES="no")
"""The v2.6 checkpoint asks for products of columns, which would otherwise reach a variant that is not about them."""
SETTINGS = "tabpfn.settings:settings.tabpfn"


def output_types(model: Any, Q: Any) -> Pair:
    """Each output is the same alone as in the full one, whose distribution has that mean and that median."""
    full = model.predict(Q, output_type="full")
    distribution, logits = full["criterion"], full["logits"]
    derived = [summary(logits.to(distribution.borders)).cpu() for summary in (distribution.mean, distribution.median)]
    alone = [model.predict(Q, output_type=name) for name in ("mean", "median", "mode")]
    found = [full["mean"], full["median"], full["mode"], full["quantiles"][4], *derived]
    return np.array(found, dtype=float), np.array([*alone, alone[1], *alone[:2]], dtype=float)


def log_score(model: Any, Q: Any, y: Any, covers: bool = False) -> Pair:
    """The borders ascend, and the buckets' probabilities sum to one. A baseline keeps the density and its tails."""
    full = model.predict(Q, output_type="full")
    distribution, logits = full["criterion"], full["logits"]
    assert (distribution.borders.diff() > 0).all(), "the borders of the buckets do not ascend"
    assert (logits.double().exp().sum(-1) - 1).abs().max() < 1e-2, "the buckets' probabilities do not sum to one"
    values = np.append(np.quantile(y, [0, 0.5, 1]), y.mean() + y.std() * np.array([-4.1, -2.1, 4.1]))
    labels = torch.tensor(values).to(distribution.borders)
    scores = torch.stack([distribution(logits.to(label), label.expand(len(Q))) for label in labels])
    assert not covers or scores[:3].isfinite().all(), "a label of the context has no density"
    # Not far past 60 nats float32 underflows, and that is no fault.
    kept = scores.clamp(max=60).asinh().double().cpu().numpy()
    return kept, kept


def logits(model: Any, Q: Any) -> Pair:
    """With one member, the probabilities are the softmax of the logits, and of the raw ones over the temperature."""
    scores = np.stack([model.predict_logits(Q), model.predict_raw_logits(Q)[0] / model.softmax_temperature])
    return torch.tensor(scores).double().softmax(-1).numpy(), np.array([model.predict_proba(Q)] * 2, dtype=float)


def save_fit_state(model: Any, path: Path) -> Path:
    """No other file may change, though it, or the folder, is named like the saved one."""
    root, name = path.parent, path.with_suffix(".tabpfn_fit").name
    for folder in (root / "plain", root / name):
        folder.mkdir()
        path = folder / name
        neighbours = {path.with_suffix(suffix) for suffix in ("", ".zip", ".tmp")}
        for neighbour in neighbours:
            neighbour.write_text("kept")
        expected = {path, *root.rglob("*")}
        model.save_fit_state(path)
        assert set(root.rglob("*")) == expected, "saving removed a neighbouring file, or left one"
        assert all(each.read_bytes() == b"kept" for each in neighbours), "saving overwrote a neighbouring file"
    return path


def load_fit_state(kind: Any, path: Path, device: str) -> Any:
    return kind.load_from_fit_state(path, device=device)


def several_tables(trial: Trial) -> None:
    """Tables that are predicted in one batch get the answers that each gets alone."""
    method = "predict_batched" if trial.specimen.task == "regression" else "predict_proba_batched"
    if not trial.specimen.has(method):
        raise SkipTest(f"this release has no {method}")
    X, y, Q = trial.table()
    other = 2 * X[::-1], (3 * y + 9 if y.dtype.kind == "f" else y), 2 * Q
    batch = ([first, second] for first, second in zip((X, y, Q), other, strict=True))
    found = trial.tape.call("found", np.array, trial.tape.method("output", trial.make(), method, *batch), dtype=float)
    trial.agree(found, trial.tape.call("expected", np.stack, [trial.usual, trial.answer(*other)]))


def fine_tuning(arguments: Any, role: str) -> tuple[type, dict[str, Any]]:
    from tabpfn import finetuning

    own = {name: arguments[name] for name in ("model_path", "inference_precision", "inference_config")}
    members = {f"n_estimators_{stage}": 2 for stage in ("finetune", "validation", "final_inference")}
    more = {"epochs": 1, "device": arguments["device"], f"extra_{role.lower()}_kwargs": own}
    return getattr(finetuning, f"FinetunedTabPFN{role}"), members | more


def configured(members: int | None = None, **config: Any) -> dict[str, Any]:
    return {"inference_config": config} | ({"n_estimators": members} if members else {})


def transformed(*members: Any, **config: Any) -> dict[str, Any]:
    return configured(PREPROCESS_TRANSFORMS=[dict(name=m) if isinstance(m, str) else m for m in members], **config)


def _options(task: Task) -> dict[str, Variant]:
    budget = dict(categorical_name="ordinal", max_features_per_estimator=3)
    # The temperature is the best of a grid with steps of 0.01, so another processor can tip a near tie by one step.
    tuned = partial(Variant, floor=0.01, learns=True, cost=2)
    seeded = configured(SUBSAMPLE_SAMPLES=0.75) | dict(tuning_config=TUNING, random_state=np.random.default_rng(0))
    # Untransformed values hash alike on every processor.
    hashed = transformed("none", FINGERPRINT_FEATURE=True, ENABLE_GPU_PREPROCESSING=False, **NO_PRODUCTS)
    role = "Regressor" if task == "regression" else "Classifier"
    options = {
        "ensemble": Variant(as_given=("n_estimators",), learns=True, crossed=False),
        "fingerprint": Variant(hashed, hashes=True, learns=True),
        "transform-normal": Variant(transformed("quantile_norm", "quantile_norm_coarse"), learns=True),
        "subsampled": Variant(configured(SUBSAMPLE_SAMPLES=24)),
        "subsampled-share": Variant(configured(SUBSAMPLE_SAMPLES=0.55), learns=True),
        "listed-rows": Variant(configured(2, SUBSAMPLE_SAMPLES=[[*range(30)], [*range(10, 40)]]), crossed=False),
        # The constant column is dropped, which moves the declared one.
        "declared-categories": Variant(dict(categorical_features_indices=[4]), table=("discrete", "constant-column")),
        # The components of these strings move with the processor, so only the outputs' shape and finiteness count.
        "text": Variant(configured(TRANSFORM_TEXT=True), table=("identifiers",), floor=1.0, crossed=False),
        "infinities": Variant(configured(PASSTHROUGH_INF=True), table=("infinite",), crossed=False),
        "with-dates": Variant(configured(TRANSFORM_DATES=True), table=("tables/dates",)),
        "tuned": tuned(dict(tuning_config=TUNING)),
        "seeded-by-generator": tuned(seeded, crossed=False),
        "fine-tuned": Variant(build=partial(fine_tuning, role=role), learns=True, cost=8),
    }
    for name in ("norm_and_kdi", "adaptive"):
        options[f"transform-{name}-in-budget"] = Variant(
            transformed(dict(budget, name=name), **NO_PRODUCTS), crossed=False
        )
    if task == "classification":
        folds = dict(tuning_config=dict(TUNING, tuning_n_folds=2))
        return options | {"tuned-rare-class": tuned(folds, table=("rare-class",), crossed=False)}
    labels = {name: configured(REGRESSION_Y_PREPROCESS_TRANSFORMS=(name,)) for name in LABEL_TRANSFORMS}
    return options | {
        name: Variant(each, learns=name != "1_plus_log", crossed=name in LABEL_TRANSFORMS[:2], cost=1.4)
        for name, each in labels.items()
    }


def _relations() -> list[Choice]:
    scored = partial(inspection, unit=10.0, task="regression", plan="alone")
    covering = partial(log_score, covers=True)
    # In a mixture one member covers for another's empty bucket, and a low temperature gives a small network thin tails.
    one = ("n_estimators=1", "options/safepower")
    relations = [
        inspection("output-types", output_types, task="regression", most_rows=2, cost=4),
        scored("log-score/plain", covering, implies=("v3",)),
        scored("log-score/outlying-labels", log_score, implies=("v3", "outlying-labels")),
        scored("log-score/one-member", covering, implies=one),
        scored("log-score/sharp", log_score, implies=(*one, "softmax_temperature=0.25")),
        inspection("logits", logits, task="classification", implies=(one[0], "softmax_temperature=0.25"), plan="alone"),
    ]
    batched = declaring(relations, "routes", "own")(
        takes=("learns",), excludes=("route",), tags=("package",), cost=3, most_rows=4
    )
    batched(several_tables)
    return relations


def profile(estimator: Any, task: Task) -> Profile:
    device, other_task = device_of(estimator), "classification" if task == "regression" else "regression"
    routes = {
        "cache": Variant(dict(fit_mode="fit_with_cache"), floor=QUANTIZED),
        "exact-cache": Variant(dict(fit_mode="fit_with_cache", kv_cache_precision="auto")),
        "low-memory": Variant(dict(fit_mode="low_memory")),
        "memory-saving": Variant(dict(memory_saving_mode=True)),
        "query-chunks": Variant(settings={f"{SETTINGS}.max_batched_test_rows": 3}, cost=2),
        "larger-query-chunks": Variant(settings={f"{SETTINGS}.max_batched_test_rows": 4096}, crossed=False),
        "member-by-member": Variant(settings={f"{SETTINGS}.max_batched_estimator_rows": 0}),
    }
    if not device.startswith("mps"):  # Apple's GPUs have no float64.
        routes["double"] = Variant(dict(inference_precision=torch.float64), floor=QUANTIZED)
    released = {name: configured(**{**NO_PRODUCTS, **preset}) for name, preset in RELEASED_PRESETS.items()}
    presets = {name: Variant(options, learns=True, cost=1.5) for name, options in released.items()}
    # "auto" precision is bfloat16 on some processors.
    as_given = ("n_estimators", "inference_precision", "inference_config")
    presets["default"] = Variant(as_given=as_given, coarse=True, learns=True, cost=4)
    # Past 200,000 cells it saves memory, and past a million its SVD is a randomized one.
    first = {**RELEASED_PRESETS["v3"], "PREPROCESS_TRANSFORMS": RELEASED_PRESETS["v3"]["PREPROCESS_TRANSFORMS"][:1]}
    million = Variant(configured(1, **first), size=dict(rows=5010, columns=200), cost=1000, crossed=False)
    promises: dict[str, Any] = {promise: {} for promise in PROMISES if promise not in ("column-order", "class-order")}
    refusable = {"repeated", "jumbled", "featureless", "classes", "invalid", "reordered", "tiny", "dates", "durations"}
    return Profile(
        promises=promises | {"idle-columns": configured(**NO_PRODUCTS)},
        # Features reach the network in float32, and a column with few values is taken for categories.
        exceptions=dict.fromkeys(("feature-shift", "feature-scale"), ("*", "unusual"))
        | dict.fromkeys(("label-shift", "label-scale"), ("fine-tuned",)),
        accepts=INPUTS.keys() - refusable,
        routes=routes,
        options=_options(task),
        presets=presets,
        values={
            "softmax_temperature": [0.25],
            "inference_config.OUTLIER_REMOVAL_STD": [1.5, None],
            "inference_config.POLYNOMIAL_FEATURES": [3],
            **({"inference_config.SAMPLE_SUBSAMPLING_METHOD": ["balanced"]} if task == "regression" else {}),
            "inference_config.FEATURE_SUBSAMPLING_CONSTANT_FEATURE_COUNT": [1],
        },
        left_out={
            "fit_mode": "its other mode is for fine-tuning",
            "differentiable_input": "it selects another interface than fit",
            "inference_config.PREPROCESS_TRANSFORMS.differentiable": "it selects another interface than fit",
            "inference_precision": "it is varied by name",
            "tuning_config*": "its search for thresholds takes minutes, and departs from the likeliest class",
            "inference_config.FINGERPRINT_FEATURE": "it is varied by name",
            "inference_config.SUBSAMPLE_SAMPLES": "it is varied by name",
            "inference_config.MAX_NUMBER_OF_*": "it is a limit, which the contracts lift",
            "inference_config.MAX_CPU_SAMPLES": "it is a limit, which the contracts lift",
            "inference_config.FIX_NAN_BORDERS_AFTER_TARGET_TRANSFORM": "it switches a repair off",
            "ignore_pretraining_limits": "the long tables need it",
            "inference_config.N_ESTIMATORS": "n_estimators overrides it",
            "inference_config.SOFTMAX_TEMPERATURE": "softmax_temperature overrides it",
        },
        wrong_weights={"other-task": dict(model_path=str(miniature_path("tabpfn-v3", other_task)))},  # type: ignore[arg-type]
        # Past 500 columns each member sees a part of them.
        sizes={"long": dict(rows=1030), "wide": dict(rows=16, columns=510), "ten-classes": dict(rows=60, classes=10)},
        large={"million-cells": million},
        cases={
            "routes/subsampled-low-memory/plain": ["low-memory", "subsampled", "options/safepower"],
            "large/levels-off/cache": ["levels-off", "routes/cache", "larger-query-chunks"],
            **{f"outputs/labels-count/{name}": ["labels-count", f"options/{name}"] for name in LABEL_TRANSFORMS},
        },
        # One rounding redraws a row's fingerprint.
        steady=Variant(
            configured(2, FINGERPRINT_FEATURE=False)
            | dict(inference_precision=torch.float32, ignore_pretraining_limits=True)
        ),
        plainest=Variant(configured(1, CLASS_SHIFT_METHOD=None)),
        stable=True,
        many_queries=4200,
        saving={"plain": (save_fit_state, partial(load_fit_state, device=device))},
        contracts=_relations(),
    )
