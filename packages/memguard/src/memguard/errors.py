"""memguard's own errors. Like its `InputError`s, they never quote a record."""


class UnfinishedError(RuntimeError):
    """A server stopped answering. Nothing was concluded, and the same call resumes."""


class VerdictError(RuntimeError):
    """The monitor does not vouch for the loaded weights, so they were not saved."""
