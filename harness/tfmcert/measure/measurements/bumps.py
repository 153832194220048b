"""The paper's own test of default predictions."""

from functools import partial

from tfmcert.black_box.bumps import bump_test, ridge_weights
from tfmcert.black_box.refitting import Refitter
from tfmcert.measure.case import Case
from tfmcert.measure.declarations import Figure, Measurement, Values, prefixed


def _bump(case: Case) -> Values:
    (X, X_held_out), model = case.features, case.subject.model
    X_query = X_held_out[: case.setting.queries]
    member = Refitter(partial(model.estimator, default=False), X, X_query) if model else None
    single = member and (lambda y: member(y)[:, 0])
    weights = ridge_weights(X, X_query)
    return prefixed(
        "bumps", bump_test(lambda y: case.refitter(y)[:, 0], case.context.y, weights, single, case.setting.seed)
    )


BUMPS = Measurement(
    name="bumps",
    meaning="The paper's four-point test along two tangent bumps, on the ensemble and on one member.",
    methods=("black-box",),
    figures=(
        Figure("bumps_response", "bump response", "standard deviations"),
        Figure("bumps_floor", "bump floor", "standard deviations"),
        Figure("bumps_coupled_response", "bump response, coupled control", "standard deviations"),
        Figure("bumps_factor", "bump response / floor", shown=False),
        Figure("bumps_single_response", "bump response of one member", "standard deviations", shown=False),
        Figure("bumps_complete_over_single", "bump response, ensemble / member"),
    ),
    run=_bump,
)
