"""Other people's programs that the tests run, a module each. A guest can't fetch them itself."""

from importlib import import_module
from pkgutil import iter_modules


def fetch(*, everything: bool) -> None:
    """Each module's `fetch` leaves out what only the slow tests need, unless `everything`."""
    for module in iter_modules(__path__):
        import_module(f"{__name__}.{module.name}").fetch(everything=everything)
