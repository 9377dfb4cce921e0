"""Every error that the package raises."""


class WebGPUError(RuntimeError):
    """The base of all errors of this package."""


class InvalidArgumentError(WebGPUError, ValueError):
    """The call is wrong on any hardware."""


class NoVariantError(WebGPUError):
    """The call is valid, but no kernel variant takes it."""


class ManifestError(WebGPUError):
    """A manifest or one of its templates is faulty."""


class ShaderError(WebGPUError):
    """A rendered shader does not compile."""


class DeviceError(WebGPUError):
    """The GPU or its driver failed."""


class NoAdapterError(DeviceError):
    """This process has no GPU that it can use."""
