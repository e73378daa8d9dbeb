"""The processes of a split model as threads, which spares their start. They exchange through gloo, as processes do."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import fakmodels
from fakmodels import ops
from fakmodels.parallel.processes import _loopback
from fakmodels.parallel.splitting import Splitter


def on_each_rank(size, source, work, **options):
    """What `work` returns for each share of the model. One runs at a time, since torch's modes share a flag."""
    turn = threading.Lock()
    store = dist.HashStore()

    def giving_way(collective):
        def call(*arguments, **keywords):
            turn.release()
            try:
                collective(*arguments, **keywords)
            finally:
                turn.acquire()

        return call

    def run(rank):
        handle = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=30))
        with turn:
            return work(share_of(source, ops.Group(rank, size, torch.device("cpu"), handle), **options))

    collectives = {name: giving_way(getattr(dist, name)) for name in ("all_reduce", "all_gather")}
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(size) as threads:
        patch.setenv("GLOO_SOCKET_IFNAME", _loopback())
        patch.setattr(ops.collectives, "dist", SimpleNamespace(**collectives, ReduceOp=dist.ReduceOp))
        return list(threads.map(run, range(size)))


def share_of(source, group, **options):
    splitter = Splitter(group.rank, group.size)
    model = fakmodels.load(source, group.device or "cpu", **options, slicing=splitter)
    splitter.connect(model, group)
    return model


def held_bytes(model):
    return sum(tensor.nbytes for tensor in {*model.parameters(), *model.buffers()})
