class DeviceError(RuntimeError):
    """The device cannot be used. The message gives the cause and the fix."""
