"""A model with an adapter, and one set of its weights."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tfmcert.derivatives.products import predictions_at
from tfmcert.geometry.manifold import Array
from tfmcert.measure.declarations import DERIVATIVES, TASKS, SubjectKind, Task
from tfmcert.measure.record import Weights
from tfmcert.measure.subjects.protocol import Mapped, Provenance, Subject
from tfmcert.models import registry
from tfmcert.models.model import Model
from tfmcert.provenance.code import modules_of

if TYPE_CHECKING:
    from tfmcert.measure.case import Case
    from tfmcert.measure.setting import Setting


@dataclass
class Adapted(Subject):
    model: Model
    as_ensemble: bool = False
    """Whether it is measured as the default ensemble, and not as the one member that is differentiated."""

    @property
    def task(self) -> Task:
        return self.model.task

    def provenance(self) -> Provenance:
        model, checkpoint = self.model, self.model.checkpoint
        weights = Weights(
            kind=checkpoint.kind,
            description=checkpoint.description,
            sha256=checkpoint.sha256,
            revision=checkpoint.revision,
        )
        # Another's adapter may reach its model by a route that no import statement shows.
        reached = [] if model.name in registry.BUILT_IN else [model.estimator(default=False)]
        unread = () if self.as_ensemble else model.ensemble_only_options
        return Provenance(
            weights,
            [*registry.named_in(model.name), *modules_of(model.adapter, *reached)],
            [model.adapter.package],
            model.device,
            adjustments=model.adjustments_of(default=self.as_ensemble),
            caveats=[f"estimator.{name} is ignored: derivatives are taken of one member" for name in unread],
        )

    def label_map(self, case: "Case") -> Mapped:
        model, context = self.model, case.context

        def held_out() -> Array:
            wide = model.label_map(context.X, context.y, context.X_held_out)
            return wide.to_raw(predictions_at(wide, wide.labels))

        g = model.label_map(context.X, context.y, context.X_query)
        return Mapped(g, g.labels, held_out, {"inference": dict(model.adapter.inference) or None})

    def estimator(self) -> Any:
        return self.model.estimator(default=True)


def load_adapted(setting: "Setting") -> Adapted:
    task = setting.task or "regression"
    model = Model(setting.model, setting.weights, setting.device, task, setting.estimator)
    return Adapted(model, as_ensemble=setting.method not in DERIVATIVES)


ADAPTED = SubjectKind(
    name="an adapted model",
    meaning="A name from `tfmcert models`.",
    claims=lambda setting: not registry.is_import(setting.model),
    load=load_adapted,
    tasks=TASKS,
)
