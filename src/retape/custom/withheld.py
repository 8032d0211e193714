"""A value that is an error only if it is used."""

from typing import Any, NoReturn

from retape._core.errors import RetapeError


class Withheld:
    """Takes the place of a value that a rule must not use. Any use raises the reason."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RetapeError(self.reason)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument in (*args, *(kwargs or {}).values()):
            for value in argument if isinstance(argument, list | tuple) else (argument,):
                if isinstance(value, cls):
                    value.refuse()
        return NotImplemented


_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_OTHER = "bool int float complex index len iter getitem contains call neg pos abs invert round"
for _name in f"{_BINARY} r{_BINARY.replace(' ', ' r')} {_OTHER} eq ne lt le gt ge".split():
    setattr(Withheld, f"__{_name}__", Withheld.refuse)
