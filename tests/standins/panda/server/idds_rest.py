"""The real iDDS REST layer, on SQLite."""

import hashlib
import logging
import os
from pathlib import Path

import flask
from idds.common import config
from idds.common.constants import MessageDestination, MessageSource, MessageStatus, MessageType
from idds.core.messages import add_message
from idds.orm.base import models
from idds.orm.base.session import get_engine
from idds.rest.v1 import controller, messages, metainfo, ping, requests, transforms
from sqlalchemy import event, text


def sql(statement, **values):
    with get_engine().begin() as connection:
        result = connection.execute(text(statement), values)
        return result.all() if result.returns_rows else None


def create_tables():
    @event.listens_for(get_engine(), "connect")
    def prepare(connection, _):
        # One of the schema's indexes calls md5, which SQLite lacks.
        connection.create_function("md5", 1, lambda s: hashlib.md5(s.encode()).hexdigest(), deterministic=True)
        connection.execute("pragma synchronous = off")

    sql("pragma journal_mode = wal")
    # SQLite cannot drop a constraint, so an index that can come and go takes this one's place.
    constraints = models.Transform.__table__.constraints
    constraints.remove(next(each for each in constraints if each.name == "TRANSFORMS_NAME_UQ"))
    models.register_models(get_engine())


def require_unique_names(required):
    if not required:
        sql("drop index if exists unique_names")
        return
    # Twins made while the index was away would stop it from being built.
    [[newest]] = sql("select coalesce(max(transform_id), 0) from transforms")
    sql(
        f"create unique index if not exists unique_names on transforms (request_id, name) where transform_id > {newest}"
    )


def advertise_broker(broker):
    """iDDS reads its configuration file afresh for every value."""
    parser = config.get_config()
    if broker is None:
        parser.remove_section("asyncresult")
    else:
        parser.read_dict({"asyncresult": broker.advertisement})
    path = Path(os.environ["IDDS_CONFIG"])
    with path.with_suffix(".new").open("w") as draft:
        parser.write(draft)
    Path(draft.name).replace(path)


def store_broker_message(headers, body):
    add_message(
        msg_type=MessageType.AsyncResult,
        status=MessageStatus.NoNeedDelivery,
        destination=MessageDestination.AsyncResult,
        source=MessageSource.OutSide,
        request_id=body["request_id"],
        workload_id=None,
        transform_id=body.get("transform_id", 0),
        internal_id=body["internal_id"],
        num_contents=1,
        msg_content=[{"headers": headers, "body": body}],
    )


def create_app(on_change):
    """iDDS's own application imports a package that is not released, so its blueprints are mounted here."""
    # The original opens its log file again for each request, and never closes it.
    controller.get_logger = lambda name, **_: logging.getLogger(name)
    app = flask.Flask("idds")
    for module in (requests, transforms, messages, metainfo, ping):
        app.register_blueprint(module.get_blueprint())

    @app.before_request
    def trust_only_the_relay():
        headers = flask.request.headers
        if headers.get("X-IDDS-Auth-Token") != os.environ["IDDS_OIDC_TOKEN"]:
            flask.abort(401)
        flask.request.environ["username"] = headers["X-IDDS-Auth-Username-Original"]

    @app.after_request
    def tell_the_agents(response):
        if flask.request.method != "GET" and flask.request.blueprint != "message":
            on_change()
        return response

    return app
