"""The routes of the Responses API."""

from fastapi import FastAPI

from sdcp.api.http.body import Uploads
from sdcp.frontend.jobs import Jobs


class ResponsesRoutes:
    """Adds the routes to `app`."""

    def __init__(self, app: FastAPI, uploads: Uploads, jobs: Jobs) -> None:
        pass
