"""The radix tree, against a dictionary with one entry per prefix."""

from random import Random

import numpy as np
import pytest

from loopserve.scheduler.prefix_cache import PrefixCache
from loopserve.scheduler.records import RecordPool

LOOPS = 2


class Tree:
    def __init__(self):
        self.pool = RecordPool(4000)
        self.cache = PrefixCache(self.pool)

    def admit(self, tokens, scope=None):
        """Hold what is cached and publish the rest. Returns the held node and the length of the hit."""
        tokens = np.array(tokens, np.int32)
        node = self.cache.acquire(scope, tokens)
        hit = node.end
        if hit < len(tokens):
            records = self.pool.allocate((len(tokens) - hit) * LOOPS).reshape(-1, LOOPS)
            node = self.cache.insert(node, scope, tokens[hit:], records)
        return node, hit

    def visit(self, tokens):
        self.cache.release(self.admit(tokens)[0])

    def listed(self):
        """Records by (scope, prefix)."""
        found = {}
        for node in self.cache.root.subtree():
            found |= entries(node, node.key[0])
        return found


def entries(node, scope):
    path = list(node.path())[::-1]
    tokens = [token for part in path for token in part.tokens.tolist()]
    records = [tuple(row) for part in path for row in part.records.tolist()]
    return {(scope, tuple(tokens[: at + 1])): records[at] for at in range(len(tokens))}


def flat(*mappings):
    return {record for mapping in mappings for row in mapping.values() for record in row}


@pytest.mark.parametrize("seed", range(8))
def test_the_tree_agrees_with_a_dictionary(seed):
    random, tree, model, holds = Random(seed), Tree(), {}, []
    for _ in range(200):
        chance = random.random()
        if chance < 0.4:
            scope, tokens = random.choice("aab"), tuple(random.choices((1, 2), (3, 1), k=random.randint(1, 8)))
            node, hit = tree.admit(tokens, scope)
            assert hit == sum((scope, tokens[: at + 1]) in model for at in range(len(tokens)))
            holds.append((node, scope, entries(node, scope)))
            model = holds[-1][2] | model
        elif chance < 0.8 and holds:
            tree.cache.release(holds.pop(random.randrange(len(holds)))[0])
        elif 0.8 <= chance < 0.86 and holds:
            node, scope, own = random.choice(holds)
            position = random.randrange(node.end)
            _, cut = first = list(own)[position]
            tree.cache.invalidate(node, position)
            if model.get(first) == own[first]:
                model = {key: row for key, row in model.items() if (key[0], key[1][: len(cut)]) != first}
        elif 0.86 <= chance < 0.98:
            count, idle, free = random.randint(1, 12), tree.cache.idle_records, tree.pool.num_free
            tree.cache.evict(count)
            assert min(count, idle) <= tree.pool.num_free - free < count + LOOPS
            model = {key: row for key, row in model.items() if key in tree.listed()}
        elif chance >= 0.98:
            tree.cache.clear()
            model = {}

        assert tree.listed() == model
        assert all(entries(node, scope) == own for node, scope, own in holds)
        held = flat(*(own for _, _, own in holds))
        assert set(tree.pool.ids.used_ids().tolist()) == flat(model) | held
        assert tree.cache.idle_records == len(flat(model) - held)
        assert tree.pool.num_free == tree.pool.total - len(flat(model) | held)


def test_eviction_takes_the_least_recently_used_from_its_end():
    tree = Tree()
    for tokens in ([1, 2, 3], [1, 2, 4], [5, 6], [1, 2, 3]):
        tree.visit(tokens)
    order = []
    while before := tree.listed().keys():
        tree.cache.evict(1)
        ((_, gone),) = before - tree.listed().keys()
        order.append(gone)
    assert order == [(1, 2, 4), (5, 6), (5,), (1, 2, 3), (1, 2), (1,)]


def test_a_prefix_is_evicted_only_after_its_last_reference_is_released():
    tree = Tree()
    first, second = tree.admit([1, 2, 3])[0], tree.admit([1, 2, 4])[0]
    assert [node.ref_count for node in first.path()] == [1, 2]
    tree.cache.release(first)
    tree.cache.evict(100)
    assert [prefix for _, prefix in tree.listed()] == [(1,), (1, 2), (1, 2, 4)]
    tree.cache.release(second)
    tree.cache.evict(100)
    assert tree.pool.num_free == tree.pool.total
