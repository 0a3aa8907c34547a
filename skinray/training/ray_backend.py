"""A Ray Train backend whose process group listens only on the address of Ray's node.

Torch's own rendezvous listens on every interface with no authentication, even when Ray is bound to loopback.
"""

import ipaddress
import os
import socket
import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, get_device

# A worker that has filled its part of the feature cache waits for the slowest one.
COLLECTIVE_TIMEOUT = timedelta(hours=2)

# On rank 0, holds the store's socket from `_open_store_socket` until `_init_process_group`.
_store_socket_descriptors: list[int] = []


@dataclass
class NodeAddressTorchConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _NodeAddressBackend


class _NodeAddressBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        world_size = len(worker_group)
        if world_size == 1:
            return
        # If any worker cannot use its GPU, all join over Gloo, so that they can report that together.
        use_nccl = all(worker_group.execute(_has_usable_gpu))
        host, port = worker_group.execute_single(0, _open_store_socket)
        ray.get(
            [
                worker_group.execute_single_async(rank, _init_process_group, host, port, rank, world_size, use_nccl)
                for rank in range(world_size)
            ]
        )


def _has_usable_gpu() -> bool:
    return get_device().type == "cuda" and torch.cuda.is_available()


def _open_store_socket() -> tuple[str, int]:
    """Listen on a free port of this node's address, and return the host and the port."""
    host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    _store_socket_descriptors.append(listener.detach())
    return host, port


def _init_process_group(host: str, port: int, rank: int, world_size: int, use_nccl: bool) -> None:
    if ipaddress.ip_address(host).is_loopback:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[variable] = "lo0" if sys.platform == "darwin" else "lo"
    if use_nccl:
        torch.cuda.set_device(get_device())
    descriptor = _store_socket_descriptors.pop() if rank == 0 else None
    store = dist.TCPStore(host, port, world_size, is_master=rank == 0, master_listen_fd=descriptor)  # type: ignore[attr-defined]
    backend = "nccl" if use_nccl else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=COLLECTIVE_TIMEOUT)
