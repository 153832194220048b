"""A whole third-party model: a kernel smoother as the package, and its tfmcert adapter."""

import numpy as np
import torch

import tfmcert


class Network(torch.nn.Module):
    def __init__(self, bandwidth):
        super().__init__()
        self.bandwidth = bandwidth

    def forward(self, context, labels, queries):
        return (-torch.cdist(queries, context).square() / self.bandwidth**2).softmax(-1) @ labels


class Smoother:
    def __init__(self, path):
        self.network = Network(torch.load(path, weights_only=True)["bandwidth"])

    def fit(self, X, y):
        self.X, self.y = X, y

    def predict(self, X):
        context, queries = (np.nan_to_num((rows - self.X.mean(0)) / self.X.std(0)) for rows in (self.X, X))
        labels = (self.y - self.y.mean()) / self.y.std()
        output = self.network(*(torch.tensor(values, dtype=torch.float32) for values in (context, labels, queries)))
        return self.y.mean() + self.y.std() * output.numpy()


class SmootherAdapter(tfmcert.Adapter):
    package = "smoother"

    def load(self, checkpoint, device):
        return Smoother(checkpoint)

    def replay(self, estimator, X, y, X_query):
        estimator.fit(X, y)
        with tfmcert.capture_call(estimator.network) as call:
            prediction = estimator.predict(X_query)
        context, labels, queries = call.args
        return tfmcert.Replay(lambda other: estimator.network(context, other, queries), labels, prediction)


ADAPTER = SmootherAdapter()
