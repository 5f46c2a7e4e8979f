"""Write live objects as Python: the user's functions and classes, and statements that rebuild their data.

No constructor is run again, since it may load files or need a whole framework. An object is rebuilt from its
attributes instead, by the helpers ``make``, ``tensor`` and ``parameter`` of the reproducer's template. Only
the attributes and methods that the copied code mentions are taken. That keeps out nearly all of a model
zoo's base classes. What cannot be written becomes None; a trial shows later whether that matters.
"""

from __future__ import annotations

import builtins
import dataclasses
import enum
import functools
import keyword
import logging
import math
import re
import types
from typing import Any

import numpy as np
import paddle
from paddle.jit.dy2static.program_translator import StaticFunction

from ..pir import ir
from ..recording.writer import Json
from .function_source import source_of_function
from .library_names import home_of, import_statement, is_the_users_code, names_used_by
from .reachable import MAX_ITEMS, attributes, is_layer, is_tensor

# The names of the reproducer's own code.
_RESERVED = (
    "np paddle DATA HERE TOLERANCES TENSORS LAYERS GRADIENTS "
    "make tensor parameter calls to_static compiled result leaves run differs numbers die main"
)
_TEMPLATE_MODULES = ("os", "sys", "random", "ctypes", "signal", "faulthandler", "collections")
# Python and Paddle call these without the code naming them.
_IMPLICIT_METHODS = (
    "forward",
    "backward",
    "__call__",
    "__getattr__",
    "__getitem__",
    "__setitem__",
    "__len__",
    "__iter__",
    "__contains__",
    "__enter__",
    "__exit__",
)
_CONSTRUCTORS = ("__init__", "__post_init__", "__setattr__")
_HOOKS = ("_forward_pre_hooks", "_forward_post_hooks")
_STORABLE = re.compile(r"bool|u?int8|int(16|32|64)|float(16|32|64)|complex(64|128)")
# A large model has a few thousand layers and a hundred functions. Far more means that the search has left it.
MAX_NAMES = 20_000


@functools.cache
def _blank_layer() -> dict[str, Any]:
    with paddle.utils.unique_name.guard():  # or the script's later layers would get other names
        return dict(vars(paddle.nn.Layer()))


def _without_wrappers(thing: Any) -> Any:
    """Return the function under a method's decorators, as far as they tell."""
    while True:
        if isinstance(thing, StaticFunction):
            thing = thing._dygraph_function
        elif isinstance(thing, (staticmethod, classmethod, types.MethodType)):
            thing = thing.__func__
        elif isinstance(thing, (property, functools.cached_property)):
            thing = thing.fget if isinstance(thing, property) else thing.func
        elif callable(thing) and not isinstance(thing, type) and "__wrapped__" in attributes(thing):
            thing = attributes(thing)["__wrapped__"]
        else:
            return thing


def _is_the_users_function(thing: Any) -> bool:
    return type(thing) is types.FunctionType and is_the_users_code(thing)


@dataclasses.dataclass
class Mentions:
    """What the code that has been copied so far refers to."""

    attributes: set[str] = dataclasses.field(default_factory=lambda: set(_IMPLICIT_METHODS))
    constructed: set[type] = dataclasses.field(default_factory=set)

    def count(self) -> int:
        return len(self.attributes) + len(self.constructed)

    def has(self, name: str) -> bool:
        return (
            name in self.attributes or f"__{name.partition('__')[2]}" in self.attributes
        )  # as in _Net__gain


