"""`/docs`, on a server with keys and behind a proxy's prefix. No request may leave that server."""

import re

import pytest
from playwright.sync_api import expect

from support.service import photo, wait_for

from .driving import SECRET, file


@pytest.fixture(scope="module")
def home(guarded):
    return guarded.home


def field(route, name):
    row = route.locator(f'tr[data-property-name="{name}"], tr[data-param-name="{name}"]')
    return row.locator("input:not([type=checkbox]), select")


def tried(page, method, path, fields):
    """Opens a route, gives it an image if it takes one and these fields, and executes it.

    The clicks are bare events, since waiting for Swagger UI to hold still takes seconds a route.
    """
    route = page.locator(f'.opblock-{method}:has([data-path="{path}"])')
    route.locator(".opblock-summary-control").dispatch_event("click")
    route.locator(".try-out__btn").dispatch_event("click")
    route.locator(".execute").wait_for()
    if (add := route.locator('tr[data-property-name="images"] button')).count():
        add.dispatch_event("click")
    if (picker := route.locator("input[type=file]").first).count():
        picker.set_input_files(file("a.png", photo()))
    for name, value in fields.items():
        if isinstance(value, dict):
            field(route, name).set_input_files(value)
        else:
            field(route, name).fill(value)
            field(route, name).blur()  # Until then, Swagger UI waits for more typing.
    with page.expect_response(lambda response: response.request.resource_type == "fetch") as sent:
        route.locator(".execute").dispatch_event("click")
    expect(route.locator(".live-responses-table tbody")).to_contain_text(str(sent.value.status))
    route.locator(".opblock-summary-control").dispatch_event("click")
    assert sent.value.ok, (method, path, sent.value.text())
    return sent.value


def test_try_it_out_succeeds_on_every_route(page, guarded):
    def submitted(images=1, **fields):
        files = [("images", (f"{seed}.png", photo(seed))) for seed in range(images)]
        sent = guarded.post("/v1/evaluations", files=files, data=fields)
        return sent.raise_for_status().json()["id"]

    audit = submitted(analysis="audit", methods="gradient", benchmarks="none")
    discovery = submitted(images=4, analysis="discover")
    for each in (audit, discovery):
        wait_for(lambda each=each: guarded.get(f"/v1/evaluations/{each}").json()["finished_at"])
    in_path = {"name": "tiny", "evaluation_id": audit, "position": "0", "file": "audit.json"}
    labels = file("labels.csv", b"name,label\na.png,index:1\n")
    in_form = {
        ("post", "/v1/saliency"): {"method": "smoothgrad", "params": '{"samples": 3}'},
        ("post", "/v1/predict"): {"erase": file("boxes.json", b"[[900, 0, 990, 9]]")},
        ("post", "/v1/evaluations"): {"analysis": "accuracy", "labels": labels},
    }
    paths, answers, forms = guarded.get("/openapi.json").json()["paths"], {}, []

    page.goto(f"./#/?key={SECRET}")
    page.get_by_role("link", name="API").click()
    page.locator(".auth-wrapper .authorize").click()
    page.locator(".modal-ux input").fill(SECRET)
    page.locator(".modal-ux .authorize").click()
    page.locator(".modal-ux .btn-done").click()
    routes = [(method, path) for path in paths for method in paths[path]]
    for method, path in sorted(routes, key=lambda route: route[0] == "delete"):
        fields = {name: in_path[name] for name in re.findall(r"{(\w+)}", path)}
        if path.endswith("cues"):
            fields["evaluation_id"] = discovery
        if path.endswith("class"):
            fields["text"] = "cat"
        if path.endswith("cancel"):
            fields["evaluation_id"] = submitted(methods="rise")  # It runs for a long time.
        # Swagger UI takes a second to open a route, and routes with the same form differ to it only
        # in their address. So it tries each form once, and the others are fetched directly.
        form = method, [paths[path][method].get(part) for part in ("parameters", "requestBody")]
        if method == "get" and form in forms:
            guarded.get(path.format(**fields)).raise_for_status()
            continue
        forms.append(form)
        answers[method, path] = tried(page, method, path, fields | in_form.get((method, path), {}))

    assert answers["post", "/v1/saliency"].json()["params"]["samples"] == 3
    assert "cover no pixel" in answers["post", "/v1/predict"].json()["warnings"][0]
    assert answers["post", "/v1/evaluations"].json()["analysis"] == "accuracy"
