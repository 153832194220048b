"""What a relation does with the estimator. A script defines a function for each of these methods."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tfmcert.contracts.ambient import seed_everything
from tfmcert.contracts.contract import Variant
from tfmcert.contracts.subject import Subject


@dataclass(frozen=True)
class Use:
    subject: Subject
    variant: Variant
    usual_variant: Variant
    reader: Callable[..., Any]
    answers: dict[bytes, Any]
    """The usual answers so far, which the contracts share."""

    def make(self) -> Any:
        return self.subject.make(self.variant)

    def fit(self, X: Any, y: Any) -> Any:
        model = self.make()
        model.fit(X, y)
        return model

    def ask(self, model: Any, Q: Any) -> Any:
        return self.reader(model, Q, **self.subject.call(self.variant))

    def predict(self, model: Any, Q: Any) -> Any:
        return model.predict(Q, **self.subject.call(self.variant))

    def answer(self, X: Any, y: Any, Q: Any) -> Any:
        # With the same seed for every fit, a dependence on the global state breaks one contract and not all.
        seed_everything(0)
        return self.ask(self.fit(X, y), Q)

    def usual(self, X: Any, y: Any, Q: Any) -> Any:
        """The answer of the variant that this one must agree with, computed once for each table."""
        variant = self.usual_variant
        how = repr((self.subject.options(variant), self.subject.call(variant), self.reader))
        key = pickle.dumps((how, X, y, Q))
        if key not in self.answers:
            self.answers[key] = replace(self, variant=variant).answer(X.copy(), y.copy(), Q.copy())
        return self.answers[key].copy()
