from support.service import photo


def scored(client, **fields):
    files = [("images", ("a.png", photo()))]
    return client.post("/v1/robustness", files=files, data={"radius": 0.02} | fields)


def test_the_route_searches_when_asked(client):
    (drawn,) = scored(client).json()["results"]
    answer = scored(client, search="adversarial", search_steps=8).json()
    assert answer["settings"]["search"] == "adversarial"
    assert answer["settings"]["search_steps"] == 8
    assert answer["results"][0]["max_sensitivity"] > 1.25 * drawn["max_sensitivity"]


def test_the_route_says_what_it_cannot_search(client):
    (result,) = scored(client, search="adversarial", method="deconvolution").json()["results"]
    assert result["score"] is None
    assert "cannot be searched" in result["error"]
    assert scored(client, search="worst").status_code == 422
