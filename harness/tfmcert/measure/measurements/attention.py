"""What blocking derivatives through the attention scores removes (the paper's appendix C.4)."""

from tfmcert.measure.declarations import Figure, Measurement, prefixed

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
