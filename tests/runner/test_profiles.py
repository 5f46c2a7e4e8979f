"""The readers of what users type: profiles, steps and sizes."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from cinnbisect.model.errors import InputError
from cinnbisect.runner.options import WatchLimit, parse_size, parse_steps, parse_watch
from cinnbisect.runner.profiles import built_in_names, load_profile


def load(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "我的 profile.yaml"
    path.write_bytes(text.encode(encoding) if isinstance(text, str) else text)
    return load_profile(path)


def test_the_built_in_profiles_and_their_bases():
    profiles = {name: load_profile(name) for name in built_in_names()}
    bases = {name: profile.default_base() for name, profile in profiles.items()}
    assert sorted(profiles) == ["cinn", "cinn-unfused", "eager", "onednn", "prim", "static"]
    assert (bases["prim"].name, bases["static"].name, len(profiles["onednn"].passes)) == (
        "static",
        "eager",
        33,
    )
    assert (bases["cinn"].compiler, bases["cinn"].cinn_backend) == ("none", True)
    assert bases["cinn"].env == profiles["cinn"].env
    assert profiles["cinn-unfused"].env["FLAGS_use_cinn"] == "1"


def test_a_key_replaces_and_env_merges(tmp_path):
    (tmp_path / "my pass.py").touch()
    profile = load(
        tmp_path, "extends: cinn\ncompiler: my pass.py:go\nenv: {NVIDIA_TF32_OVERRIDE: 1, A: 010, B: true}"
    )
    assert profile.compiler == f"{tmp_path / 'my pass.py'}:go"
    expected = {"NVIDIA_TF32_OVERRIDE": "1", "FLAGS_use_cinn": "1", "A": "010", "B": "1"}
    assert expected.items() <= profile.env.items()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_crlf(tmp_path, encoding):
    assert load(tmp_path, "# 注释\r\nprim: true\r\nenv: {A: 数据}\r\n", encoding).env == {"A": "数据"}


BOMB = "a: &a [x, x]\n" + "".join(f"b{n}: &b{n} [{f'*b{n - 1}, ' * 9 if n else '*a'}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pases: [a]", "Did you mean 'passes'"),
        ("extends: onedn", "Did you mean 'onednn'"),
        ("extends: 我的 profile.yaml", "circle"),
        ("prim: true\nprim: false", "line 2 repeats"),
        ("prim: perhaps", "prim"),
        ("passes: [a]", "no effect"),
        ("compiler: passes", "needs a list"),
        ("compiler: absent.py:f", "does not exist"),
        ("compiler: cin", "Did you mean 'cinn'"),
        ("env: [A=1]", "must map"),
        ("prim: [true", "not valid YAML"),
        ("", "key: value"),
        ("env: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("env: " + "[" * 5000, "nests deeper"),
        ("env: &a [*a]", "aliases"),
        pytest.param(BOMB, "aliases", id="alias bomb"),
        pytest.param("#" * 300_000, "larger than", id="large"),
    ],
)
def test_a_broken_profile_is_refused_by_name(tmp_path, text, message):
    with pytest.raises(InputError, match=message) as error:
        load(tmp_path, text)
    assert "我的 profile.yaml" in str(error.value)


keys = st.sampled_from(["extends", "prim", "compiler", "passes", "env", "base", "skip_in_training"])
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda s: st.lists(s) | st.dictionaries(st.text(), s),
    max_leaves=4,
)


@given(st.binary(max_size=40) | st.dictionaries(keys, anything).map(yaml.safe_dump))
def test_any_file_loads_or_gets_a_clear_error(tmp_path_factory, content):
    try:
        assert load(tmp_path_factory.mktemp("profile"), content).name == "我的 profile"
    except InputError as error:
        assert "我的 profile.yaml" in str(error)


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 5)), min_size=1))
def test_steps_cover_what_was_typed(spans):
    steps = parse_steps(", ".join(f"{first}-{first + more}" for first, more in spans))
    assert {n for a, b in steps for n in range(a, b + 1)} == {
        a + n for a, more in spans for n in range(more + 1)
    }


@given(st.integers(0, 10**6), st.sampled_from([("s", 1), (" m", 60), ("MIN", 60), ("h", 3600)]))
def test_a_watch_is_steps_or_a_time(number, unit):
    assert parse_watch(f" {number} ") == WatchLimit(steps=number)
    assert parse_watch(f"{number}{unit[0]}") == WatchLimit(seconds=number * unit[1])
    assert parse_watch("all") == WatchLimit()


def test_sizes():
    assert [parse_size(text) for text in ("300MB", "1.5 gb", "2GiB", "10")] == [3e8, 1.5e9, 2**31, 10]


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (parse_steps, "2-1"),
        (parse_steps, ""),
        (parse_size, "0"),
        (parse_size, "big"),
        (parse_watch, "-1"),
        (parse_watch, "5 days"),
    ],
)
def test_nonsense_is_refused(parse, text):
    with pytest.raises(InputError, match="cannot read"):
        parse(text)
