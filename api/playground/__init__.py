"""A page for trying the model and watching the batch. Its feed is for that page alone."""

import base64
import hashlib
import re
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from stepfuse.actors.supervisor import Runtime
from stepfuse.api.http.errors import JSON


def routes(runtime: Runtime) -> list[Route]:
    html = _page()
    policy = _content_security_policy(html)

    async def page(_: Request) -> Response:
        return HTMLResponse(html, headers={"content-security-policy": policy})

    async def forwards(request: Request) -> Response:
        after = request.query_params.get("after", "")
        seen, batch = int(after) if re.fullmatch("[0-9]{1,15}", after) else 0, runtime.batch
        recent = batch.metrics.recent
        seen *= bool(recent) and seen <= recent[-1][0]  # the page outlived a restart
        fresh = [each for each in recent if each[0] > seen]
        models = [(each.name, each.state, each.kind) for each in runtime.registry.all]
        return JSON({"forwards": fresh, "load": batch.stats, "models": models})

    return [Route("/", page), Route("/playground/forwards", forwards)]


def _page() -> str:
    """Inlines the page's style and scripts, which a browser would request without the API key."""

    def read(name: str) -> str:
        return files(__package__).joinpath(name).read_text("utf-8")

    html = read("index.html")
    html = re.sub(
        '<link rel="stylesheet" href="(.+?)">', lambda m: f"<style>{read(m[1])}</style>", html
    )
    return re.sub('<script src="(.+?)">', lambda m: f"<script>{read(m[1])}", html)


def _content_security_policy(html: str) -> str:
    """Allows only the page's own code, so markup from a model could run and load nothing."""
    policy = "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
    # A browser ignores a repeated directive, so each one lists all of its hashes.
    for tag in ("script", "style"):
        policy += f"; {tag}-src"
        for text in re.findall(f"<{tag}>(.*?)</{tag}>", html, re.DOTALL):
            digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
            policy += f" 'sha256-{digest}'"
    return policy
