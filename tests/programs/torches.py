"""Runs PyTorch until the file `end` exists, and checks each result. Its argument says how."""

import multiprocessing
import os
import sys

import torch


def work(_=None):
    x = torch.rand(400, 400)
    mask = x > 0.5
    # `nonzero` divides its work in one parallel region, and finishes it in the next.
    places, product = mask.nonzero(), x @ x
    while not os.path.exists("end"):
        assert mask.nonzero().equal(places) and torch.allclose(x @ x, product, rtol=1e-3)


way = sys.argv[1]
if way == "pool":
    with multiprocessing.get_context("fork").Pool() as pool:
        pool.map(work, range(os.cpu_count()))
else:
    if way == "sets":
        torch.set_num_threads(os.cpu_count())
    told = torch.get_num_threads() if way == "reads" else None
    work()
    assert way != "sets" or torch.get_num_threads() == os.cpu_count()
    assert way != "reads" or torch.get_num_threads() == told
print(True)
