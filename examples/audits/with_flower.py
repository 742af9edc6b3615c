"""Flower's server-side fixed clipping around FedAvg, ready to audit. No server is started.

fedbound audit --mechanism examples/audits/with_flower.py:Flower --clip-norm 1 --noise-multiplier 1
"""

import logging

import numpy as np
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg

logging.getLogger("flwr").setLevel(logging.ERROR)


class Flower:
    def __init__(self, clip_norm, noise_multiplier):
        self.claim = {"clipping_norm": clip_norm, "noise_multiplier": noise_multiplier}
        self.strategy = FedAvg()  # put yours here

    def __call__(self, updates, example_counts):
        private = DifferentialPrivacyServerSideFixedClipping(
            self.strategy, num_sampled_clients=len(updates), **self.claim
        )
        # From a model of zeros, a client's new model is its update. Flower divides by an update's
        # norm, and raises if that is 0, so the model starts a hair away from zero.
        private.current_round_params = [np.full_like(tensor, 1e-30) for tensor in updates[0]]
        results = [
            (None, FitRes(Status(Code.OK, ""), ndarrays_to_parameters(update), count, {}))
            for update, count in zip(updates, example_counts, strict=True)
        ]
        return parameters_to_ndarrays(private.aggregate_fit(1, results, [])[0])
