"""For `uvicorn gradsight.app.main:app`, configured by `GRADSIGHT_*` variables."""

from gradsight.app.api.factory import create_app
from gradsight.app.logs import start_logging
from gradsight.app.settings import read_settings

start_logging(read_settings().log_format)
app = create_app()
