"""The builder's one exception."""


class BuildError(RuntimeError):
    """The kernels cannot be built or loaded. The message gives the cause and the cure."""
