"""Say what is wrong when a file, or the package that reads it, cannot be used."""

import csv
import importlib
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from xml.parsers.expat import ExpatError

PathLike = str | os.PathLike[str]


def require(module: str, package: str | None = None) -> Any:
    """Import an optional module, which ``package`` provides if its name is another."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module
        raise ImportError(f"These files need {package}: pip install {package}") from error


@contextmanager
def reading(name: object, expected: str, *errors: type[Exception]) -> Iterator[None]:
    """Name the file in a library's error, which one run among many needs."""
    errors += (OSError, EOFError, ValueError, zlib.error, csv.Error, ExpatError)
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except errors as error:
        raise ValueError(f"{name} is damaged, or is not {expected}: {error}") from error
