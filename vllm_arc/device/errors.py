"""The error that the device layer raises. Importing it loads nothing else."""


class DeviceError(RuntimeError):
    """The device cannot be used. The message gives the cause and the fix."""
