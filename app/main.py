"""For `uvicorn gradsight.app.main:app`, configured by `GRADSIGHT_*` variables."""

from gradsight.app.api.factory import create_app

app = create_app()
