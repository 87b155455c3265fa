import pytest
from aiohttp import encode_basic_auth, web
from aiohttp.test_utils import make_mocked_request

from gpuwatch.config import Config
from gpuwatch.model.errors import UserError
from gpuwatch.server.access import Access, decide_access

TOKEN = "0123456789abcdef"
PLAYBOOK = {"name": "p", "match": {"kind": "fault"}, "steps": [{"action": "command", "argv": ["true"]}]}


@pytest.fixture(autouse=True)
def _no_token(monkeypatch):
    monkeypatch.delenv("GPUWATCH_TOKEN", raising=False)


def statuses(access, authorization="", host="localhost:9401"):
    """For sending, and for reading."""

    def status(check):
        try:
            check(make_mocked_request("GET", "/", {"Host": host, "Authorization": authorization}))
        except web.HTTPException as refusal:
            return refusal.status
        return 200

    return status(access.check_sender), status(access.check_reader)


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1", "127.0.0.1:9401", "[::1]:9401"])
def test_loopback_needs_no_token(host):
    assert statuses(Access(on_loopback=True, token=None), host=host) == (200, 200)


def test_a_token_on_loopback_guards_only_sending():
    assert statuses(Access(on_loopback=True, token=TOKEN)) == (401, 200)


@pytest.mark.parametrize("on_loopback", [True, False])
@pytest.mark.parametrize("authorization", [f"Bearer {TOKEN}", encode_basic_auth("anyone", TOKEN)])
def test_the_token_opens_everything_under_any_name(on_loopback, authorization):
    assert statuses(Access(on_loopback, TOKEN), authorization, host="gpuwatch.example") == (200, 200)


@pytest.mark.parametrize(
    "authorization",
    ["", "Bearer", f"Bearer {TOKEN}0", "Basic é", "Bearer é", encode_basic_auth(TOKEN, "")],
)
def test_off_loopback_nothing_else_does(authorization):
    assert statuses(Access(on_loopback=False, token=TOKEN), authorization) == (401, 401)


def test_off_loopback_the_user_must_choose_a_token():
    with pytest.raises(UserError, match="beyond this machine needs a token"):
        decide_access(False, Config(), own_token=TOKEN)


def test_a_playbook_that_acts_needs_a_token_even_on_loopback():
    assert decide_access(True, Config(playbooks=[PLAYBOOK])).token is None
    automatic = Config(playbooks=[PLAYBOOK | {"mode": "automatic"}])
    assert decide_access(True, automatic, own_token=TOKEN).token == TOKEN
    with pytest.raises(UserError, match="playbook p runs commands"):
        decide_access(True, automatic)


def test_a_guessable_token_is_refused(monkeypatch):
    monkeypatch.setenv("GPUWATCH_TOKEN", "changeme")
    with pytest.raises(UserError, match="at least 16"):
        decide_access(True, Config())
