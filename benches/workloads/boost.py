"""Trains gradient-boosted trees on OpenMP's threads. Usage: boost.py TREES"""
import sys

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor

rng = np.random.default_rng(0)
rows = rng.random((20000, 20))
targets = np.sin(10 * rows).sum(axis=1)
model = HistGradientBoostingRegressor(max_iter=int(sys.argv[1]), early_stopping=False)
print(model.fit(rows, targets).score(rows, targets))
