"""The Ray actor of one rank, and the environment that it takes from the launcher.

torch and huggingface_hub read some variables as they are imported, so this module imports them only after `enter`.
"""

import os
import queue
import socket
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import psutil

from drivetrain.activity import current
from drivetrain.errors import InputError
from drivetrain.launch.network import answers, bind_gloo, interface_of

_FORWARDED = (
    "DRIVETRAIN_* HF_* HUGGING_FACE_HUB_TOKEN TRANSFORMERS_* WANDB_* MLFLOW_* AWS_* AZURE_STORAGE_* FSSPEC_* "
    "GOOGLE_APPLICATION_CREDENTIALS TORCH_* PYTORCH_* GLOO_* NCCL_* HCCL_* CCL_*"
)
_SILENT_SECONDS = 20
_OF_A_MACHINE = "*_IFNAME *_HCA *_HOME *_CACHE *_DIR *_PATH *_FILE *_LIST *_VERSION GOOGLE_APPLICATION_CREDENTIALS"


def forwarded_environment(others: Iterable[str]) -> dict[str, str]:
    """The launcher's variables that the workers get: those of the libraries in use, and `others` by name.

    They travel as the arguments of a call. Ray would write a `runtime_env` to its logs, and these hold secrets.
    """
    found = {name: value for name, value in os.environ.items() if _matches(name, _FORWARDED)}
    for name in others:
        if name not in os.environ:
            raise InputError(f"launch.env names {name}, which is not set")
        found[name] = os.environ[name]
    return found


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


class RayWorker:
    """One thread runs the rank's job, while the other answers the launcher."""

    def __init__(self) -> None:
        import ray

        self.address: str = ray.util.get_node_ip_address()
        self.assigned: dict[str, list[str]] = ray.get_runtime_context().get_accelerator_ids()
        self.outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.store: Any = None
        self._asked = time.monotonic()  # when the launcher was last heard from
        threading.Thread(
            target=self._exit_if_cut_off, args=[ray.get_runtime_context().gcs_address], daemon=True
        ).start()

    def enter(self, folder: str, environment: dict[str, str]) -> str | None:
        """Takes on the launcher's environment and working directory, and returns what went wrong, if anything.

        A variable that describes a machine keeps any value that this node has for it.
        """
        for name, value in environment.items():
            if not (name in os.environ and _matches(name, _OF_A_MACHINE)):
                os.environ[name] = value
        bind_gloo(self.address)
        if self.address == "127.0.0.1" and (loopback := interface_of(self.address)):
            os.environ["NCCL_SOCKET_IFNAME"] = loopback
        try:
            os.chdir(folder)
        except OSError:
            return f"{socket.gethostname()} has no folder {folder}; start from one that all nodes share"
        import drivetrain.launch.rank  # noqa: F401  (now, and on all ranks at once, before the watchdog begins)

        return None

    def open_store(self) -> tuple[str, int]:
        """Starts the rendezvous `TCPStore`, on our own socket because its own would listen on every interface."""
        from torch.distributed import TCPStore

        family = socket.AF_INET6 if ":" in self.address else socket.AF_INET
        listener = socket.create_server((self.address, 0), family=family)
        address = self.address, listener.getsockname()[1]
        self.store = TCPStore(*address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
        return address

    def work(self, task: Any, group_spec: Any, rank: int, address: tuple[str, int], resource: str) -> None:
        """Runs a `RankTask` as that rank of a `ProcessGroupSpec`, on the device that Ray gave it as this resource."""
        from torch.distributed import TCPStore

        from drivetrain.engine.hardware import device_index
        from drivetrain.launch.rank import serve

        def mesh() -> Any:
            index = device_index(group_spec.device, self.assigned.get(resource, []))
            return group_spec.join(self.store or TCPStore(*address), rank, index)

        serve(task, rank, mesh, self.outbox.put)

    def events(self, stop: int) -> list[Any]:
        """Takes the launcher's stop signal, or 0, and returns the rank's new events after a short wait for one."""
        current.stop, self._asked = stop, time.monotonic()
        events = []
        with suppress(queue.Empty):
            events.append(self.outbox.get(timeout=5))
            while True:
                events.append(self.outbox.get_nowait())
        return events

    def _exit_if_cut_off(self, head: str) -> None:
        """Ends this process once neither the launcher nor Ray's head can.

        Ray takes minutes to notice a head that is silent, and until then the rank holds its device and the run's lock.
        """
        while True:
            time.sleep(_SILENT_SECONDS / 4)
            asked = self._asked
            is_silent = time.monotonic() - asked > _SILENT_SECONDS
            if is_silent and not answers(head, _SILENT_SECONDS) and asked == self._asked:
                break
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
        os._exit(1)
