"""Makes oneCCL usable from a plain Python environment, and knows its limits."""

import ctypes
import os
from importlib import metadata

from packaging.version import Version

from vllm_arc.device import runtime

# oneCCL's wheel gives its libraries no search path, and they open each other by bare name. The
# loader takes one that is already loaded, so these are loaded by path, each after those it needs.
_LIBRARIES = {
    "libintlc.so.5": ("intel-cmplr-lib-rt",),
    "libimf.so": ("intel-cmplr-lib-rt",),
    "libsvml.so": ("intel-cmplr-lib-rt",),
    "libirng.so": ("intel-cmplr-lib-rt",),
    "libccl.so.2": ("oneccl",),
    "libccl.so.1": ("oneccl",),
    "libccl_legacy.so": ("oneccl",),
    "libfabric.so.1": (_FABRIC := ("modified-libfabric", "impi-rt")),  # it has moved
}
# Earlier releases let a graph capture a collective, and then may replay it as nothing.
_CAPTURES_FROM = Version("2022.1.2")
_PIDFD_GETFD = 438  # the system call, for which Python has no function

_WITHOUT_PEER_ACCESS = {
    f"CCL_SYCL_{collective}_SIMPLE_THRESHOLD": str(1 << 32)
    for collective in ("ALLREDUCE", "REDUCE_SCATTER", "ALLGATHERV")
}
# The variables to try, in order, by their names in the log.
SETTINGS: dict[str, dict[str, str]] = {
    "oneCCL": {},
    # Large messages then take the algorithm of small ones, which reads no other card's tensors.
    "oneCCL without peer access": _WITHOUT_PEER_ACCESS,
    # A rank sees only its own card, so oneCCL cannot find out that the cards reach each other.
    "oneCCL with peer access assumed": {"CCL_TOPO_P2P_ACCESS": "1"},
    "oneCCL without its SYCL kernels": {"CCL_ENABLE_SYCL_KERNELS": "0"},
}


def version() -> str | None:
    """Returns the version of the oneCCL package. The library itself does not tell its patches."""
    try:
        return metadata.version("oneccl")
    except metadata.PackageNotFoundError:
        return None


def why_not_in_graphs() -> str | None:
    """Returns why no graph may hold oneCCL's collectives, or None if that is worth trying."""
    if (installed := version()) and Version(installed) >= _CAPTURES_FROM:
        return None
    return f"the package oneccl is not {_CAPTURES_FROM} or later"


def why_it_would_hang() -> str | None:
    """Returns why oneCCL would hang between two cards of this machine, if that is known at once."""
    try:
        own = os.pidfd_open(os.getpid())
    except OSError:
        copy = -1
    else:
        copy = ctypes.CDLL(None).syscall(_PIDFD_GETFD, own, own, 0)
        os.close(own)
    if copy < 0:
        return (
            "would hang, since this process may not call pidfd_getfd. In a container, add the "
            "capability SYS_PTRACE"
        )
    os.close(copy)
    return None


def _find(name: str, distributions: tuple[str, ...]) -> os.PathLike[str] | None:
    return next(filter(None, (runtime.library(one, name) for one in distributions)), None)


def load(on_one_machine: bool) -> None:
    """Loads oneCCL's libraries and sets what it needs. The user's own variables win.

    It reads them at its first use in a process. A library that no package has is left to the
    loader's own search, as for a oneCCL from Intel's installer.
    """
    variables = {
        "CCL_ATL_TRANSPORT": "ofi",  # by default it looks for an MPI launcher
        "CCL_ZE_LIBRARY_PATH": "libze_loader.so.1",  # only the -dev package has the default name
    }
    if library := _find("libccl.so.1", ("oneccl",)):
        variables["CCL_ROOT"] = os.path.dirname(os.path.dirname(library))
    if provider := _find("libtcp-fi.so", _FABRIC):
        variables["FI_PROVIDER_PATH"] = os.path.dirname(provider)
    if on_one_machine:  # otherwise it listens on an outer address, and fails without one
        variables |= {"CCL_KVS_IFACE": "lo", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    for name, value in variables.items():
        os.environ.setdefault(name, value)
    runtime.launcher()  # loads the SYCL runtime
    for name, distributions in _LIBRARIES.items():
        if library := _find(name, distributions):
            ctypes.CDLL(os.fspath(library))
