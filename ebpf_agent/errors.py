"""Failures that a user can act on. Their text is the whole message: cause, then remedy."""


class Error(Exception):
    """The request is sound but can't be carried out."""


class InputError(Error):
    """The usage or the input is at fault."""


class NotFoundError(Error):
    """Nothing goes by that name, as far as the caller may know."""


class ForbiddenError(Error):
    """The caller may not do this."""
