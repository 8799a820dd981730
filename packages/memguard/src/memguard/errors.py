"""memguard's own errors. Like its `InputError`s, they never quote a record."""


class UnfinishedError(RuntimeError):
    """A server stopped answering. Nothing was concluded, and the same call resumes."""
