"""Proving from a template's source that it writes each message without regard to distant ones.

Such a template has one loop over the messages, carries nothing from one round to the next, and looks only at
the first few messages, at a message's neighbours and at whether its place is odd. So the late turns of a
long conversation can be rendered without its middle. Whatever is not known to be harmless fails the proof.
"""

import functools
import re

import jinja2
from jinja2 import nodes

_PROMPT = "add_generation_prompt"
_NEARBY = {"first", "last", "previtem", "nextitem"}
_STATEFUL = {"cycler", "joiner", "lipsum", "self"}
# These give iterators, which remember how far they were read.
_LAZY = {
    "batch",
    "items",
    "map",
    "reject",
    "rejectattr",
    "reverse",
    "select",
    "selectattr",
    "slice",
    "unique",
}
_GENERATION = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")


@functools.lru_cache(8)
def reach(source: str) -> int | None:
    """How many messages at the start, and before a turn, may bear on its text. None if there is no telling."""
    try:
        parser = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
        return _Proof().reach(parser.parse(_GENERATION.sub(r"\1with", source)))
    except (jinja2.TemplateSyntaxError, RecursionError):
        return None


class _Proof:
    def __init__(self) -> None:
        self._lists = {"messages"}  # The names of all the messages, or of all but the first few.
        self._dropped = self._furthest = 0
        self._stage = "before"

    def reach(self, template: nodes.Template) -> int | None:
        for node in template.body:
            if self._stage == "before" and isinstance(node, nodes.For) and self._is_list(node.iter):
                self._stage = "inside"
                is_plain = not (node.test or node.recursive or node.else_)
                is_local = is_plain and all(self._is_local(child, True) for child in node.body)
                self._stage = "after"
            else:
                is_local = self._is_local(node, False)
            if not is_local:
                return None
        return self._dropped + self._furthest + 2 if self._stage == "after" else None

    def _is_local(self, node: nodes.Node, in_loop: bool) -> bool:
        """`in_loop` is whether `loop` means the loop over the messages."""
        match node:
            case nodes.Assign(target=nodes.Name(name=name), node=value) if self._is_list(value):
                self._lists.add(name)
                return self._stage == "before"
            case nodes.Getitem(node=value, arg=place) if self._is_near(place, in_loop) and self._is_list(
                value
            ):
                return True
            case nodes.Compare(expr=value, ops=[nodes.Operand(expr=nodes.Const(value=int(count)))]) if (
                self._is_length(value) or (in_loop and _is_index(value))
            ):
                self._furthest = max(self._furthest, count)
                return True
            case nodes.Mod(left=value, right=nodes.Const(value=2)) if in_loop and _is_index(value):
                return True
            case nodes.Getattr(node=nodes.Name(name="loop"), attr=attribute) if in_loop:
                return attribute in _NEARBY
            case nodes.And(left=left, right=right) if in_loop and _is_final_prompt(left, right):
                return True
            case nodes.Test(node=nodes.Name(), name="defined" | "undefined"):
                return True
            case nodes.Name(name=name, ctx="load"):
                is_early = name == _PROMPT and self._stage != "after"
                return not (
                    name in self._lists or name in _STATEFUL or is_early or (name == "loop" and in_loop)
                )
            case nodes.For(iter=value, test=test, body=body, else_=otherwise):
                outside = [value, *otherwise, *([test] if test else [])]
                return all(self._is_local(child, in_loop) for child in outside) and all(
                    self._is_local(child, False) for child in body
                )
            case nodes.Macro() if node.find(nodes.NSRef) or any(
                map(self._is_messages, node.find_all(nodes.Name))
            ):
                return False
            case nodes.Filter(name="random") | nodes.Block():
                return False
            case nodes.NSRef() if self._stage == "inside":
                return False
            case nodes.Break() if in_loop:
                return False
            case nodes.Assign(node=nodes.Filter(name=name)) if name in _LAZY and self._stage == "before":
                return False
        return all(self._is_local(child, in_loop) for child in node.iter_child_nodes())

    def _is_messages(self, node: nodes.Node | None) -> bool:
        return isinstance(node, nodes.Name) and node.name in self._lists

    def _is_list(self, node: nodes.Node) -> bool:
        match node:
            case nodes.Getitem(
                arg=nodes.Slice(start=nodes.Const(value=int(start)), stop=None, step=None)
            ) if self._is_messages(node.node):
                self._dropped += start
                return True
        return self._is_messages(node)

    def _is_length(self, node: nodes.Node) -> bool:
        return isinstance(node, nodes.Filter) and node.name == "length" and self._is_messages(node.node)

    def _is_near(self, place: nodes.Node, in_loop: bool) -> bool:
        match place:
            case nodes.Const(value=int(index)):
                self._furthest = max(self._furthest, index)
                return True
            case nodes.Neg(node=nodes.Const(value=1)):
                return self._stage == "after"
            case nodes.Add(right=nodes.Const(value=1)) | nodes.Sub(right=nodes.Const(value=1)):
                return in_loop and _is_index(place.left, "index0")
        return in_loop and _is_index(place)


def _is_index(node: nodes.Node, *only: str) -> bool:
    is_loop = isinstance(node, nodes.Getattr) and node.node == nodes.Name("loop", "load")
    return is_loop and node.attr in (only or ("index", "index0"))  # type: ignore[attr-defined]


def _is_final_prompt(*sides: nodes.Node) -> bool:
    """`loop.last and add_generation_prompt`, in either order."""
    return (
        nodes.Name(_PROMPT, "load") in sides
        and nodes.Getattr(nodes.Name("loop", "load"), "last", "load") in sides
    )
