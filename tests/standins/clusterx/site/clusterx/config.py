"""What happens at import: logging is taken over, and the config is read or asked for."""

import json
import logging.config
import os
from pathlib import Path

import yaml

logging.config.dictConfig(
    {
        "version": 1,
        "formatters": {"console": {"format": "[%(asctime)s] %(levelname)s %(message)s"}},
        "handlers": {
            "console": {
                "class": "logging.StreamHandler",
                "formatter": "console",
                "stream": "ext://sys.stdout",
            }
        },
        "root": {"level": "INFO", "handlers": ["console"]},
    }
)

_FILE = Path.home() / ".config/clusterx.yaml"
if os.environ.get("STANDIN_LATER_BUILD"):
    _FILE = Path(os.environ.get("CLUSTERX_CFG_PATH") or _FILE)
if not _FILE.exists():
    _choice = input("No config found. Which cluster do you use (aliyun, volc)? ")
    _FILE.parent.mkdir(parents=True, exist_ok=True)
    _FILE.write_text(yaml.safe_dump({"default": _choice, _choice: {}}))

_CONFIG = yaml.safe_load(_FILE.read_text())
CLUSTER = _CONFIG["default"]
_SECTION = _CONFIG[CLUSTER]
_PLATFORM = json.loads(Path(_SECTION["config"]).read_text())
