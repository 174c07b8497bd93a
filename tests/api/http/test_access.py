"""Keys, names, origins, TLS and a model's own code."""

import json
import shutil
import ssl
import subprocess

import anthropic
import httpx
import openai
import pytest
import trustme
from starlette.applications import Starlette

from stepfuse import Config, ConfigError, ModelError, Request, create_app
from stepfuse.api import server as hosting
from support.models import tokens_for
from support.processes import STEPFUSE
from support.serving import opened, serving

ASK = {"prompt": tokens_for(0, 40), "max_tokens": 2, "ignore_eos": True}
KEYS = {"server.api_keys": ["first", "second"]}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_keys_guard_every_route_but_health_and_the_page(tiny, monkeypatch):
    monkeypatch.setenv("STEPFUSE_API_KEYS", "third, fourth")
    with serving(tiny(), KEYS) as server:
        paths = [route.path for route in create_app(server.runtime).routes]
        for path in [*paths, "/absent", "/health/", "//health"]:
            for method in ("GET", "POST"):
                response = server.http.request(method, f"{server.http.base_url}{path}")
                is_open = method == "GET" and path in ("/", "/health")
                assert response.status_code == (200 if is_open else 401), (method, path)
        assert response.headers["www-authenticate"] == "Bearer"
        for headers in (
            bearer("first"),
            {"x-api-key": "second"},
            bearer("fourth") | {"x-api-key": "no"},
        ):
            assert server.http.get("/v1/models", headers=headers).status_code == 200
        for wrong in ("Bearer firs", "Bearer first1", "Basic first", "first", b"Bearer \xff"):
            assert server.http.get("/metrics", headers={"authorization": wrong}).status_code == 401
        with pytest.raises(openai.AuthenticationError):
            server.openai.models.list()
        asked = {"model": "m", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            server.anthropic().messages.create(**asked)
        assert server.anthropic(api_key="third").messages.create(**asked).content


@pytest.mark.anyio
async def test_keys_guard_a_mounted_app_too(tiny):
    async with opened(tiny(), KEYS) as runtime:
        app = Starlette()
        app.mount("/llm", create_app(runtime))
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://app"
        ) as http:
            statuses = [
                (await http.get(f"/llm{path}")).status_code for path in ("/", "/health", "/metrics")
            ]
    assert statuses == [200, 200, 401]


@pytest.mark.parametrize("listed", ["", "a,,b", "a b"])
@pytest.mark.anyio
async def test_a_malformed_variable_stops_the_server_before_the_model_loads(monkeypatch, listed):
    monkeypatch.setenv("STEPFUSE_API_KEYS", listed)
    with pytest.raises(ConfigError, match="STEPFUSE_API_KEYS"):
        await hosting.serve(Config())


def test_the_printed_settings_leave_keys_out():
    command = [*STEPFUSE, "config", '--set=server.api_keys=["hush"]']
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert ("hush" in printed, "api_keys is set" in printed) == (False, True)


@pytest.mark.parametrize("shared", [False, True])
def test_prefixes_are_shared_between_keys_only_if_configured(tiny, shared):
    with serving(tiny(), KEYS | {"server.share_prefixes": shared}) as server:
        replies = [
            server.http.post("/v1/completions", json=ASK, headers=bearer(key)).json()
            for key in ("first", "second", "first")
        ]
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    assert cached == [0, 39 * shared, 39]


def test_a_loopback_server_answers_only_its_own_names(tiny):
    with serving(tiny()) as server:
        own = f"127.0.0.1:{server.port}"
        for headers, status in [
            ({"host": f"localhost:{server.port}"}, 200),
            ({"host": "[::1]:80"}, 200),
            ({"origin": f"http://{own}"}, 200),
            ({"host": "site.example"}, 403),
            ({"host": "127.0.0.1.site.example"}, 403),
            ({"host": "[bad"}, 403),
            ({"origin": "https://site.example"}, 403),
            ({"origin": "http://localhost:1"}, 403),
            ({"origin": "null"}, 403),
        ]:
            response = server.http.post("/v1/completions", json=ASK, headers=headers)
            assert response.status_code == status, headers
            assert "access-control-allow-origin" not in response.headers


