"""Records shared between sequences: a radix tree with reference counts, evicted least recently used first.

It holds prompts, and below them the outputs of finished samples. Most outputs are never continued, so they all go
before any prompt does. One that a later prompt takes up is a prompt from then on.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from loopserve.planning.plan import NO_RECORDS, Ints
from loopserve.scheduler.prompt_scores import Scores
from loopserve.scheduler.records import RecordPool

Keys: TypeAlias = NDArray[np.signedinteger]  # one for each position: its token, marked if the position is generated
Key: TypeAlias = tuple[Hashable, int]  # a scope and a first token


def distinct(table: Ints) -> Ints:
    """The records of a page table without its aliases, in order."""
    flat = table.ravel()
    return np.concatenate([flat[:1], flat[1:][flat[1:] != flat[:-1]]])


@dataclass(eq=False, repr=False)
class Node:
    """A run of positions. A reference counts for its ancestors too, so a parent is never idle before its children."""

    parent: "Node | None"
    key: Key  # its entry in the parent's children
    start: int
    tokens: Keys
    records: Ints  # [position, loop]. A position that exited early repeats its last record.
    size: int  # its distinct records
    children: "dict[Key, Node]" = field(default_factory=dict)
    ref_count: int = 0
    in_tree: bool = True  # False once nobody new may use it: it is freed with its last reference
    is_output: bool = False  # whether a finished sample left it, and no prompt has used it. So are all below it.
    scores: Scores | None = None  # they cover its tokens, if a prompt with `prompt_logprobs` has gone through it

    def owned(self, first: int = 0) -> Ints:
        """Its records from its position number `first` on, each once."""
        return self.records[first:] if self.size == self.records.size else distinct(self.records[first:])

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
        self.root = Node(None, (None, 0), 0, NO_RECORDS, NO_RECORDS, 0)
        self._idle: OrderedDict[Node, None] = OrderedDict()  # oldest first, and children before their parents
        self._outputs: OrderedDict[Node, None] = OrderedDict()  # the same, for idle nodes that are outputs
        self.idle_records = self.output_records = 0
        self.epoch = 0
        """How often it has been cleared."""

    def acquire(self, scope: Hashable, tokens: Keys, as_prompt: bool = True) -> Node:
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
            self._unlist(held)
            held.ref_count += 1
            held.is_output &= not as_prompt
        return node

    def insert(self, node: Node, scope: Hashable, tokens: Keys, records: Ints, aliases: int = 0) -> Node | None:
        """Add what follows an acquired node, and take a reference to that too. None if the tree has it already.

        `aliases` is the number of entries in `records` that repeat the one before.
        """
        key = scope, int(tokens[0])
        if key in node.children:
            return None
        node.children[key] = Node(node, key, node.end, tokens, records, records.size - aliases, ref_count=1)
        return node.children[key]

    def release(self, node: Node) -> None:
        for held in node.path():
            held.ref_count -= 1
            if held.ref_count:
                continue
            if not held.in_tree:
                self._pool.free(held.owned())
            elif held.is_output:
                self._outputs[held] = None
                self.output_records += held.size
            else:
                self._idle[held] = None
                self.idle_records += held.size

    def invalidate(self, node: Node, position: int) -> None:
        """Take an acquired prefix out of the tree from `position` on, because those records will never be written."""
        for held in list(node.path()):
            if held.start <= position < held.end:
                self._split(held, position)
                self._detach(held)

    def evict(self, count: int) -> None:
        """Free at least `count` idle records, or all of them.

        Outputs go whole, so that most ticks find free records and evict nothing. Prompts shrink from their ends.
        """
        while count > 0 and self._outputs:
            node = next(iter(self._outputs))
            count -= node.size
            self._detach(node)
        while count > 0 and self._idle:
            node = next(iter(self._idle))
            keep = max(0, len(node.tokens) - -(-count // node.records.shape[1]))
            if keep:
                freed = node.owned(keep)
                self._pool.free(freed)
                count -= freed.size
                self.idle_records -= freed.size
                node.tokens, node.records, node.size = node.tokens[:keep], node.records[:keep], node.size - freed.size
            else:
                count -= node.size
                self._detach(node)

    def clear(self) -> None:
        """Forget every prefix. Sequences keep the records that they hold."""
        self.epoch += 1
        for node in list(self.root.children.values()):
            self._detach(node)

    def _detach(self, top: Node) -> None:
        if top.in_tree and top.parent is not None:
            del top.parent.children[top.key]
        for node in top.subtree():
            node.in_tree = False
            if self._unlist(node):
                self._pool.free(node.owned())

    def _unlist(self, node: Node) -> bool:
        """Take a node off the lists for eviction. Returns whether it was on one."""
        if node in self._outputs:
            del self._outputs[node]
            self.output_records -= node.size
        elif node in self._idle:
            del self._idle[node]
            self.idle_records -= node.size
        else:
            return False
        return True

    def _split(self, node: Node, position: int) -> Node:
        """The node that ends at `position`, cut from the front of `node` if need be. `node` keeps the rest."""
        assert node.parent is not None
        cut = position - node.start
        if cut in (0, len(node.tokens)):
            return node if cut else node.parent
        size = node.size - node.owned(cut).size
        first = Node(node.parent, node.key, node.start, node.tokens[:cut], node.records[:cut], size)
        first.ref_count, first.in_tree, first.is_output = node.ref_count, node.in_tree, node.is_output
        first.scores = node.scores
        if node.in_tree:
            node.parent.children[node.key] = first
        for listed in (self._idle, self._outputs):
            if node in listed:
                listed[first] = None
        node.parent, node.key, node.start = first, (node.key[0], int(node.tokens[cut])), position
        node.tokens, node.records, node.size = node.tokens[cut:], node.records[cut:], node.size - first.size
        first.children[node.key] = node
        return first
