"""The failure of a forward path that dstrain foresees, and can explain."""


class Unsupported(NotImplementedError):
    """This model cannot take a faster path. The message gives the reason in a user's words."""