def test_names_and_origins_can_be_allowed(tiny):
    site = "https://site.example"
    settings = {"server.cors_origins": [site], "server.allowed_hosts": ["proxy.example"]}
    with serving(tiny(), KEYS | settings) as server:
        asking = {
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization",
        }
        for origin, allowed in ((site, site), ("https://other.example", None)):
            response = server.http.options("/v1/completions", headers=asking | {"origin": origin})
            assert response.headers.get("access-control-allow-origin") == allowed
        for key, status in (("first", 200), ("wrong", 401)):
            headers = bearer(key) | {"origin": site, "host": "proxy.example"}
            response = server.http.post("/v1/completions", json=ASK, headers=headers)
            assert response.status_code == status
            assert response.headers["access-control-allow-origin"] == site


@pytest.mark.parametrize(("keys", "warns"), [({}, True), (KEYS, False)])
def test_listening_beyond_loopback_without_a_key_warns(tiny, monkeypatch, caplog, keys, warns):
    monkeypatch.setattr(hosting, "is_loopback", lambda host: False)
    with serving(tiny(), keys) as server:
        assert server.http.get("/health", headers={"host": "site.example"}).status_code == 200
    assert ("set server.api_keys" in caplog.text) == warns


@pytest.mark.parametrize(
    ("table", "named"),
    [
        ({"api_keys": [""]}, "api_keys"),
        ({"api_keys": "one"}, "api_keys"),
        ({"cors_origins": ["https://site.example/"]}, "cors_origins"),
        ({"allowed_hosts": ["site.example:80"]}, "allowed_hosts"),
        ({"tls_key": "key.pem"}, "tls_certificate"),
    ],
)
def test_a_setting_that_could_never_match_is_refused(table, named):
    with pytest.raises(ConfigError, match=named):
        Config.from_dict({"server": table})


def test_tls(tiny, tmp_path):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    files = {"tls_certificate": tmp_path / "cert.pem", "tls_key": tmp_path / "key.pem"}
    with (
        serving(tiny(), {"server": files}) as server,
        httpx.Client(verify=trusting, trust_env=False) as http,
    ):
        url = f"https://127.0.0.1:{server.port}/v1/completions"
        assert http.post(url, json=ASK | {"stream": True}).text.endswith("[DONE]\n\n")
        with pytest.raises(httpx.TransportError):
            server.http.get("/health")
    swapped = Config.from_dict({"server": files | {"tls_key": tmp_path / "cert.pem"}})
    with pytest.raises(ConfigError, match="matching pair"):
        hosting.tls_context(swapped.server)


@pytest.mark.anyio
@pytest.mark.parametrize("part", ["model", "tokenizer"])
async def test_a_model_s_own_code_runs_only_when_trusted(tiny, tmp_path, monkeypatch, part):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))
    folder, mark = shutil.copytree(tiny(), tmp_path / "own"), tmp_path / "ran"
    imports = {
        "model": "from mlx_lm.models.llama import Model, ModelArgs",
        "tokenizer": "import transformers\nclass Own(transformers.PreTrainedTokenizerFast): pass",
    }
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w').close()\n{imports[part]}\n")
    file, more = folder / "config.json", {"model_file": "own.py"}
    if part == "tokenizer":
        file = folder / "tokenizer_config.json"
        more = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    file.write_text(json.dumps(json.loads(file.read_text()) | more))
    try:
        async with opened(folder):
            assert part == "tokenizer"  # transformers can do without it
    except ModelError as error:
        assert "model.trust_remote_code" in str(error)  # noqa: PT017
    assert not mark.exists()
    async with opened(folder, {"model.trust_remote_code": True}) as runtime:
        assert (await runtime.generate(Request(**ASK))).tokens
    assert mark.exists()
