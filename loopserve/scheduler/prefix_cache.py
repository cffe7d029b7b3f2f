"""Prompt records shared between sequences: a radix tree with reference counts, evicted least recently used first."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from loopserve.plan import NO_RECORDS, Ints
from loopserve.scheduler.records import RecordPool

Key: TypeAlias = tuple[Hashable, int]  # a scope and a first token


@dataclass(eq=False, repr=False)
class Node:
    """A run of positions. A reference counts for its ancestors too, so a parent is never idle before its children."""

    parent: "Node | None"
    key: Key  # its entry in the parent's children
    start: int
    tokens: Ints
    records: Ints  # [position, loop]
    children: "dict[Key, Node]" = field(default_factory=dict)
    ref_count: int = 0
    in_tree: bool = True  # False once nobody new may use it: it is freed with its last reference

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def path(self) -> Iterator["Node"]:
        """This node and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def subtree(self) -> Iterator["Node"]:
        stack = [self]
        while stack:
            node = stack.pop()
            stack.extend(node.children.values())
            yield node


class PrefixCache:
    """Prompts only share within a `scope`, which holds whatever else their records depend on."""

    def __init__(self, pool: RecordPool) -> None:
        self._pool = pool
        self.root = Node(None, (None, 0), 0, NO_RECORDS, NO_RECORDS)
        self._idle: OrderedDict[Node, None] = OrderedDict()  # oldest first, and children before their parents
        self.idle_records = 0

    def acquire(self, scope: Hashable, tokens: Ints) -> Node:
        """Take a reference to the longest cached prefix of `tokens`, which ends at the returned node's `end`."""
        node = self.root
        while node.end < len(tokens) and (child := node.children.get((scope, int(tokens[node.end])))):
            ahead = tokens[child.start : child.end]
            differing = np.flatnonzero(ahead != child.tokens[: len(ahead)])
            end = child.start + int(differing[0] if differing.size else len(ahead))
            node = self._split(child, end)
            if node is not child:
                break
        for held in node.path():
            if held in self._idle:
                del self._idle[held]
                self.idle_records -= held.records.size
            held.ref_count += 1
        return node

    def insert(self, node: Node, scope: Hashable, tokens: Ints, records: Ints) -> Node | None:
        """Add what follows an acquired node, and take a reference to that too. None if the tree has it already."""
        key = scope, int(tokens[0])
        if key in node.children:
            return None
        node.children[key] = Node(node, key, node.end, tokens, records, ref_count=1)
        return node.children[key]

    def release(self, node: Node) -> None:
        for held in node.path():
            held.ref_count -= 1
            if held.ref_count:
                continue
            if held.in_tree:
                self._idle[held] = None
                self.idle_records += held.records.size
            else:
                self._pool.free(held.records)

    def invalidate(self, node: Node, position: int) -> None:
        """Take an acquired prefix out of the tree from `position` on, because those records will never be written."""
        for held in list(node.path()):
            if held.start <= position < held.end:
                self._split(held, position)
                self._detach(held)

    def evict(self, count: int) -> None:
        """Free at least `count` idle records, or all of them. Prompts shrink from their ends."""
        while count > 0 and self._idle:
            node = next(iter(self._idle))
            keep = max(0, len(node.tokens) - -(-count // node.records.shape[1]))
            count -= node.records[keep:].size
            if keep:
                self._pool.free(node.records[keep:])
                self.idle_records -= node.records[keep:].size
                node.tokens, node.records = node.tokens[:keep], node.records[:keep]
            else:
                self._detach(node)

    def clear(self) -> None:
        """Forget every prefix. Sequences keep the records that they hold."""
        for node in list(self.root.children.values()):
            self._detach(node)

    def _detach(self, top: Node) -> None:
        if top.in_tree and top.parent is not None:
            del top.parent.children[top.key]
        for node in top.subtree():
            node.in_tree = False
            if node in self._idle:
                del self._idle[node]
                self.idle_records -= node.records.size
                self._pool.free(node.records)

    def _split(self, node: Node, position: int) -> Node:
        """The node that ends at `position`, cut from the front of `node` if need be. `node` keeps the rest."""
        assert node.parent is not None
        cut = position - node.start
        if cut in (0, len(node.tokens)):
            return node if cut else node.parent
        first = Node(node.parent, node.key, node.start, node.tokens[:cut], node.records[:cut])
        first.ref_count, first.in_tree = node.ref_count, node.in_tree
        if node.in_tree:
            node.parent.children[node.key] = first
        if node in self._idle:
            self._idle[first] = None
        node.parent, node.key, node.start = first, (node.key[0], int(node.tokens[cut])), position
        node.tokens, node.records = node.tokens[cut:], node.records[cut:]
        first.children[node.key] = node
        return first
