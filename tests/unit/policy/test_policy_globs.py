import random

import pytest

from ebpf_agent.policy import globs as product
from tests import globs


@pytest.mark.parametrize("seed", range(40))
def test_the_walker_agrees_with_wcmatch(rules, seed):
    rng = random.Random(seed)
    roots = rng.choices(["/top", "/top", "**", "${workspace}"], k=6)
    patterns = [globs.random_pattern(rng, root) for root in roots]
    loaded = rules(*(f"file: {{path: '{pattern}'}}, action: deny" for pattern in patterns))
    spelled = [pattern.replace("${workspace}", "/top") for pattern in patterns]
    for path in globs.random_paths(rng, "/top", 100):
        hits = (f"r{n}" for n, pattern in enumerate(spelled) if globs.matches(pattern, path))
        assert loaded.rule("read", path, workspace="/top") == next(hits, None), (path, patterns)


@pytest.mark.parametrize("seed", range(10))
def test_descending_name_by_name_agrees_with_wcmatch(seed):
    rng = random.Random(seed)
    paths = globs.random_paths(rng, "/top", 60)
    for pattern in (globs.random_pattern(rng, "/top") for _ in range(30)):
        for path in paths:
            rests = {product.parse(pattern).parts}
            for name in product.split(path.encode()):
                rests = {left for rest in rests for left in product.descend(rest, name)}
            expected = globs.matches(pattern, path)
            assert any(map(product.is_matched, rests)) == expected, (pattern, path)


@pytest.mark.parametrize(
    ("pattern", "hits", "misses"),
    [
        ("/", ["/"], ["/a"]),
        ("**", ["/", "/a/b"], []),
        ("/*", ["/a", "/.a"], ["/", "/a/b"]),
        ("/a/**", ["/a", "/a/b/c"], ["/ab"]),
        ("/a//./b", ["/a/b"], ["/a/b/c"]),
        ("/a/**/b", ["/a/b", "/a/x/y/b"], ["/a/xb"]),
        ("/a/?", ["/a/x", "/a/日"], ["/a", "/a/xy"]),
        ("/a/[x]{y}", ["/a/[x]{y}"], ["/a/x"]),
        ("**.pem", ["/a/b.pem"], ["/a.pem/b"]),
        ("${workspace}", ["/w"], ["/w/a", "/"]),
        ("${workspace}/**", ["/w", "/w/a"], ["/wa"]),
        ("~/x", ["/root/x", "/home/anyone/x"], ["/home/x", "/x"]),
    ],
)
def test_patterns(rules, pattern, hits, misses):
    loaded = rules(f"file: {{path: '{pattern}'}}, action: deny")
    assert [path for path in hits + misses if loaded.rule("read", path, workspace="/w")] == hits


@pytest.mark.parametrize(
    ("globs", "args", "matched"),
    [
        ("[install]", ["-q", "install"], True),
        ("[install]", ["installer"], False),
        ("[push, '--force*']", ["push", "origin", "--force-with-lease"], True),
        ("[push, '--force*']", ["--force", "push"], False),
        ("['*a*', '*a*']", ["aaa"], False),
        ("['*a*', '*a*']", ["aaa", "a"], True),
        ("['*.sh']", ["/x/y.sh"], True),
        ("['*']", [""], True),
        ("['*']", [], False),
        ("['a?*']", ["a"], False),
        ("['a?']", ["a/"], True),
        ("['']", ["a"], False),
    ],
)
def test_arguments(rules, globs, args, matched):
    loaded = rules(f"exec: {{args: {globs}}}, action: deny")
    assert loaded.check("exec", "/x/tool", *args).refused == matched
