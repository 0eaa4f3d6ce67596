"""This process's connection to the other ranks, and the collective operations over it."""

import os
import socket
from concurrent import futures
from datetime import timedelta
from typing import Any

import psutil
import torch
from torch import Tensor, distributed

_TIMEOUT = timedelta(days=7)  # a rank may wait long for work, and it is the driver that notices a hang
_SECONDS_BETWEEN_EXCHANGES = 0.05


class Group:
    """Connects in the background, while the driver carries the entries of the ranks' stores to each other.

    So the rendezvous needs no port. Torch's `TCPStore` would open one, and ask a name server even about loopback.
    """

    def __init__(self, rank: int, count: int, address: str, device: str) -> None:
        """The rank listens only on `address`."""
        self.rank, self.count, self._address = rank, count, address
        self._store = distributed.HashStore()  # type: ignore[attr-defined]
        self._store.set_timeout(_TIMEOUT)
        self._connecting = futures.ThreadPoolExecutor(1).submit(self._connect, device)

    def exchange(self, entries: dict[str, bytes]) -> tuple[dict[str, bytes], bool]:
        """Adds the other ranks' `entries` to the store. Returns all its entries, and whether the rank is connected."""
        for key, value in entries.items():
            self._store.set(key, value)  # type: ignore[arg-type]
        if connected := bool(futures.wait([self._connecting], _SECONDS_BETWEEN_EXCHANGES).done):
            self._connecting.result()
        return {key: self._store.get(key) for key in self._store.list_keys()}, connected

    def backend_for(self, tensor: Tensor) -> Any:
        return self.nccl if self.nccl and tensor.is_cuda else self._gloo

    def _connect(self, device: str) -> None:
        options = distributed.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices = [distributed.ProcessGroupGloo.create_device(hostname=self._address, lazy_init=False)]
        options._timeout = _TIMEOUT
        self._gloo = distributed.ProcessGroupGloo(self._store, self.rank, self.count, options)
        self.nccl = self._connect_gpus() if device == "cuda" else None

    def _connect_gpus(self) -> Any:
        """None if two ranks share a GPU, which NCCL refuses."""
        self._store.set(f"gpu {self.rank}", str(torch.cuda.get_device_properties().uuid))
        if len({self._store.get(f"gpu {rank}") for rank in range(self.count)}) < self.count:
            return None
        interfaces = ((name, each) for name, addresses in psutil.net_if_addrs().items() for each in addresses)
        name, family = next((name, each.family) for name, each in interfaces if each.address == self._address)
        os.environ.update(
            NCCL_SOCKET_IFNAME=f"={name}", NCCL_SOCKET_FAMILY=socket.AddressFamily(family).name, NCCL_RAS_ENABLE="0"
        )
        options = distributed.ProcessGroupNCCL.Options()
        options._timeout = _TIMEOUT
        nccl: Any = distributed.ProcessGroupNCCL(self._store, self.rank, self.count, options)
        nccl.allreduce([torch.zeros(1, device="cuda")]).wait()  # NCCL connects at its first operation
        return nccl


current: Group  # a process is one rank, and torch's operators below can take no object


def join(rank: int, count: int, address: str, device: str) -> None:
    global current
    current = Group(rank, count, address, device)


def exchange(entries: dict[str, bytes]) -> tuple[dict[str, bytes], bool]:
    return current.exchange(entries)


@torch.library.custom_op("stampede::all_sum", mutates_args=())
def all_sum(tensor: Tensor) -> Tensor:
    """The sum over all ranks. As an operator, it can be differentiated and compiled."""
    total = tensor.clone(memory_format=torch.contiguous_format)
    current.backend_for(total).allreduce([total]).wait()
    return total


all_sum.register_fake(lambda tensor: tensor.new_empty(tensor.shape))
all_sum.register_autograd(lambda _, gradient: all_sum(gradient))


@torch.library.custom_op("stampede::broadcast", mutates_args=())
def _broadcast(flat: Tensor) -> Tensor:
    received = flat.clone()
    current.backend_for(received).broadcast([received.view(torch.uint8)]).wait()
    return received


def of_first_rank(tensors: list[Tensor]) -> list[Tensor]:
    """Copies of rank 0's `tensors`. Those of one type travel together."""
    received = {}
    for kind in dict.fromkeys((tensor.dtype, tensor.device) for tensor in tensors):
        alike = [tensor.detach().flatten() for tensor in tensors if (tensor.dtype, tensor.device) == kind]
        received[kind] = iter(_broadcast(torch.cat(alike)).split([len(part) for part in alike]))
    return [next(received[tensor.dtype, tensor.device]).view(tensor.shape) for tensor in tensors]


def on_any_rank(condition: bool) -> bool:
    return bool(all_sum(torch.tensor([int(condition)])))
