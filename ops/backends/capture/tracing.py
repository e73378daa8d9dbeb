"""A step as a list of calls of primitives. Running that list skips the modules, the ops' checks and autograd.

Between primitives a step only makes views. So each tensor that one is given either outlives the step, as a weight or
the cache does, or is a view of an earlier one's result. The primitives themselves run anew each time, and are free to
look at positions and experts.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .watching import Step, only_views

_OFTEN_IDLE = ("cast", "matmul_input")  # where these return their argument, they have done nothing

_Results = dict[int, Tensor]  # those of a replay so far, by number
_Fetch = Callable[[_Results], Any]  # makes an argument out of them


class _Call(NamedTuple):
    primitive: str
    arguments: list[Any]  # with None for each that is fetched
    options: dict[str, Any]  # those that are not fetched
    fetched_arguments: list[tuple[int, _Fetch]]
    fetched_options: list[tuple[str, _Fetch]]
    results: list[int]  # their numbers
    finished: list[int]  # the results that no later call reads


class Tracer:
    """Notes the calls that a step makes as it runs once, and passes them on to a back end."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._calls: list[_Call] = []
        self._results: Any = WeakIdKeyDictionary()  # by storage: a result's number, shape and start
        self._last_readers: list[int] = []  # of each result
        self._checked: Any = WeakIdKeyDictionary()  # by tensor: what its latest check asked
        self._guard = ExitStack()

    def trace(self, step: Step) -> Step:
        """`step` must reach the primitives through `call`."""
        with self._guard:
            self._guard.enter_context(only_views())
            output = step()
        fetch_output = self._fetcher(output) or (lambda results: output)
        for number, reader in enumerate(self._last_readers):
            if reader < len(self._calls):
                self._calls[reader].finished.append(number)
        return partial(_replay, self._backend, self._calls, fetch_output, output.device)

    def call(self, primitive: str, *arguments: Any, **options: Any) -> Any:
        self._guard.close()
        returned = getattr(self._backend, primitive)(*arguments, **options)
        if returned is not None and not any(returned is given for given in (*arguments, *options.values())):
            returned = _contiguous(returned)
            self._note(primitive, arguments, options, (returned,) if isinstance(returned, Tensor) else returned)
        elif primitive not in _OFTEN_IDLE and not self._is_repeated_check(primitive, arguments):
            self._note(primitive, arguments, options, ())
        self._guard.enter_context(only_views())
        return returned

    def _is_repeated_check(self, primitive: str, arguments: tuple[Any, ...]) -> bool:
        """Each layer checks the same rows of the cache."""
        if primitive != "checked_indices":
            return False
        indices, *limits = arguments
        is_repeated = self._checked.get(indices) == limits
        self._checked[indices] = limits
        return is_repeated

    def _note(
        self, primitive: str, arguments: tuple[Any, ...], options: dict[str, Any], results: tuple[Tensor, ...]
    ) -> None:
        by_place = {place: fetch for place, value in enumerate(arguments) if (fetch := self._fetcher(value))}
        by_name = {name: fetch for name, value in options.items() if (fetch := self._fetcher(value))}
        fixed_arguments = [None if place in by_place else value for place, value in enumerate(arguments)]
        fixed_options = {name: value for name, value in options.items() if name not in by_name}
        numbers = [self._numbered(result) for result in results]
        fetched = list(by_place.items()), list(by_name.items())
        self._calls.append(_Call(primitive, fixed_arguments, fixed_options, *fetched, numbers, []))

    def _numbered(self, result: Tensor) -> int:
        number = len(self._last_readers)
        self._last_readers.append(len(self._calls))
        self._results[result.untyped_storage()] = number, result.shape, result.storage_offset()
        return number

    def _fetcher(self, value: Any) -> _Fetch | None:
        """For an argument of the next call. None if nothing in it was made by this step."""
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            fields = {name: fetch for name in value._fields if (fetch := self._fetcher(getattr(value, name)))}
            fixed = {name: getattr(value, name) for name in value._fields if name not in fields}
            return partial(_fetch_fields, partial(type(value), **fixed), fields) if fields else None
        if not isinstance(value, Tensor) or value.untyped_storage() not in self._results:
            return None
        number, shape, start = self._results[value.untyped_storage()]
        self._last_readers[number] = len(self._calls)
        offset = value.storage_offset() - start
        if value.shape == shape and value.is_contiguous() and not offset:
            return itemgetter(number)
        return partial(_fetch_view, number, tuple(value.shape), value.stride(), offset)


def _fetch_view(number: int, size: tuple[int, ...], strides: tuple[int, ...], offset: int, results: _Results) -> Tensor:
    result = results[number]
    return result.as_strided(size, strides, result.storage_offset() + offset)


def _fetch_fields(build: Callable[..., Any], fields: dict[str, _Fetch], results: _Results) -> Any:
    return build(**{name: fetch(results) for name, fetch in fields.items()})


def _replay(backend: Any, calls: list[_Call], fetch_output: _Fetch, device: torch.device) -> Tensor:
    results: _Results = {}
    is_autocast = torch.is_autocast_enabled(device.type)  # primitives choose their own dtypes
    with torch.inference_mode(), torch.autocast(device.type, enabled=False) if is_autocast else nullcontext():
        for primitive, arguments, options, fetched_arguments, fetched_options, numbers, finished in calls:
            arguments = arguments.copy()
            for place, fetch in fetched_arguments:
                arguments[place] = fetch(results)
            if fetched_options:
                options = options | {name: fetch(results) for name, fetch in fetched_options}
            returned = getattr(backend, primitive)(*arguments, **options)
            if numbers and isinstance(returned, Tensor):
                results[numbers[0]] = returned.contiguous()
            elif numbers:
                results.update(zip(numbers, _contiguous(returned), strict=True))
            for number in finished:
                del results[number]
        return fetch_output(results)


def _contiguous(returned: Any) -> Any:
    """A result's layout may depend on the data, and the views of it that were noted must not."""
    return returned.contiguous() if isinstance(returned, Tensor) else tuple(x.contiguous() for x in returned)
