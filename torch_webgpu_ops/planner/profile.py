"""What a device can do, as data, so that any device's choices can be tested on any machine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

# WebGPU guarantees these.
MINIMUM_LIMITS = {
    "maxBufferSize": 256 << 20,
    "maxStorageBufferBindingSize": 128 << 20,
    "maxStorageBuffersPerShaderStage": 8,
    "maxComputeWorkgroupStorageSize": 16384,
    "maxComputeInvocationsPerWorkgroup": 256,
    "maxComputeWorkgroupSizeX": 256,
    "maxComputeWorkgroupSizeY": 256,
    "maxComputeWorkgroupSizeZ": 64,
    "maxComputeWorkgroupsPerDimension": 65535,
}


@dataclass(frozen=True)
class MatrixConfig:
    """One product that the matrix units offer. The names are those that manifests use."""

    componentType: str
    resultComponentType: str
    M: int
    N: int
    K: int


class Tuning(NamedTuple):
    """Values for a manifest's tunables, and the digest of the manifest that they were timed with."""

    digest: str
    tunables: Mapping[str, object]


@dataclass(frozen=True, eq=False)
class DeviceProfile:
    features: frozenset[str] = frozenset()
    limits: Mapping[str, int] = field(default_factory=MINIMUM_LIMITS.copy)
    subgroup_sizes: tuple[int, int] | None = None  # The least and the most, where the adapter tells.
    matrix_configs: tuple[MatrixConfig, ...] = ()
    vendor: str = ""  # "amd", "apple", "intel" or "nvidia", if it is one of them.
    # A core has 128 lanes. A GPU's are estimated from its speed, and a software adapter plans for these.
    cores: int = 128
    tunings: Mapping[str, Tuning] = field(default_factory=dict)  # The keys are manifests' full names.
    disabled: frozenset[str] = frozenset()  # Variants, as "op.variant".
