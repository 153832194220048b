"""Whether the derivatives that are certified are those of the network as it really runs."""

from tfmcert.certification.validation import validate
from tfmcert.measure.declarations import DERIVATIVES, Figure, Measurement, prefixed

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
        Figure("validation_step", "step of the differences", "label deviations", shown=False),
        Figure("validation_hessian_over_gradient", "|H| / |gradient|", shown=False),
    ),
    run=lambda case: prefixed("validation", validate(case.g, case.y, case.setting.seed, case.progress)),
)