class Speller:
    """One pass over the objects. It is complete only if it adds nothing to ``mentions``."""

    def __init__(self, mentions: Mentions) -> None:
        self._mentions = mentions
        self.imports: dict[str, None] = {}
        self.classes: dict[type, tuple[str, str]] = {}  # the name, and the text without the methods
        self.functions: list[Json] = []  # see `cinnbisect.formats.snapshot_file.CopiedFunction`
        self.statements: list[str] = []
        self.globals: dict[str, None] = {}  # the variables among those that the functions use
        self.data: dict[str, Any] = {}  # tensors and arrays, by the name under which they are loaded
        self.left_out: dict[str, None] = {}  # the types of what became None
        self._taken = {*_RESERVED.split(), *_TEMPLATE_MODULES, *vars(builtins), *keyword.kwlist}
        self._spelled: dict[Any, str] = {id(paddle): "paddle", id(np): "np"}
        self._alive: list[Any] = []  # so that Python does not reuse an id
        self._unfinished: dict[int, list[str]] = {}  # objects being written, with what must follow each

    def _new_name(self, hint: str) -> str:
        stem = re.sub(r"\W|^(?=\d)", "_", hint).strip("_") or "value"
        stem = name = stem if stem.isidentifier() else f"item_{stem}"
        for number in range(2, MAX_NAMES):
            if name not in self._taken:
                break
            name = f"{stem}_{number}"
        self._taken.add(name)
        if len(self._taken) > MAX_NAMES:
            raise OverflowError(f"it reaches more than {MAX_NAMES:,} objects")
        return name

    def _remember(self, thing: Any, text: str) -> str:
        self._alive.append(thing)
        self._spelled[id(thing)] = text
        return text

    def spell(self, thing: Any, hint: str) -> str:
        """Return an expression for ``thing``. Any variable that it needs is named after ``hint``."""
        if id(thing) in self._spelled:
            return self._spelled[id(thing)]
        for way in (self._constant, self._tensor, self._container, self._code, self._object):
            if (text := way(thing, hint)) is not None:
                return text
        self.left_out[type(thing).__qualname__] = None
        return "None"

    def _constant(self, thing: Any, hint: str) -> str | None:
        kind = type(thing)
        if kind is float and not math.isfinite(thing):
            return f"float('{thing}')"
        if thing is None or kind in (bool, int, float, complex, str, bytes, range, type(...)):
            return repr(thing)
        if isinstance(thing, (np.number, np.bool_)):
            return f"np.dtype('{thing.dtype}').type({self.spell(thing.item(), hint)})"
        if isinstance(thing, np.dtype):
            return f"np.dtype({thing.str!r})"
        if isinstance(thing, paddle.dtype):
            return f"paddle.{ir.dtype_name(thing)}"
        if isinstance(thing, paddle.static.InputSpec):
            dtype = self.spell(thing.dtype, hint)
            return (
                f"paddle.static.InputSpec({list(thing.shape)}, {dtype}, stop_gradient={thing.stop_gradient})"
            )
        if isinstance(thing, (np.random.Generator, np.random.RandomState)):
            maker = "default_rng" if isinstance(thing, np.random.Generator) else "RandomState"
            return f"np.random.{maker}(0)"
        if isinstance(thing, logging.Logger):
            return f"{self.spell(logging.getLogger, hint)}({thing.name!r})"
        if isinstance(thing, enum.Enum):
            return f"{self.spell(kind, hint)}[{thing.name!r}]"
        return None

    def _tensor(self, thing: Any, hint: str) -> str | None:
        is_array = type(thing) is np.ndarray and _STORABLE.fullmatch(thing.dtype.name)
        if not (is_array or (is_tensor(thing) and thing.is_dense())):
            return None
        name = self._new_name(hint)
        self.data[name] = thing
        if is_array:
            return self._remember(thing, f"DATA[{name!r}]")
        if isinstance(thing, paddle.base.framework.EagerParamBase):
            return self._remember(thing, f"parameter({name!r}{', trainable=False' * thing.stop_gradient})")
        return self._remember(thing, f"tensor({name!r}{', grad=True' * (not thing.stop_gradient)})")

    def _container(self, thing: Any, hint: str) -> str | None:
        kind = type(thing)
        if kind is slice:
            return f"slice{self.spell((thing.start, thing.stop, thing.step), hint)}"
        if isinstance(thing, (list, tuple, set, frozenset)) and len(thing) <= MAX_ITEMS:
            ordered = sorted(thing, key=repr) if isinstance(thing, (set, frozenset)) else thing
            items = ", ".join(self.spell(item, f"{hint}_{n}") for n, item in enumerate(ordered))
            if hasattr(kind, "_fields"):
                return f"{self.spell(kind, hint)}({items})"
            if isinstance(thing, tuple):
                return f"({items}{',' * (len(thing) == 1)})"
            return f"[{items}]" if isinstance(thing, list) else f"set([{items}])"
        if isinstance(thing, dict) and len(thing) <= MAX_ITEMS and not is_the_users_code(kind):
            return self._items(thing, hint)
        return None

    def _items(self, table: dict[Any, Any], hint: str) -> str:
        pairs = (f"{self.spell(k, hint)}: {self.spell(v, f'{hint}_{k}')}" for k, v in dict.items(table))
        return f"{{{', '.join(pairs)}}}"

    def _code(self, thing: Any, hint: str) -> str | None:
        if isinstance(thing, StaticFunction):  # inside another one, it is converted like any function
            return self.spell(thing.dygraph_function, hint)
        if isinstance(thing, types.MethodType):
            return self._method(thing, hint)
        if isinstance(thing, functools.partial):
            parts = self.spell([thing.func, *thing.args], hint), self.spell(thing.keywords, hint)
            return f"{self.spell(functools.partial, hint)}(*{parts[0]}, **{parts[1]})"
        if isinstance(thing, type) and is_the_users_code(thing):
            return self._class(thing)
        if isinstance(thing, types.ModuleType):
            return None if is_the_users_code(thing) else self._import(thing, thing.__name__, "", hint)
        if _is_the_users_function(plain := _without_wrappers(thing)):
            name = self._remember(
                thing, self._new_name(hint if plain.__name__ == "<lambda>" else plain.__name__)
            )
            self._copy_function(plain, name, decorated=plain is not thing)
            return name
        if callable(thing) and not is_layer(thing) and (home := home_of(thing)):
            module, name = home
            if module == "builtins":
                return name
            if module.partition(".")[0] in ("paddle", "numpy"):
                return f"{module}.{name}".replace("numpy", "np", 1)
            return self._import(thing, module, name, name)
        return None

    def _import(self, thing: Any, module: str, name: str, hint: str) -> str:
        alias = module if not name and module in _TEMPLATE_MODULES else self._new_name(hint)
        self.imports[import_statement(module, name, alias)] = None
        return self._remember(thing, alias)

    def _method(self, method: types.MethodType, hint: str) -> str:
        owner, plain = method.__self__, _without_wrappers(method)
        name = getattr(plain, "__name__", "")
        kind = owner if isinstance(owner, type) else type(owner)
        found = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
        spelled = self.spell(owner, "net" if is_layer(owner) else "owner")
        if _without_wrappers(found) is not plain:
            return f"{self.spell(method.__func__, hint)}.__get__({spelled})"
        self._mentions.attributes.add(name)
        return f"{spelled}.{name}"

    def _copy_function(
        self, function: types.FunctionType, name: str, decorated: bool, owner: str = ""
    ) -> None:
        source = source_of_function(function, decorated)
        if source is None:
            self.left_out[f"{function.__qualname__}, whose source cannot be read"] = None
            return
        self._mentions.attributes |= source.attributes
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        renamed = {}
        for outer in source.outer_names:
            root, *path = outer.split(".")
            holder = cells.get(root, function.__globals__)
            try:
                value = holder[root] if isinstance(holder, dict) else holder.cell_contents
                value = functools.reduce(getattr, path, value)
            except (KeyError, ValueError, AttributeError):  # a built-in name, or one that is not bound yet
                continue
            if outer in source.called and isinstance(value, type):
                self._mentions.constructed.add(value)
            renamed[outer] = self._global((id(holder), outer), value)
        defaults = [self.spell(value, "default") for value in function.__defaults__ or ()]
        keywords = {key: self.spell(value, key) for key, value in (function.__kwdefaults__ or {}).items()}
        text, file = source.text(name, renamed, defaults, keywords), function.__code__.co_filename
        self.functions.append({"owner": owner, "text": text, "file": file, "lines": source.lines})

    def _global(self, key: tuple[int, str], value: Any) -> str:
        """Return the name by which the reproducer's functions know a global, or a variable of a closure."""
        if key in self._spelled:
            return self._spelled[key]
        is_code = isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType))
        if (
            is_code
            and id(value) not in self._spelled
            and not _is_the_users_function(_without_wrappers(value))
        ):
            home = home_of(value)
            if home and not is_the_users_code(value):  # it may be a decorator, which is needed at once
                self._spelled[key] = self._new_name(key[1])
                self.imports[import_statement(*home, self._spelled[key])] = None
                return self._spelled[key]
        text = self.spell(value, key[1])
        if not text.isidentifier() or text in ("None", "True", "False"):
            text, expression = self._new_name(key[1]), text
            self.statements.append(f"{text} = {expression}")
        self._spelled[key], self.globals[text] = text, None
        return text

    def _class(self, kind: type) -> str:
        name = self._remember(kind, self._new_name(kind.__name__))
        if issubclass(kind, enum.Enum):
            members = self.spell({member.name: member.value for member in kind}, name)
            mixin = next((f", type={base.__name__}" for base in (int, str) if issubclass(kind, base)), "")
            self.classes[kind] = name, f"{name} = {self.spell(enum.Enum, name)}({name!r}, {members}{mixin})"
        elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
            self.imports["import collections"] = None
            self.classes[kind] = name, f"{name} = collections.namedtuple({name!r}, {kind._fields})"
        else:
            bases = ", ".join(
                self.spell(base, base.__name__) for base in kind.__bases__ if base is not object
            )
            self.classes[kind] = name, self._class_text(kind, f"class {name}({bases}):")
            self._copy_members(kind, name)
        return name

    def _is_constructed(self, kind: type) -> bool:
        return any(issubclass(made, kind) for made in self._mentions.constructed)

    def _class_text(self, kind: type, header: str) -> str:
        if not (dataclasses.is_dataclass(kind) and self._is_constructed(kind)):
            return f"{header} pass"
        lines = [f"@{self.spell(dataclasses.dataclass, 'dataclass')}", header]
        for field in dataclasses.fields(kind):
            default = None if field.default is dataclasses.MISSING else field.default
            lines.append(f"    {field.name}: object = {self.spell(default, field.name)}")
        return "\n".join([*lines, "    pass"])

    def _copy_members(self, kind: type, name: str) -> None:
        for key, member in list(vars(kind).items()):
            plain = _without_wrappers(member)
            if _is_the_users_function(plain):
                if self._is_constructed(kind) if key in _CONSTRUCTORS else self._mentions.has(key):
                    self._copy_function(plain, key, decorated=plain is not member, owner=name)
            elif (
                self._mentions.has(key) and key[:2] != "__" and type(member) is not types.MemberDescriptorType
            ):
                self.statements.append(f"{name}.{key} = {self.spell(member, key)}")

    def _object(self, thing: Any, hint: str) -> str | None:
        is_module = isinstance(thing, types.ModuleType)
        kind = types.SimpleNamespace if is_module else type(thing)
        # Paddle's own plain objects are such things as the hook of a weight norm.
        known = kind is types.SimpleNamespace or (kind.__module__.startswith("paddle.nn") and home_of(kind))
        if not (known or is_layer(thing) or is_the_users_code(kind)):
            return None
        name = self._remember(thing, self._new_name(hint))
        self._unfinished[id(thing)] = []
        maker, fields = self.spell(kind, kind.__name__), {}
        for key, value in self._attributes(thing).items():
            text = self.spell(
                value, f"{name}_{key.lstrip('_')}" if is_tensor(value) or key.isdigit() else key
            )
            # An object that refers back to its owner can be given that only once the owner exists.
            owners = [later for i, later in self._unfinished.items() if _uses(text, self._spelled[i])]
            if owners:
                owners[0].append(f"vars({name})[{key!r}] = {text}")
            else:
                fields[key] = text
        self.statements.append(f"{name} = make({', '.join([maker, *_keywords(fields)])})")
        if isinstance(thing, dict) and len(thing) <= MAX_ITEMS:
            base = "dict" if kind.__mro__[-3].__name__ != "OrderedDict" else name
            items = self._items(thing, name)
            self.statements.append(
                f"dict.update({name}, {items})" if base == "dict" else f"{name}.update({items})"
            )
        self.statements += self._unfinished.pop(id(thing))
        return name

    def _attributes(self, thing: Any) -> dict[str, Any]:
        """Return those that the copied code or a library's may read, and that a new object would lack."""
        library = [base for base in type(thing).__mro__[:-1] if not is_the_users_code(base)]
        read = {name for base in library if base is not paddle.nn.Layer for name in names_used_by(base)}
        kept = {}
        for key, value in attributes(thing).items():
            if is_layer(thing) and key in _blank_layer():
                wanted = key in ("training", "_dtype", *_HOOKS) and value != _blank_layer()[key]
            elif isinstance(value, StaticFunction) and _without_wrappers(value) is _without_wrappers(
                getattr(type(thing), key, None)
            ):
                wanted = False  # `to_static(layer)` hides the class's own method behind this
            else:
                # Sublayers and parameters are also reached by iterating, or by computed names.
                held = is_layer(thing) and (is_layer(value) or is_tensor(value))
                wanted = held or key in read or (self._mentions.has(key) and key[:2] != "__")
            if wanted:
                kept[key] = value
        return kept


def _uses(expression: str, variable: str) -> bool:
    return variable in expression and bool(re.search(rf"(?<![\w.'\"]){variable}(?![\w'\"])", expression))


def _keywords(fields: dict[str, str]) -> list[str]:
    """The order must stay, since it is that of a ``Sequential``."""
    if all(key.isidentifier() and not keyword.iskeyword(key) for key in fields):
        return [f"{key}={text}" for key, text in fields.items()]
    return ["**{" + ", ".join(f"{key!r}: {text}" for key, text in fields.items()) + "}"]
