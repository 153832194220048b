"""What else the derivatives show: attention's part, the sources of interaction, permutations and validation."""

from dataclasses import asdict

from tfmcert.certification.first_order import permutation_statistics
from tfmcert.certification.validation import validate
from tfmcert.measure.case import Case
from tfmcert.measure.declarations import DERIVATIVES, Figure, Measurement, Values, prefixed

ATTENTION = Measurement(
    name="attention",
    meaning="How far the certificates fall when no derivative passes through the attention scores.",
    methods=("exact",),
    figures=(
        Figure("attention_x_sep_drop", "attention drop, X_sep"),
        Figure("attention_a_t_drop", "attention drop, A_T"),
        Figure("attention_through_scores", "curvature through the scores"),
        Figure("attention_past_scores", "curvature past the scores"),
        Figure("attention_cosine", "cosine of those two"),
    ),
    run=lambda case: prefixed("attention", case.certification.attention),
)


def _split(case: Case) -> Values:
    sources = case.certification.sources
    return {"sources": None if sources is None else [asdict(source) for source in sources]}


SOURCES = Measurement(
    name="sources",
    meaning="The joint residual by layer and kind of operation, in the record's details and the report.",
    methods=("exact",),
    conflict=lambda setting: "sources needs the one-pass engine" if setting.engine == "columns" else None,
    run=_split,
)


FIRST_ORDER = Measurement(
    name="first-order",
    meaning="How the gradient changes when the labels are permuted.",
    methods=(*DERIVATIVES, "none"),
    figures=(Figure("delta_perm", "Δperm, naive"), Figure("delta_perm_perp", "Δperm⊥"), Figure("ls", "LS")),
    run=lambda case: asdict(permutation_statistics(case.g, case.y, seed=case.setting.seed)),
)


VALIDATION = Measurement(
    name="validation",
    meaning="Eager Hessian products against central differences of the native-kernel gradient.",
    methods=(*DERIVATIVES, "none"),
    figures=(
        Figure("validation_passed", "the fraction of contexts that validate", shown=False),
        Figure("validation_max_error", "validation error, worst"),
        Figure("validation_median_error", "validation error, median", shown=False),
        Figure("validation_min_cosine", "validation cosine, worst", shown=False),
        Figure("validation_median_cosine", "validation cosine, median", shown=False),
        Figure("validation_matched_columns", "the fraction of Hessian columns that match", shown=False),
        Figure("validation_step", "step of the differences", "standard deviations", shown=False),
        Figure("validation_hessian_over_gradient", "|H| / |gradient|", shown=False),
    ),
    run=lambda case: prefixed("validation", validate(case.g, case.y, case.setting.seed, case.progress)),
)
