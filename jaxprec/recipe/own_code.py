"""Importing the code that a recipe names, so that each folder's modules are its own.

Python keeps one module for each name, so `b/net.py` would be taken for `a/net.py`, a file's
neighbour for another's, and `random.py` for the standard library's. Here a folder becomes a package
with a name of its own, and the `import` statements of its files look in that package first.
"""

import builtins
import importlib
import importlib.util
import itertools
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from jaxprec.errors import InputError

_NUMBERS = itertools.count()
_FOLDERS: dict[Path, "_Folder"] = {}


def import_source(key: str, source: str) -> ModuleType:
    """A module by its file, or by its name from the current folder. An edited one is read again."""
    importlib.invalidate_caches()
    try:
        if not source.endswith(".py"):
            folder = _folder(Path.cwd())
            is_own = folder.has(source.partition(".")[0])
            return importlib.import_module(f"{folder.name}.{source}" if is_own else source)
        if not (path := Path(source).expanduser()).is_file():
            raise ModuleNotFoundError("there is no such file")
        return _folder(path.resolve().parent).load(path.resolve())
    except ModuleNotFoundError as error:
        raise InputError(f"{key} names {source!r}, which cannot be imported: {error}.") from None


def _folder(path: Path) -> "_Folder":
    if path not in _FOLDERS or _FOLDERS[path].was_edited():
        _FOLDERS[path] = _Folder(path)
    return _FOLDERS[path]


class _Folder:
    """A folder as a package, and the finder of that package's modules."""

    def __init__(self, path: Path):
        self.path, self.name = path, f"_own{next(_NUMBERS)}"
        self.sources: dict[Path, bytes] = {}
        self._files: dict[str, Path] = {}
        self.builtins = vars(builtins) | {"__import__": self._import}
        sys.modules[self.name] = package = ModuleType(self.name)
        package.__path__ = [str(path)]
        sys.meta_path.insert(0, self)

    def was_edited(self) -> bool:
        return not all(p.is_file() and p.read_bytes() == text for p, text in self.sources.items())

    def load(self, file: Path) -> ModuleType:
        """That very file, even beside a package of its name, or with a dot in it."""
        name = f"{self.name}.{file.stem}"
        if not file.stem.isidentifier() or (file.with_suffix("") / "__init__.py").exists():
            name = f"{self.name}.{file.name.replace('.', '-')}"
            self._files[name] = file
        return importlib.import_module(name)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not name.startswith(f"{self.name}."):
            return None
        if name in self._files:
            spec = importlib.util.spec_from_file_location(name, self._files[name])
        else:
            spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, self)
        return spec

    def has(self, name: str) -> bool:
        """Whether `import name` means this folder's, as it would in a script that lay there."""
        if (own := PathFinder.find_spec(name, [str(self.path)])) is None:
            return False
        if module := sys.modules.get(name):
            # A library that is in use is not hidden, and what the program has imported is shared.
            file = Path(getattr(module, "__file__", None) or "").resolve()
            is_library = name in (*sys.stdlib_module_names, "jaxprec", "__main__")
            is_installed = {"site-packages", "dist-packages"} & set(file.parts)
            if is_library or is_installed or (own.origin and file == Path(own.origin).resolve()):
                return False
        # A folder with no `__init__.py` yields to any module.
        return own.origin is not None or getattr(PathFinder.find_spec(name), "origin", None) is None

    def _import(
        self, name: str, scope: Any = None, local: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top, importer = name.partition(".")[0], (scope or {}).get("__spec__")
        # A file named after the library that it imports means the library.
        is_itself = importer and importer.name == f"{self.name}.{top}" != importer.parent
        # C code, which passes a list, goes on to look for the plain name in `sys.modules`.
        if level or is_itself or fromlist == [] or not self.has(top):
            return __import__(name, scope, local, fromlist, level)
        module = __import__(f"{self.name}.{name}", scope, local, fromlist)
        return module if fromlist else sys.modules[f"{self.name}.{top}"]


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, folder: _Folder):
        super().__init__(name, path)
        self._folder = folder

    def get_code(self, fullname: str) -> CodeType:
        """Never from bytecode, which misses an edit of the same size within a second."""
        self._folder.sources[Path(self.path)] = text = self.get_data(self.path)
        return self.source_to_code(text, self.path)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._folder.builtins
        super().exec_module(module)
