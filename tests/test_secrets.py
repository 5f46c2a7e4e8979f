import pytest
from hypothesis import given
from hypothesis import strategies as st

from cinnbisect.model import secrets
from cinnbisect.model.run import RunInfo


@pytest.fixture(autouse=True)
def nothing_is_known(monkeypatch):
    monkeypatch.setattr(secrets, "_known", set())


@pytest.mark.parametrize(
    ("command", "secret"),
    [
        (["--token", "s3cr3t-value"], "s3cr3t-value"),
        (["--db-password=hunter"], "hunter"),
        (["--hf_token", "-begins-with-a-dash"], "-begins-with-a-dash"),
        (["--apiKey", "with a space"], "with a space"),
        (["-o", "Global.wandb_key=0123abcd"], "0123abcd"),
        (["--data", "https://me:p%40ss@example.org/a"], "p@ss"),
        (["--data=https://example.org/a?x=1&access_token=abc123"], "abc123"),
        (["sh", "-c", "python train.py --secret abc123"], "abc123"),
    ],
)
def test_a_secret_of_the_command_is_hidden_wherever_it_recurs(command, secret):
    info = secrets.hidden_in(RunInfo("static", log_tail=f"cannot log in with {secret}.", command=command))
    assert info.log_tail == "cannot log in with REDACTED."
    assert secret not in " ".join(info.command)
    assert "REDACTED" in " ".join(info.command)


def test_a_short_secret_is_hidden_only_beside_its_name():
    assert secrets.learn(["--password", "1024"]) == ["--password", "REDACTED"]
    assert secrets.hide("--password 1024 gives float32[1024]") == "--password REDACTED gives float32[1024]"


def test_a_launcher_passes_a_secret_on(tmp_path, monkeypatch):
    (tmp_path / "train.sh").write_text('python train.py \\\n  --token "$MINE"\n')
    monkeypatch.setenv("MINE", "abc123def")
    secrets.learn_from_launch(["bash", str(tmp_path / "train.sh")])
    assert secrets.hide("401 for abc123def") == "401 for REDACTED"


def test_a_variable_of_a_profile_is_hidden():
    settings = {"env": {"HF_TOKEN": "abcdefgh", "FLAGS_x": "1"}}
    assert secrets.hidden_in(settings) == {"env": {"HF_TOKEN": "REDACTED", "FLAGS_x": "1"}}


@pytest.mark.parametrize(
    "text",
    [
        "--pad_token <pad> --max_new_token 512 --tokenizer bert --use_auth true --mask causal",
        "PWD=/home/me/job",
        "h = attention(query,key=keys,token=x1)",
        "ssh://git@example.org/a.git",
    ],
)
def test_what_only_resembles_a_secret_stays(text):
    assert (secrets.hide(text), secrets.learn(text.split())) == (text, text.split())


@given(st.text(st.characters(exclude_categories=["C", "Z"]), min_size=8).map("0{}".format))
def test_any_value_of_a_secret_option_goes(value):
    secrets._known.clear()
    secrets.learn(["--token", value])
    assert value not in secrets.hide(f"argv: {['--token', value]}, then {value}")
