"""Trains a small neural network on scikit-learn's digits, at a given learning rate."""

import sys
import warnings

from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

warnings.simplefilter("ignore")
images, labels = load_digits(return_X_y=True)
model = MLPClassifier((256, 256), learning_rate_init=float(sys.argv[1]), max_iter=20, tol=0)
print(model.fit(images / 16, labels).loss_)
